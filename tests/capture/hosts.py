"""Host functions as people write them, with no thought of a tuner. Their constants' names give nothing away."""

import array
import functools
import threading
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

N = 100
SEEN = []  # the BLOCK of each launch of `_scale`


@triton.jit
def _scale(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)


@triton.jit
def _sums(x, parts, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + i, i < n, other=0.0)))


@triton.jit
def _looped_sum(x, out, n, STEP: tl.constexpr):
    total = tl.zeros([STEP], tl.float32)
    for start in range(0, n, STEP):
        total += tl.load(x + start + tl.arange(0, STEP), start + tl.arange(0, STEP) < n, other=0.0)
    tl.store(out, tl.sum(total))


_scale.add_pre_run_hook(lambda *args, **kwargs: SEEN.append(kwargs.get("BLOCK") or args[3]))


def data(n=N):
    return torch.randn(n)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


# Free tiles. Each function doubles its input, or sums it.

GROUP_SIZE = 16
SETTINGS = {"BLOCK": 16, "num_warps": 2}


def local(x):
    page_size = 16
    x = x.contiguous()
    y = torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), page_size),)](x, y, x.numel(), BLOCK=page_size)
    return y


def on_any_device(x, launches=False):
    if not launches:
        return 2 * x
    _scale[(1,)](x, x, len(x), BLOCK=128)
    return x


def into(x, out):
    width = 16
    _scale[(triton.cdiv(len(x), width),)](x, out, len(x), BLOCK=width)


def literal(x):
    y = torch.empty_like(x)
    _scale[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x), 16)
    return y


def _programs(n):
    return (n + GROUP_SIZE - 1) // GROUP_SIZE


def module_constant(x):
    y = torch.empty_like(x)
    _scale[(_programs(len(x)),)](x, y, len(x), BLOCK=GROUP_SIZE)
    return y


def constant_in_lambda(x):
    y = torch.empty_like(x)
    grid = lambda _: (triton.cdiv(len(x), GROUP_SIZE),)  # noqa: E731
    _scale[grid](x, y, len(x), BLOCK=GROUP_SIZE)
    return y


@triton.jit
def _twice(x):
    return 2 * x


def with_its_kernel_inside(x):
    @triton.jit
    def inner(x, y, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + i, _twice(tl.load(x + i, i < n)), i < n)

    y = torch.empty_like(x)
    inner[(triton.cdiv(len(x), GROUP_SIZE),)](x, y, len(x), BLOCK=GROUP_SIZE)
    return y


