from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.core.space import Space, serves
from tuner.export.python_module import GpuConfigs, module_path, module_text, read_module
from tuner.formats.config_file import ConfigFile, Entry

from ..runtime.test_lookup import nearest_first

GPU = Gpu('odd """ \\\n\' card é', 90, sms=12, shared_bytes=512)
CARD = {"capability": 90, "sms": 12, "shared_bytes": 512}
RULES = [
    "BLOCK <= next_power_of_2(N) or log2(M + 1) > 5",
    "SPLIT is None or cdiv(N, BLOCK) < sms",
    "BLOCK * (itemsize - (M and N)) <= shared_bytes",
    "layout in ('row', 'it\\'s') if BLOCK == 32 else True",
    "N >> log2(BLOCK) < 9 and ((N / 4) & 3 | G / 1) << log2(BLOCK) != 24",
]
SPACE = Space.parse({"BLOCK": [1], "SPLIT": [None]}, RULES)
SHAPES = st.fixed_dictionaries(
    {
        "M": st.integers(0, 64),
        "N": st.integers(0, 300),
        "G": st.integers(1, 2),
        "layout": st.sampled_from(["it's", "x"]),
    }
)
CONFIGS = st.fixed_dictionaries({"BLOCK": st.sampled_from([8, 32, 128, 1024]), "SPLIT": st.sampled_from([None, 2])})
ENTRIES = st.lists(st.builds(Entry, st.just("float16"), SHAPES, CONFIGS), unique_by=lambda e: str(e.order), max_size=12)


def text_of(entries, card=CARD):
    return module_text('"; raise 1', [GpuConfigs(ConfigFile("k", GPU.name, entries, arch="sm_90"), card)], SPACE, ["G"])


def loaded(entries, card=CARD):
    scope = {}
    exec(text_of(entries, card), scope)
    return scope["config_for"]


@given(ENTRIES, st.lists(SHAPES, max_size=8))
def test_it_chooses_as_the_runtime_does(entries, shapes):
    config_for = loaded(entries)
    for shape in [*shapes, *(entry.shape for entry in entries)]:
        configs = [entry.config for entry in nearest_first(entries, shape, "float16", ["G"])]
        expected = next((config for config in configs if serves(SPACE, config, "float16", GPU, shape)), None)
        assert config_for(GPU.name, "torch.float16", **shape) == expected


def test_a_rule_about_an_unknown_card_lets_a_config_serve_only_its_own_shape():
    shape = {"M": 4, "N": 16, "G": 1, "layout": "row"}
    entries = [Entry("float16", shape, {"BLOCK": 8, "SPLIT": 2})]
    config_for = loaded(entries, {"capability": 90})
    assert config_for(GPU.name, "float16", **shape) == loaded(entries)(GPU.name, "float16", **shape | {"N": 17})
    assert config_for(GPU.name, "float16", **shape | {"N": 17}) is None
    assert config_for("another card", "float16", **shape) is None


def test_a_module_reads_back_and_nothing_else_does(tmp_path):
    entry = Entry("float16", {"M": 4}, {"BLOCK": 8}, {"latency_us": 1.5})
    path = module_path(tmp_path, "../2 fast")
    assert path == tmp_path / "___2_fast_configs.py" and module_path(Path("x.py"), "k") == Path("x.py")
    path.write_text(text_of([entry]))
    [tuned] = read_module(path)
    assert (tuned.file.entries, tuned.file.gpu, tuned.card) == ([entry], GPU.name, CARD)
    path.write_text("import os")
    with pytest.raises(TunerError, match="not a module that tuner export wrote"):
        read_module(path)
