"""Ordinary launches are recorded, and those with no work are passed over."""

import queue
import threading
import weakref
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

from tuner.api.capture import left_alone
from tuner.capture.launcher import Recipe
from tuner.capture.record import tunability


@triton.jit
def triple(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 3 * tl.load(x + at, at < n), at < n)


def tuned(**options):
    return triton.autotune([triton.Config({"BLOCK": block}, **options) for block in (64, 128)], ["n"])(triple)


def blocks(n, meta):
    return (triton.cdiv(n, meta["BLOCK"]),)


EMPTY_LAUNCHES = {
    "empty tensors": lambda: tuned()[partial(blocks, 0)](torch.empty(0), torch.empty(0), 0),
    "empty grid": lambda: tuned()[partial(blocks, 0)](torch.ones(8), torch.ones(8), 8),
    "one idle block": lambda: tuned()[(1,)](torch.ones(8), torch.empty(0), 0),
    "nothing unmasked": lambda: tuned()[(1,)](torch.ones(8), torch.ones(8), 0),
}


@pytest.mark.parametrize("way", EMPTY_LAUNCHES)
def test_an_empty_launch_is_left_alone(bench, way, monkeypatch):
    def program():
        tuned()[partial(blocks, 100)](torch.randn(100), torch.empty(100), 100)
        EMPTY_LAUNCHES[way]()

    assert len(bench.capture(program)["triple"].recorded) == 1
    assert left_alone(str(bench.folder)) == [f"left alone: triple (1 of its 2 launches): {tunability.EMPTY}"]
    if way != "nothing unmasked":  # a capture that holds such a launch
        with monkeypatch.context() as older:
            older.setattr(tunability, "looks_empty", lambda *_: False)
            older.setattr(Recipe, "has_empty_grid", lambda *_: False)
            assert len(bench.capture(program)["triple"].recorded) == 2
        assert [shape["n"] for shape in bench.template().shapes] == [100]


def test_an_empty_launch_does_not_hide_a_real_one_of_its_shape(bench):
    def program():
        for n in (0, 32):
            triple[partial(blocks, n)](torch.randn(64), torch.empty(64), n, BLOCK=64)

    assert bench.judge(program)(num_warps=1).ok


@triton.jit
def first_few(x, y, count):
    at = tl.arange(0, 8)
    tl.store(y + at, tl.load(x + at), at < tl.load(count))


@pytest.mark.parametrize("none", [0, -1])
def test_a_launch_whose_count_is_in_a_tensor_may_be_empty_too(bench, none):
    def program():
        for count in (none, 5):
            first_few[(1,)](torch.randn(8), torch.zeros(8), torch.tensor([count]))

    assert bench.judge(program)(num_warps=1).ok


@triton.jit
def row_argmax(x, index, READ: tl.constexpr):
    best = tl.argmax(tl.load(x + tl.arange(0, 16)), 0)
    tl.store(index, best.to(tl.int64))
    if READ:
        tl.store(index + 1, tl.load(index))


@triton.jit
def bits_of(x, out):
    tl.store(out, tl.load(x.to(tl.pointer_type(tl.int32))))


def test_addresses_left_in_an_output_are_no_pointers(bench):
    def program():
        x = torch.randn(16)
        row_argmax[(1,)](x, torch.full((2,), x.data_ptr()), READ=True)
        bits_of[(1,)](x, torch.full((1,), x.data_ptr()))

    assert [kernel.launches[0].reason for kernel in bench.capture(program).values()] == [None, None]


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.n = x.numel()
        ctx.save_for_backward(x)
        return 3 * x

    @staticmethod
    def backward(ctx, dy):
        dx = torch.empty_like(dy)
        tuned()[lambda meta: blocks(min(ctx.n, ctx.saved_tensors[0].numel()), meta)](dy, dx, ctx.n)
        return dx


class Layer(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.sizes, self.lock, self.batches = {"n": n, "lock": threading.Lock()}, threading.Lock(), iter(range(3))
        self.sizes["waiting"] = queue.Queue()
        self.rows = (row for row in range(n))

    @property
    def n(self):
        return self.sizes["n"]

    def grid(self, meta):
        return blocks(self.n, meta)

    def launch(self, grid, **options):
        with self.lock:
            tuned(**options)[grid](torch.randn(100), torch.empty(100), 100)


class Grid:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, meta):
        return self.layer.grid(meta)


GRIDS = {
    "ctx": lambda layer: Triple.apply(torch.randn(100, requires_grad=True)).backward(torch.randn(100)),
    "property": lambda layer: layer.launch(lambda meta: blocks(layer.n, meta)),
    "method": lambda layer: layer.launch(layer.grid),
    "called method": lambda layer: layer.launch(lambda meta: layer.grid(meta)),
    "partial": lambda layer: layer.launch(partial(Layer.grid, layer)),
    "object": lambda layer: layer.launch(Grid(layer)),
    "dict": lambda layer: layer.launch(lambda meta, sizes=layer.sizes: blocks(sizes["n"], meta)),
    "weak": lambda layer: layer.launch(lambda meta, weak=weakref.ref(layer): blocks(weak().n, meta)),  # noqa: B008
    "hook": lambda layer: layer.launch(lambda meta: blocks(layer.n, meta), pre_hook=lambda given: layer.sizes["n"]),
}


@pytest.mark.parametrize("way", GRIDS)
def test_a_grid_may_read_an_object_that_cannot_be_pickled(bench, way):
    verdict = bench.judge(lambda: GRIDS[way](Layer(100)))
    assert verdict(BLOCK=32).ok


def test_a_grid_may_read_ctx_while_its_host_function_is_intercepted(bench):
    x = torch.randn(100, requires_grad=True)
    bench.capture(lambda: Triple.apply(x).backward(torch.randn(100)), launches_only=False)
    assert bench.judge(None)(BLOCK=32).ok