def config_dict(x):
    y, config = torch.empty_like(x), dict(SETTINGS)
    _scale[(-(-len(x) // config["BLOCK"]),)](x, y, len(x), **config)
    return y


def _tiling(n):
    side = min(16, triton.next_power_of_2(n))
    return side, triton.cdiv(n, side)


def from_helper(x):
    y, (block, programs) = torch.empty_like(x), _tiling(len(x))
    _scale[(programs,)](x, y, len(x), BLOCK=block)
    return y


_cached_tiling = functools.cache(_tiling)


def from_cached_helper(x):
    y, (block, programs) = torch.empty_like(x), _cached_tiling(len(x))
    _scale[(programs,)](x, y, len(x), BLOCK=block)
    return y


def waits_for_a_length(x, length):
    y, width = torch.zeros_like(x), 16
    n = length.item()
    _scale[(triton.cdiv(n, width),)](x, y, n, BLOCK=width)
    return y


def default_argument(x, *, width=16):
    y = torch.empty_like(x)
    _scale[(triton.cdiv(len(x), width),)](x, y, len(x), BLOCK=width)
    return y


_one_config = triton.autotune([triton.Config({"BLOCK": 16})], key=["n"])(_scale)


def single_config(x):
    y = torch.empty_like(x)
    _one_config[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y


def two_launches(x):
    block = 16
    count = triton.cdiv(len(x), block)
    parts, out = x.new_empty(count), x.new_empty(())
    _sums[(count,)](x, parts, len(x), BLOCK=block)
    block = triton.next_power_of_2(count)
    _looped_sum[(1,)](parts, out, count, STEP=block)
    return out


def doubled_sum(x):
    first, second = 16, 32
    y, parts = torch.empty_like(x), x.new_empty(triton.cdiv(len(x), second))
    _scale[(triton.cdiv(len(x), first),)](x, y, len(x), BLOCK=first)
    _sums[(len(parts),)](y, parts, len(x), BLOCK=second)
    return parts.sum()


def _launch_sums(x, parts, block):
    launch = _sums[(triton.cdiv(len(x), block),)]
    launch(x, parts, len(x), BLOCK=block)


def through_a_launcher(x):
    width = 16
    parts = x.new_empty(triton.cdiv(len(x), width))
    _launch_sums(x, parts, width)
    return parts.sum().item()


def make_and_call(x, width=16):
    def closure(x):
        y = torch.empty_like(x)
        _scale.run(x, y, len(x), BLOCK=width, grid=(triton.cdiv(len(x), width),), warmup=False)
        return y

    return closure(x)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.lock, self.width, self.calls = torch.nn.Parameter(torch.ones(N)), threading.Lock(), 16, 0

    def forward(self, x):
        self.calls += 1
        y = torch.empty_like(x)
        _scale[(self.programs(x),)](x * self.weight, y, len(x), BLOCK=self.width)
        return y

    def programs(self, x):
        return triton.cdiv(len(x), self.width)


def _contiguous(function):
    @functools.wraps(function)
    def wrapper(ctx, *tensors):
        return function(ctx, *(tensor.contiguous() for tensor in tensors))

    return wrapper


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @_contiguous
    def backward(ctx, gradient):
        (x,), width = ctx.saved_tensors, 16
        y = torch.empty_like(x)
        _scale[(triton.cdiv(len(x), width),)](x * gradient, y, len(x), BLOCK=width)
        return y


def gradient_of_square(x):
    x = x.clone().requires_grad_()
    torch.utils.checkpoint.checkpoint(Square.apply, x, use_reentrant=False).sum().backward()
    return x.grad


class Double(torch.autograd.Function):
    @staticmethod
    @_contiguous
    def forward(ctx, x):
        y, width = torch.empty_like(x), 16
        _scale[(triton.cdiv(len(x), width),)](x, y, len(x), BLOCK=width)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def applies_double(x):
    return Double.apply(x)


@torch.library.custom_op("tuner_hosts::double", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    y, width = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), width),)](x, y, len(x), BLOCK=width)
    return y


class Projection(torch.nn.Linear):
    def forward(self, x):
        x, width = super().forward(x), 16
        _scale[(triton.cdiv(len(x), width),)](x, y := torch.empty_like(x), len(x), BLOCK=width)
        return y


def with_dropout(x):
    y, width = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), width),)](x * (torch.rand(len(x)) < 2), y, len(x), BLOCK=width)
    return y


def partly_written(x):
    y, width = x.new_empty(2, len(x)), 16
    _scale[(triton.cdiv(len(x), width),)](x, y, len(x), BLOCK=width)
    return y


# Constants with a meaning. Each is called `BLOCK`.


def group_size(x):
    BLOCK = 16
    scales = x.new_empty(triton.cdiv(len(x), BLOCK))
    _sums[(len(scales),)](x, scales, len(x), BLOCK=BLOCK)
    return scales


def callers_partial_sums(x, parts):
    BLOCK = 16
    _sums[(triton.cdiv(len(x), BLOCK),)](x, parts, len(x), BLOCK=BLOCK)


def padded_rows(x):
    BLOCK = 16
    programs = triton.cdiv(len(x), BLOCK)
    y = x.new_zeros(2, programs * BLOCK + BLOCK)
    _scale[(programs,)](x, y, len(x), BLOCK=BLOCK)
    return y[:, : len(x)]


class Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, BLOCK = torch.empty_like(x), 16
        _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
        ctx.save_for_backward(torch.arange(0, len(x), BLOCK))
        return y


def applies_chunked(x):
    return Chunked.apply(x)


class Cache:
    __slots__ = ("layout", "step")

    def __init__(self):
        self.layout, self.step = SimpleNamespace(), 0

    def fill(self, x):
        y, BLOCK = torch.empty_like(x), 16
        _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
        vars(self.layout).update(page=BLOCK)
        return y

    def fill_now_and_then(self, x):
        y, BLOCK = torch.empty_like(x), 16
        _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
        if x[0] > 100:
            self.step = 2 * BLOCK
        return y


LAST, PAGES = None, []


def _remember(value):
    global LAST
    LAST = value


def in_global(x):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    _remember(str(BLOCK))
    return y


def in_global_list(x):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    PAGES.append(BLOCK)
    return y


SIZES = array.array("i")


def in_global_array(x):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    SIZES.append(BLOCK)
    return y


def on_result(x):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    vars(y).update(page=BLOCK)
    return y


def in_returned_closure(x):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    return y, lambda page: page * BLOCK


def returned(x):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    return y, BLOCK


