import pytest
import torch

import tuner
from tuner.formats.config_file import ConfigFile, Entry, config_path, write_config_file


@pytest.fixture
def runs():
    return []


@pytest.fixture
def kernel(runs, tmp_path, monkeypatch):
    @tuner.template(
        space={"BLOCK": [64, 128, 256]},
        rules=["BLOCK >= N"],
        default={"BLOCK": 256},
        shape=lambda x: {"N": len(x)},
        inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
        reference=lambda x: x,
    )
    def copy(x, *, config):
        runs.append((config["BLOCK"], len(x) == 1, len(x) % 16 == 0, x.dtype))

    entries = [Entry("float16", {"N": n}, {"BLOCK": block}) for n, block in [(60, 64), (100, 128)]]
    file = ConfigFile("copy", "cpu-interpreter", entries, copy.template.source)
    write_config_file(config_path(tmp_path, "copy", file.gpu), file)
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path))
    return copy


def test_every_exported_config_runs_and_the_random_state_is_kept(kernel, runs):
    state = torch.get_rng_state()
    assert kernel.precompile(device="cpu") == [{"BLOCK": 64}, {"BLOCK": 128}]
    assert len(runs) == 2 and torch.equal(state, torch.get_rng_state())


def test_no_call_in_a_range_needs_a_binary_that_has_not_run(kernel, runs):
    assert len(kernel.precompile([{"N": "1..300"}], device="cpu")) == 3  # above 256 there is no config
    compiled = set(runs)
    assert len(runs) < 60
    for size in range(1, 257):
        kernel(torch.empty(size, dtype=torch.float16))
    assert set(runs) == compiled


@pytest.mark.parametrize(
    ("shape", "cause"),
    [({"N": "9..1"}, "smaller end first"), ({"N": 300}, "breaks 'BLOCK >= N'"), ({"n": 4}, "unknown dimension n")],
)
def test_a_shape_that_cannot_be_served_is_named(kernel, shape, cause):
    with pytest.raises(tuner.TunerError, match=cause):
        kernel.precompile([shape], device="cpu")
