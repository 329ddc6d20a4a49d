import json
import pickle
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import tuner
from tuner.core.choice import Choice
from tuner.core.gpu import Gpu
from tuner.formats.config_file import ConfigFile, Entry, RangeEntry, config_path, write_config_file
from tuner.kernels import matmul
from tuner.runtime.kernel import forget_configs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EXAMPLE = Path(__file__).parents[2] / "examples" / "softmax.py"


@pytest.fixture
def softmax(tmp_path):
    return runpy.run_path(shutil.copy(EXAMPLE, tmp_path), run_name="softmax")["softmax"]


def export(kernel, folder, by_width, gpu="cpu-interpreter", **labels):
    entries = [Entry("float32", {"M": 2, "N": n}, {"BLOCK": b, "num_warps": w}) for n, (b, w) in by_width.items()]
    labels = {"source": kernel.template.source, "template": kernel.template.identity, **labels}
    write_config_file(config_path(folder, "softmax", gpu), ConfigFile("softmax", gpu, entries, **labels))


def picked(kernel, width, dtype=torch.float32):
    return tuple(kernel.config_for(torch.empty(2, width, dtype=dtype)).values())


def test_exact_then_nearest_that_obeys_the_rules_then_default(softmax, tmp_path):
    export(softmax, tmp_path / "configs", {250: (256, 2), 1000: (1024, 8)})
    assert picked(softmax, 250) == (256, 2)
    assert picked(softmax, 100) == (256, 2)
    assert picked(softmax, 260) == (1024, 8)
    assert picked(softmax, 5000) == (8192, 4)
    assert picked(softmax, 250, torch.float16) == (256, 4)
    x = torch.randn(2, 260)
    torch.testing.assert_close(softmax(x=x), x.softmax(-1))


def test_the_config_dir_lies_over_the_templates_own(softmax, tmp_path, monkeypatch):
    export(softmax, tmp_path / "configs", {250: (256, 2), 1000: (1024, 2)})
    export(softmax, tmp_path / "mine", {250: (4096, 8)})
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "mine"))
    assert [picked(softmax, 250), picked(softmax, 1000)] == [(4096, 8), (1024, 2)]


def test_other_source_warns_once_and_keeps_what_the_space_allows(softmax, tmp_path):
    export(softmax, tmp_path / "configs", {250: (512, 2), 1000: (1024, 8)}, source="old")
    with pytest.warns(UserWarning, match="other source") as caught:
        assert [picked(softmax, 250), picked(softmax, 1000)] == [(1024, 8), (1024, 8)]
    assert len(caught) == 1


def test_a_namesakes_file_is_not_used(softmax, tmp_path):
    export(softmax, tmp_path / "configs", {250: (1024, 8)}, source="theirs", template="library:softmax")
    assert picked(softmax, 250) == (256, 4)


@pytest.mark.parametrize("text", ["{", '{"format": 99}'])
def test_a_bad_file_is_named_and_passed_over(softmax, tmp_path, text):
    export(softmax, tmp_path / "configs", {})
    (tmp_path / "configs/softmax/cpu-interpreter.json").write_text(text)
    with pytest.warns(UserWarning, match=r"cpu-interpreter\.json"):
        assert picked(softmax, 250) == (256, 4)


def test_an_entry_that_the_rules_cannot_judge_is_passed_over(softmax, tmp_path):
    export(softmax, tmp_path / "configs", {250: ("big", 2), 1000: (1024, 8)})
    with pytest.warns(UserWarning, match=r"cpu-interpreter\.json has entries"):
        assert picked(softmax, 250) == (1024, 8)


def test_a_kernel_pickles_as_a_function_does():
    assert pickle.loads(pickle.dumps(matmul)) is matmul