@triton.jit
def _gather(x, table, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(table + i // BLOCK, i < n, other=0) * BLOCK + i % BLOCK
    tl.store(y + i, tl.load(x + source, i < n), i < n)


def page_size(x, table):
    y, BLOCK = torch.empty_like(x), 16
    _gather[(triton.cdiv(len(x), BLOCK),)](x, table, y, len(x), BLOCK=BLOCK)
    return y


@triton.jit
def _sparse(x, keep, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, (i < n) & (tl.load(keep + tl.program_id(0)) != 0), other=0.0), i < n)


def block_mask(x, keep):
    y, BLOCK = torch.empty_like(x), 16
    _sparse[(triton.cdiv(len(x), BLOCK),)](x, keep, y, len(x), BLOCK=BLOCK)
    return y


@triton.jit
def _prefix_sum(x, length, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + i, i < tl.load(length), other=0.0)))


def longest_row(x, length):
    out, BLOCK = x.new_empty(()), 64
    _prefix_sum[(1,)](x, length, out, BLOCK=BLOCK)
    return out


@triton.jit
def _clipped(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.minimum(tl.load(x + i, i < n), BLOCK), i < n)


def limit(counts):
    y, BLOCK = torch.empty_like(counts), 16
    _clipped[(triton.cdiv(len(y), BLOCK),)](counts, y, len(y), BLOCK=BLOCK)
    return y


@triton.jit
def _append(ring, position, x, BLOCK: tl.constexpr):
    tl.store(ring + tl.program_id(0) * BLOCK + tl.load(position) % BLOCK, tl.load(x))


def ring_buffer(ring, position, x):
    BLOCK = 128
    _append[(triton.cdiv(len(ring), BLOCK),)](ring, position, x, BLOCK=BLOCK)


@triton.jit
def _root(x, y, BLOCK: tl.constexpr):
    square = tl.abs(tl.load(x + tl.program_id(0)))
    root = square + 1
    for _ in range(BLOCK):
        root = (root + square / root) / 2
    tl.store(y + tl.program_id(0), root)


def iterations(x):
    y, BLOCK = torch.empty_like(x), 16
    _root[(len(x),)](x, y, BLOCK=BLOCK)
    return y


@triton.jit
def _chunk_scan(x, length, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < tl.load(length)
    tl.store(y + i, tl.cumsum(tl.load(x + i, inside, other=0.0), 0), inside)


def chunk_longer_than_the_data(x, length):
    y, BLOCK = torch.zeros_like(x), 32
    _chunk_scan[(triton.cdiv(len(x), BLOCK),)](x, length, y, BLOCK=BLOCK)
    return y


@triton.jit
def _split_sums(x, length, parts, BLOCK: tl.constexpr):
    each = tl.cdiv(tl.cdiv(tl.load(length), 2), BLOCK) * BLOCK
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(each * tl.program_id(0), each * (tl.program_id(0) + 1), BLOCK):
        total += tl.load(x + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < tl.load(length), other=0.0)
    tl.store(parts + tl.program_id(0), tl.sum(total))


def where_a_split_starts(x, length):
    parts, BLOCK = x.new_empty(2), 16
    _split_sums[(2,)](x, length, parts, BLOCK=BLOCK)
    return parts


def in_another_branch(x, length):
    out, BLOCK = x.new_empty(()), 128
    if length.item() < len(x):
        _prefix_sum[(1,)](x, length, out, BLOCK=BLOCK)
    else:
        _looped_sum[(1,)](x, out, len(x), STEP=BLOCK)
    return out


def slots_on_the_host(x, positions):
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    return y[positions.long() % BLOCK]


STEP = 0


def slot_of_a_later_call(x):
    global STEP
    y, BLOCK = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    STEP += 1
    return y[STEP % BLOCK]


# Functions that cannot be run again.


def writes_a_file(x, path):
    y, width = torch.empty_like(x), 16
    _scale[(triton.cdiv(len(x), width),)](x, y, len(x), BLOCK=width)
    with open(path, "a") as log:  # noqa: PTH123
        log.write("called\n")
    return y


def takes_a_lock(x, layer):
    with layer.lock:
        _scale[(1,)](x, x, len(x), BLOCK=128)


@functools.cache
def _workspace(n):
    return torch.zeros(n)


def fills_a_cached_buffer(x):
    width = 16
    _sums[(triton.cdiv(len(x), width),)](x, _workspace(len(x)), len(x), BLOCK=width)
    return _workspace(len(x)).sum()


def makes_its_own_data():
    x, width = data(), 16
    _scale[(triton.cdiv(len(x), width),)](x, x, len(x), BLOCK=width)
