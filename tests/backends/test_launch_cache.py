"""`cache_launches`: when a call skips its host function, and that it then gives the same results."""

import ctypes
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.flop_counter import FlopCounterMode
from triton.tools.tensor_descriptor import TensorDescriptor

import tuner
from tuner.backends import direct_launch, launch_cache
from tuner.gate.full import full_gate
from tuner.runtime.forms import leaves_of

Pair = namedtuple("Pair", "first second")
TABLE = torch.ones(8)


@pytest.fixture(autouse=True)
def _record_the_second_call(monkeypatch):
    monkeypatch.setattr(launch_cache, "_CALLS_BEFORE_RECORDING", 1)


@triton.jit
def _scale(x, y, n, stride, factor):
    at = tl.arange(0, 64)
    tl.store(y + at, factor * tl.load(x + at * stride, at < n), at < n)


@triton.jit
def _copy(source, target):
    target.store([0, 0], source.load([0, 0]))


@triton.jit
def _gather(addresses, y):
    at = tl.arange(0, 8)
    tl.store(y + at, tl.load(tl.load(addresses + at).to(tl.pointer_type(tl.float32))))


def gather(addresses):
    _gather[(1,)](addresses, out := torch.empty(8))
    return out


def with_other_data(x):
    y = torch.empty_like(x)
    y.data = x + 1
    return scale(y)


def scale(x, factor=2.0, out=None):
    out = x.new_empty(len(x)) if out is None else out
    _scale[(1,)](x, out, len(x), x.stride(0), factor)
    return out


def cached(function, **options):
    """The template, and a list that gains an item whenever the host function runs."""
    runs = []

    def host(*args, config, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    roles = {"shape": lambda *args, **kwargs: {}, "inputs": tuple, "reference": function} | options
    return tuner.template(space={"A": [1]}, default={"A": 1}, cache_launches=True, **roles)(host), runs


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, lambda x: torch.empty(len(x))])
def test_a_plan_does_not_detach_what_it_allocates(make):
    kernel, runs = cached(lambda x: scale(x, out=make(x)))
    for x in [randn() for _ in range(3)]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = kernel(x)
        assert torch.equal(result, 2 * x)
    assert len(runs) == 2 and "aten::detach" not in {event.name for event in profile.events()}