def test_a_card_takes_its_architectures_file_and_never_the_interpreters(softmax, tmp_path):
    export(softmax, tmp_path / "configs", {250: (4096, 2)}, arch="cpu")
    export(softmax, tmp_path / "configs", {250: (1024, 8)}, gpu="NVIDIA H100", arch="sm_90")
    shape = {"M": 2, "N": 250}
    with pytest.warns(UserWarning, match="those of NVIDIA H100"):
        assert softmax.choose(shape, torch.float32, Gpu("NVIDIA H200", 90, 132, 1))["BLOCK"] == 1024
    with pytest.warns(UserWarning, match="A100, so it uses its default. To tune it: tuner search") as caught:
        for _ in range(2):
            assert softmax.choose(shape, torch.float32, Gpu("NVIDIA A100", 80, 108, 1))["BLOCK"] == 256
    assert len(caught) == 1


def range_with(block, sizes="1..500"):
    return [RangeEntry("float32", {"M": 2, "N": sizes}, Choice([{"BLOCK": block, "num_warps": 2}], [], [0], {}))]


@pytest.mark.parametrize(
    ("own", "other", "block"),
    [
        ({}, {}, 4096),
        ({"ranges": range_with(512)}, {}, 512),
        ({}, {"arch": "sm_80"}, 1024),
        ({}, {"source": "old"}, 1024),
        ({"notes": {"timing": "warm"}}, {}, 1024),
    ],
)
def test_a_card_also_takes_the_ranges_of_its_architecture(softmax, tmp_path, own, other, block):
    export(softmax, tmp_path / "configs", {250: (1024, 8)}, gpu="NVIDIA H200", arch="sm_90", **own)
    labels = {"gpu": "NVIDIA H100", "arch": "sm_90", "ranges": range_with(4096)} | other
    export(softmax, tmp_path / "configs", {260: (8192, 8), 600: (8192, 8)}, **labels)
    card = Gpu("NVIDIA H200", 90, 132, 1)
    assert [softmax.choose({"M": 2, "N": n}, torch.float32, card)["BLOCK"] for n in (250, 260, 600)] == [
        1024,
        block,
        1024,
    ]


@pytest.mark.parametrize(
    ("mine", "block"),
    [
        ({"gpu": "NVIDIA H100"}, 4096),
        ({"gpu": "NVIDIA H100", "notes": {"objective": "energy", "timing": "sustained"}}, 1024),
        ({"gpu": "NVIDIA H100", "ranges": range_with(512, "1..9")}, 4096),
        ({"gpu": "NVIDIA H200", "ranges": range_with(512, "1..9")}, 4096),
    ],
)
def test_shipped_ranges_serve_beside_a_users_file_of_their_goal(softmax, tmp_path, monkeypatch, mine, block):
    export(softmax, tmp_path / "configs", {}, gpu="NVIDIA H100", arch="sm_90", ranges=range_with(4096))
    export(softmax, tmp_path / "mine", {250: (1024, 8)}, arch="sm_90", **mine)
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "mine"))
    assert softmax.choose({"M": 2, "N": 260}, torch.float32, Gpu(mine["gpu"], 90, 132, 1))["BLOCK"] == block


@pytest.mark.parametrize(
    ("labels", "why"),
    [({"gpu": "NVIDIA H100"}, "on NVIDIA H100"), ({"gpu": "NVIDIA H200", "source": "old"}, "for other source code")],
)
def test_a_bitwise_file_serves_only_the_card_and_source_that_it_was_checked_for(softmax, tmp_path, labels, why):
    export(softmax, tmp_path / "configs", {250: (1024, 8)}, arch="sm_90", notes={"bitwise": True}, **labels)
    with pytest.warns(UserWarning, match=f"--bitwise was checked only {why}, so softmax does not use") as caught:
        chosen = softmax.choose({"M": 2, "N": 250}, torch.float32, Gpu("NVIDIA H200", 90, 132, 1))
    assert (chosen, len(caught)) == ({"BLOCK": 256, "num_warps": 4}, 1)


def test_a_stale_bitwise_file_does_not_uncover_the_shipped_one(softmax, tmp_path, monkeypatch):
    export(softmax, tmp_path / "configs", {250: (1024, 2)})
    export(softmax, tmp_path / "mine", {250: (1024, 8)}, source="old", notes={"bitwise": True})
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "mine"))
    with pytest.warns(UserWarning, match="checked only for other source code"):
        assert picked(softmax, 250) == (256, 4)


