"""Host functions from the commands and from `tuner.tune`, as a user runs them."""

import json
import random
import sys
from pathlib import Path

import pytest
import torch

import tuner
from tuner.api.functions import capture_function
from tuner.capture.replay.template import Captured
from tuner.formats.capture import read_capture
from tuner.gate.case import Case

from . import hosts
from .conftest import CPU
from .hosts import data

PROGRAM = Path(__file__).parent / "programs/attention.py"
INTERPRET = {"TRITON_INTERPRET": "1"}
IN_A_CELL = """
import torch, triton, triton.language as tl, tuner

@triton.jit
def add(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

def accumulate(x, y, times=1):
    size = 8
    add[(triton.cdiv(len(x), size),)](x, y, len(x), BLOCK=size)

x, y = torch.randn(200), torch.zeros(200)
results = tuner.tune(accumulate, examples=[{"y": y, "x": x}], space={"BLOCK": [8, 256]}, gpu="cpu")
assert results[0].config == {"BLOCK": 256} and not y.any()
assert "| 10 | `BLOCK` | 8 | 256 |" in results.changes, results.changes
assert [path.parent.name for path in results.export("pins")] == ["accumulate"]
add.add_pre_run_hook(lambda *args, **kwargs: print(kwargs["BLOCK"]))
accumulate(x, y)
tuner.pin()
accumulate(x, y)
assert torch.equal(y, 2 * x)
"""
NOTEBOOK = f"""
import linecache
linecache.cache["<cell 1>"] = 0, None, {IN_A_CELL.splitlines(keepends=True)!r}, "<cell 1>"
exec(compile({IN_A_CELL!r}, "<cell 1>", "exec"))
"""


def test_a_scripts_tiles_grow_and_a_function_that_cannot_be_replayed_keeps_to_its_launch(cli, tmp_path):
    done = cli("capture", "-o", "a.capture", "--", sys.executable, PROGRAM, **INTERPRET)
    assert json.loads(done.stdout) == {"BLOCK_M": 16, "BLOCK_N": 32}
    assert "host function attention: a search varies BLOCK_M, BLOCK_N" in done.stderr

    done = cli("search", "a.capture", "--gpu", "cpu", "--trials", 2, "--json")
    results = {result["kernel"]: result["config"] for result in json.loads(done.stdout)["results"]}
    assert list(results) == ["attention", "negate"]
    assert "launches only: checked: it cannot be run again outside its program: AttributeError" in done.stderr
    table = (tmp_path / "a.capture/changes.md").read_text()
    line = PROGRAM.read_text().splitlines().index("    BLOCK_M = 16") + 1
    assert f"| `attention` | size=60x16 float32 | attention.py | {line} | `BLOCK_M` | 16 | 128 |" in table

    done = cli("run", sys.executable, PROGRAM, **INTERPRET)
    assert json.loads(done.stdout) == {"BLOCK_M": 128, "BLOCK_N": 128}
    assert done.stderr.startswith("tuner: 2 pins hit")


def test_a_function_in_a_notebook_is_tuned_and_pinned(python):
    assert python("-c", NOTEBOOK, **INTERPRET).stdout.split() == ["8", "256"]


def template_of(folder, function, examples, space=None, reference=None):
    place, _, name = capture_function(function, examples, space, reference, folder).rpartition(":")
    return Captured(Path(place), name).template


def verdict(template, config):
    case = Case(template, template.shapes[0], torch.float32, CPU, 0)
    return case.check(lambda *args: template.function(*args, config=config))


@pytest.mark.parametrize(("factor", "status"), [(2, "ok"), (3, "wrong")])
def test_a_reference_takes_the_place_of_the_function_as_written(tmp_path, factor, status):
    template = template_of(tmp_path, hosts.Layer(), [(data(),)], {"self.width": [64]}, lambda x: factor * x)
    assert verdict(template, {"self.width": 64}).status == status