def randn(size=8, shift=0):
    """Random numbers that start `shift` elements after a multiple of 256 bytes."""
    x = torch.randn(size + 128)
    return x[-x.data_ptr() % 256 // 4 + shift :][:size]


def by_descriptors(x):
    out = torch.empty(2, 4)
    _copy[(1,)](*(TensorDescriptor.from_tensor(each, [2, 4]) for each in (x.view(2, 4), out)))
    return out


def through_views(x):
    out = x.new_zeros(2, 8)
    scale(x[1::2], out=out.unbind()[1][2:])
    return {"pair": Pair(out.T, None), "list": [x, 3]}


def on_another_storage_offset(x):
    return scale(x.as_strided((4,), (2,), x.storage_offset()))


REPEATABLE = {
    "one launch": scale,
    "operators between launches": lambda x: scale(scale(x).flip(0).add_(x), 3).sum(),
    "views and nested results": through_views,
    "descriptors": by_descriptors,
    "in place": lambda x: scale(x, out=x),
    "out= of the right size": lambda x: scale(torch.add(x, 1, out=x.new_empty(8))),
    "splits at numbers": lambda x: scale(x.tensor_split([3])[1]),
}
UNREPEATABLE = {
    "reads a value": lambda x: scale(x, x[0].item()),
    "a size that depends on values": lambda x: scale(x[x.abs() < x.abs().max()]),
    "a global tensor": lambda x: scale(x) + TABLE,
    "resizes": lambda x: scale(x, out=x.new_empty(0).resize_(8)),
    "as_strided": on_another_storage_offset,
    "passes an address": lambda x: scale(x, out=x.new_empty(8), factor=x.data_ptr()) * 0,
    "adds an address to a tensor": lambda x: gather(x.data_ptr() + 4 * torch.arange(8)),
    "a range of addresses": lambda x: gather(torch.arange(x.data_ptr(), x.data_ptr() + 32, 4)),
    "a list of addresses": lambda x: gather(torch.tensor([each.data_ptr() for each in x])),
    "assigns data": with_other_data,
    "tolist": lambda x: scale(x, x.tolist()[0]),
    "numpy": lambda x: scale(x, float(x.numpy()[0])),
    "splits at a tensor": lambda x: scale(x.tensor_split((x[:1] > 0).long() + 1)[1]),
    "out= resizes": lambda x: scale(torch.add(x, 1, out=x.new_empty(0))),
    "no launch": lambda x: x * 2,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", REPEATABLE | UNREPEATABLE)
def test_results_stay_the_same_and_only_what_can_be_repeated_is(name, mode):
    function = (REPEATABLE | UNREPEATABLE)[name]
    kernel, runs = cached(function)
    with mode():
        found = [(function((x := randn()).clone()), kernel(x)) for _ in range(4)]
    for expected, got in found:
        assert type(got) is type(expected)
        torch.testing.assert_close(leaves_of(got, object), leaves_of(expected, object), check_stride=True)
    assert len(runs) == (2 if name in REPEATABLE else 4)


def test_other_scalars_sizes_strides_and_alignments_are_other_calls():
    kernel, runs = cached(scale)
    kinds = [(randn, 2), (randn, 3), (lambda: randn(9), 2), (lambda: randn(16)[::2], 2), (lambda: randn(shift=1), 2)]
    for make, factor in kinds * 3:
        assert torch.equal(kernel(x := make(), factor=factor), x * factor)
    assert len(runs) == 2 * len(kinds)


def test_a_tensor_that_is_passed_twice_is_not_taken_for_one_argument():
    kernel, _ = cached(lambda a, b: scale(a) + b)
    x, y = randn(), randn()
    for _ in range(3):
        kernel(x, x)
    assert torch.equal(kernel(x, y), 2 * x + y)


def test_the_host_function_runs_under_a_dispatch_mode_or_autocast_or_when_launches_are_hooked(monkeypatch):
    kernel, runs = cached(lambda x: scale(x) @ x)
    for _ in range(3):
        kernel(randn())
    with FlopCounterMode(display=False):
        kernel(randn())
    with torch.autocast("cpu"):
        kernel(randn())
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: None)  # as a capture and pins do
    kernel(randn())
    assert len(runs) == 5


def test_an_unknown_triton_launches_in_the_ordinary_way(monkeypatch):
    assert direct_launch.is_supported()
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    kernel, runs = cached(scale)
    assert [torch.equal(kernel(x := randn()), 2 * x) for _ in range(4)] == [True] * len(runs)


def test_a_cached_call_trains():
    kernel, runs = cached(scale)
    kernel.register_autograd(lambda ctx, dy: 2 * dy)
    for _ in range(4):
        kernel(x := randn().requires_grad_()).sum().backward()
        assert x.grad.tolist() == [2] * 8
    assert len(runs) == 2


def test_the_gate_finds_a_host_function_that_breaks_its_promise():
    roles = {"inputs": lambda: (torch.randn(8),), "reference": lambda x: x * x[0]}
    template = cached(lambda x: scale(x, ctypes.c_float.from_address(x.data_ptr()).value), **roles)[0].template
    call = launch_cache.cached_in_gate(template.function)
    verdict = full_gate(template, {}, torch.float32, torch.device("cpu"), lambda x: call(x, config={}), 0, [])
    assert verdict.status == "wrong"


def test_a_compiled_kernel_gets_the_arguments_that_triton_would_give_it(python):
    python(
        Path(__file__).with_name("absent_card_launches.py"), PYTHONPATH=str(Path(__file__).parents[2] / "benchmarks")
    )