def test_a_config_that_breaks_a_rule_is_refused(softmax):
    with pytest.raises(tuner.NoValidConfig, match="BLOCK >= N"):
        softmax(torch.randn(2, 300), config={"BLOCK": 256, "num_warps": 4})


def test_defaults_are_applied_and_a_call_may_have_no_config():
    @tuner.template(
        space={"B": [1, 2]},
        rules=["B >= n"],
        default={"B": 2},
        shape=lambda x, n, *, flag: {"n": n, "flag": flag},
        inputs=lambda n: (torch.ones(1), n),
        reference=lambda x, n, *, flag: x,
    )
    def kernel(x, n=1, *, flag=False, config):
        return config.pop("B")

    assert [kernel(torch.ones(1)), kernel(torch.ones(1))] == [2, 2]
    with pytest.raises(tuner.NoValidConfig, match="n=3,flag=false"):
        kernel(torch.ones(1), 3)


def test_calls_that_differ_in_anything_that_shape_may_read_are_told_apart():
    def shape(x, a=0, b=0):
        dense = x.layout is torch.strided
        layout = {"stride": x.stride(0), "offset": x.data_ptr() % 16} if dense else {}
        return {"N": len(x), "a": len(a) if isinstance(a, list) else a, "b": b, **layout}

    @tuner.template(
        space={"seen": [""]},
        default=lambda **dimensions: {"seen": str(dimensions)},
        shape=shape,
        inputs=lambda: (),
        reference=lambda x, a, b: x,
    )
    def kernel(x, a=0, b=0, *, config):
        return config.pop("seen")

    x, growing = torch.ones(8), [0, 0]
    tensors = [x[:4], x[:3], x[1:5], x[::2], x[:4].half(), x[:4].to_sparse()]
    calls = [*(((tensor,), {}) for tensor in tensors), ((x,), {"a": 1}), ((x,), {"b": 1}), ((x, growing), {})]
    seen = [kernel(*args, **kwargs) for args, kwargs in calls]
    assert len(set(seen)) == len(calls)
    assert seen == [kernel(*args, **kwargs) for args, kwargs in calls]
    growing.append(0)
    assert "'a': 3" in kernel(x, growing)


@pytest.mark.parametrize(
    ("read", "runs"),
    [
        (len, 2),
        (lambda x: x.stride(0), 5),
        (lambda x: x.data_ptr() % 16, 5),
        (lambda x: int(x[0]), 8),
        (lambda x: hasattr(x, "__cuda_array_interface__"), 8),
    ],
)
def test_shape_is_skipped_only_where_what_it_reads_is_known_to_be_the_same(read, runs):
    shapes = []

    @tuner.template(
        space={"seen": [0]},
        default=lambda N: {"seen": N},
        shape=lambda x: shapes.append(x) or {"N": read(x)},
        inputs=lambda: (),
        reference=lambda x: x,
    )
    def kernel(x, *, config):
        return config["seen"]

    x = torch.arange(8.0)
    tensors = [x[:4], x[:3], x[1:5], x[::2]] * 2
    with torch._C.DisableTorchFunction():
        assert [kernel(tensor) for tensor in tensors] == [read(tensor) for tensor in tensors]
    shapes.clear()
    assert [kernel(tensor) for tensor in tensors] == [read(tensor) for tensor in tensors]
    assert len(shapes) == runs


def test_a_call_follows_a_change_of_the_config_dir(softmax, tmp_path, monkeypatch):
    monkeypatch.setattr(softmax, "_function", lambda x, config: config["BLOCK"])
    export(softmax, tmp_path / "mine", {250: (4096, 8)})
    x = torch.empty(2, 250)
    assert softmax(x) == 256
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "mine"))
    assert softmax(x) == 4096