@pytest.mark.parametrize(
    ("function", "tile"),
    [(hosts.Double.apply, "width"), (hosts.applies_double, "forward.width")],
    ids=["apply", "around"],
)
def test_an_autograd_function_is_tuned_and_pinned(bench, tmp_path, function, tile):
    template = template_of(tmp_path, function, [(data().requires_grad_(),)])
    assert verdict(template, {tile: 64}).ok
    bench.pin(read_capture(template.file).functions[0], **{tile: 64})
    x = data().requires_grad_()
    hosts.SEEN.clear()
    bench.run(lambda: function(x).sum().backward())
    assert (hosts.SEEN, x.grad.unique().tolist()) == ([64], [2])


@pytest.mark.parametrize("make", [lambda: hosts.Projection(len(data()), 100), lambda: torch.ops.tuner_hosts.double])
def test_a_layer_that_calls_its_base_class_and_an_operator_are_tuned_and_pinned(bench, tmp_path, make):
    with torch.no_grad():
        template = template_of(tmp_path, function := make(), [(data(),)])
        assert verdict(template, {"width": 64}).ok
        bench.pin(read_capture(template.file).functions[0], width=64)
        hosts.SEEN.clear()
        bench.run(lambda: function(data()))
    assert set(hosts.SEEN) == {64}


def test_what_an_applied_function_saves_counts_though_no_example_needs_a_gradient(tmp_path):
    template = template_of(tmp_path, hosts.applies_chunked, [(data(),)])
    assert (
        "ctx[0]['saved_tensors'][0] is a torch.int64 tensor of shape [2]"
        in verdict(template, {"forward.BLOCK": 64}).reason
    )


def test_recording_examples_changes_nothing_of_the_callers(tmp_path):
    x, pages = data(), list(hosts.PAGES)
    states = random.getstate(), torch.get_rng_state().tolist()
    for number, function in enumerate((hosts.in_global_list, hosts.with_dropout, hosts.custom_op)):
        template = template_of(tmp_path / str(number), function, [(x,), (x[:32],)])
        assert [shape["size"] for shape in template.shapes] == ["100", "32"]
    assert (pages, states) == (hosts.PAGES, (random.getstate(), torch.get_rng_state().tolist()))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (hosts.local, {}, "give tuner.tune `examples=`"),
        (hosts.local, {"space": {"BLOCK": [1]}}, "needs `examples`"),
        (hosts.local, {"examples": []}, "examples must be a list"),
        (hosts.local, {"examples": [data()]}, "example 1: an example is a tuple of arguments or a dict of keywords"),
        (hosts.local, {"examples": [(data(), 1)]}, "too many positional arguments"),
        (hosts.local, {"examples": [(3,)]}, "it is passed no tensor"),
        (hosts.local, {"examples": [(data(),)], "shapes": ["N=3"]}, "`examples` give the shapes"),
        (hosts.local, {"examples": [(data(),)], "space": {"BLOCK": 16}}, "needs a list of values"),
        (hosts.local, {"examples": [(data(),)], "reference": 2}, "reference must be a function"),
        (hosts.literal, {"examples": [(torch.tensor(1.0),)]}, "it raised TypeError"),
        (hosts._programs, {"examples": [(data(),)]}, "it launched no Triton kernel"),
        (hosts._scale, {"examples": [(data(),)]}, "give the Python function that launches the kernel"),
        (lambda x: x, {"examples": [(data(),)]}, "it must be a `def`"),
    ],
)
def test_bad_input_is_named(function, options, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.tune(function, gpu="cpu", **options)


def test_a_keyword_of_two_kernels_needs_the_kernels_name(tmp_path):
    with pytest.raises(tuner.TunerError, match=r"write _scale\.BLOCK or _sums\.BLOCK"):
        template_of(tmp_path / "bare", hosts.doubled_sum, [(data(),)], {"BLOCK": [64]})
    template = template_of(tmp_path, hosts.doubled_sum, [(data(),)], {"_sums.BLOCK": [64]})
    assert verdict(template, {"_sums.BLOCK": 4}).ok  # its grid has followed