def test_equal_values_of_two_types_are_told_apart():
    @tuner.template(
        space={"seen": [""]},
        default=lambda N: {"seen": repr(N)},
        shape=lambda a, b=None: {"N": a if type(a) in (int, bool) and b is None else repr((a, b))},
        inputs=lambda: (),
        reference=lambda a, b: a,
    )
    def kernel(a, b=None, *, config):
        return config["seen"]

    values = [
        1,
        1.0,
        True,
        0,
        0.0,
        -0.0,
        False,
        (1,),
        (1.0,),
        (True,),
        (0.0,),
        (-0.0,),
        torch.Size([1]),
        ((1,),),
        ((1.0,),),
    ]
    for _ in range(2):
        seen = [*map(kernel, values), *(kernel(2, b=value) for value in values), kernel("a", 1), kernel(a="a", b=2)]
        assert len(set(seen)) == len(seen)
        assert kernel(a=1) == "1"


def edited(softmax, folder, change, name="softmax/cpu-interpreter.json"):
    export(softmax, folder, {250: (1024, 8)})
    data = json.loads((folder / "softmax/cpu-interpreter.json").read_text())
    shutil.rmtree(folder)
    change(data, data["entries"][0])
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text(json.dumps(data))


@pytest.mark.parametrize(
    "change",
    [
        lambda file, entry: entry["shape"].update(N="250"),
        lambda file, entry: entry.update(shape={"m": " 2", "n": "250.0"}),
        lambda file, entry: entry.update(config={"block": "1024", "num_warps": 8.0}),
        lambda file, entry: file.update(kernel="Softmax"),
    ],
)
def test_an_entry_typed_by_hand_is_used(softmax, tmp_path, change):
    edited(softmax, tmp_path / "configs", change)
    assert repr(softmax.config_for(torch.empty(2, 250))) == "{'BLOCK': 1024, 'num_warps': 8}"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file, entry: entry["shape"].pop("M"), "dimensions are N, not M, N"),
        (lambda file, entry: entry["shape"].update(K=1), "dimensions are M, N, K"),
        (lambda file, entry: entry["shape"].update(M="1,024"), "M is '1,024'"),
        (lambda file, entry: entry["shape"].update(M="any"), "M is 'any'"),
        (lambda file, entry: entry.update(dtype="flaot32"), "'flaot32' is not a dtype"),
        (lambda file, entry: entry["config"].update(BLOCK=128), "break 'BLOCK >= N'"),
        (lambda file, entry: entry["config"].clear(), "the config is empty"),
        (lambda file, entry: file.update(kernel="other"), "its kernel is 'other'"),
        (
            lambda file, entry: file["entries"].insert(0, {**entry, "config": {"BLOCK": 256, "num_warps": 4}}),
            "two entries",
        ),
    ],
)
def test_an_entry_that_can_never_apply_is_named_once(softmax, tmp_path, change, cause):
    edited(softmax, tmp_path / "configs", change)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert picked(softmax, 250) == picked(softmax, 251) == (256, 4)
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["Softmax/cpu-interpreter.json", "softmax/cpu.JSON", "cpu-interpreter.json"])
def test_a_misplaced_file_is_named(softmax, tmp_path, name):
    edited(softmax, tmp_path / "configs", lambda file, entry: None, name)
    with pytest.warns(UserWarning, match=r"move it to .*softmax/cpu-interpreter\.json"):
        assert picked(softmax, 250) == (256, 4)


def test_a_template_without_a_file_reads_the_folder_that_it_was_defined_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.toml").write_text("[values]\nBLOCK = [256, 1024]\nnum_warps = [4, 8]")
    scope = {"__name__": "__main__", "tuner": tuner}
    exec(
        "@tuner.template(space='space.toml', default={'BLOCK': 256, 'num_warps': 4}, inputs=len, reference=len,"
        "                shape=lambda x: dict(zip('MN', x.shape)))\n"
        "def softmax(x, *, config): return config['BLOCK']",
        scope,
    )
    monkeypatch.chdir("/")
    kernel, x = scope["softmax"], torch.empty(2, 250)
    assert (kernel.template.identity, kernel.template.file) == ("__main__:softmax", tmp_path / "<cell>")
    assert kernel(x) == 256
    export(kernel, tmp_path / "configs", {250: (1024, 8)})
    forget_configs()
    assert kernel(x) == 1024
