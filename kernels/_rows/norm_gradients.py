"""The gradients of RMSNorm and LayerNorm. The forward pass saves no statistics, so they are computed again.

With `n` the normalised row and `g = grad * weight`, the input's gradient is `(g - n * mean(g * n) - mean(g)) * rstd`.
RMSNorm is not CENTRED, and has no `mean(g)`. Each program takes many rows and keeps its own sums for the weight and the
bias, which a last launch adds up in a fixed order. A row that is longer than a tile gets its means from a first launch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from .._checks import check_tensors
from .._dependent_launch import can_follow, lead
from .._matmul.split_k import sum_splits
from .._sizes import cdiv, power_of_2
from .._training import check_alike
from .addressing import as_rows, eviction
from .norms import norm_shape


@triton.jit
def _mean(values, N):
    return tl.sum(values, 1, keep_dims=True) / N


@triton.jit(do_not_specialize=["M"])
def _row_statistics(
    grad, x, weight, statistics, M, N, pitches, eps,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fills [M, 4] with each row's mean, rstd, mean(g * n) and mean(g)."""
    rows, lanes = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    grad, x = grad + rows * pitches[0], x + rows * pitches[1]
    origin = tl.zeros((ROWS, 1), tl.float32)
    if CENTRED:  # moments about the first tile's mean stay accurate far from zero
        origin = _mean(tl.load(x + lanes, rows < M, 0.0).to(tl.float32), BLOCK)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    offsets, squares, products, gains = zeros, zeros, zeros, zeros
    for step in tl.range((N - 1) // BLOCK + 1, num_stages=STAGES):
        columns = step * BLOCK + lanes + tl.zeros((ROWS, 1), tl.int32)
        live = (rows < M) & (columns < N)
        apart = tl.where(live, tl.load(x + columns, live, 0.0).to(tl.float32) - origin, 0.0)
        g = tl.load(grad + columns, live, 0.0).to(tl.float32) * tl.load(weight + columns, columns < N, 0.0)
        squares, products = squares + apart * apart, products + g * apart
        if CENTRED:
            offsets, gains = offsets + apart, gains + g
    moved, level = _mean(offsets, N), _mean(gains, N)
    rstd = tl.rsqrt(tl.maximum(_mean(squares, N) - moved * moved, 0.0) + eps)
    statistics += rows * 4
    tl.store(statistics, origin + moved, rows < M)
    tl.store(statistics + 1, rstd, rows < M)
    tl.store(statistics + 2, (_mean(products, N) - moved * level) * rstd, rows < M)
    tl.store(statistics + 3, level, rows < M)


@triton.jit(do_not_specialize=["M"])
def _norm_gradients(
    grad, x, grad_sum, weight, statistics, dx, dweights, dbiases, M, N, pitches, eps,
    CENTRED: tl.constexpr, EARLY: tl.constexpr, EVICT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid is [tiles along a row, groups of rows]. `dweights` and `dbiases` have a row for each group."""
    lead(EARLY)
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    # In the shape of a tile, and so in its layout. A single row would be shuffled between threads in every step.
    gains = tl.load(weight + columns + tl.zeros((ROWS, 1), tl.int32), columns < N, 0.0)
    dweight, dbias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for step in tl.range(tl.program_id(1), (M - 1) // ROWS + 1, tl.num_programs(1), num_stages=STAGES):
        rows = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        live = (rows < M) & (columns < N)
        given = tl.load(grad + rows * pitches[0] + columns, live, 0.0, eviction_policy=EVICT).to(tl.float32)
        values = tl.load(x + rows * pitches[1] + columns, live, 0.0, eviction_policy=EVICT).to(tl.float32)
        if grad_sum is not None:
            passed = tl.load(grad_sum + rows * pitches[2] + columns, live, 0.0, eviction_policy=EVICT)
        g, level = given * gains, 0.0
        if statistics is None:
            if CENTRED:
                values, level = tl.where(live, values - _mean(values, N), 0.0), _mean(g, N)
            rstd = tl.where(rows < M, tl.rsqrt(_mean(values * values, N) + eps), 0.0)
            slope = _mean(g * values, N) * rstd
        else:
            rstd = tl.load(statistics + rows * 4 + 1, rows < M, 0.0)
            slope = tl.load(statistics + rows * 4 + 2, rows < M, 0.0)
            if CENTRED:
                values -= tl.load(statistics + rows * 4, rows < M, 0.0)
                level = tl.load(statistics + rows * 4 + 3, rows < M, 0.0)
        normed = values * rstd
        result = (g - normed * slope - level) * rstd
        if grad_sum is not None:
            result += passed
        tl.store(dx + rows * N + columns, result, live)
        dweight, dbias = dweight + given * normed, dbias + given
    places = tl.program_id(1).to(tl.int64) * N + columns
    tl.store(dweights + places, tl.sum(dweight, 0, keep_dims=True), columns < N)
    if dbiases is not None:
        tl.store(dbiases + places, tl.sum(dbias, 0, keep_dims=True), columns < N)


def shape(kernel: str, grad: Tensor, x: Tensor, weight: Tensor, grad_sum: Tensor | None) -> dict[str, Any]:
    check_alike(kernel, "grad", grad, x.shape)
    check_alike(kernel, "grad_sum", grad_sum, x.shape)
    return norm_shape(kernel, x, weight, None, grad_sum)


def inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, residual: bool = False) -> dict[str, Any]:
    sizes = {"grad": (M, N), "x": (M, N), "weight": (N,)} | ({"grad_sum": (M, N)} if residual else {})
    return {name: torch.randn(size, dtype=dtype, device=device) for name, size in sizes.items()}


def empty_gradients(x: Tensor, bias: bool) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), *(x.new_empty(x.shape[-1]) for _ in range(1 + bias))


def default(M: int, N: int, dtype: torch.dtype) -> dict[str, Any]:
    """Whole rows while their sums stay in registers, and about 16 warps for each multiprocessor."""
    is_ragged = N % 16 != 0  # then each element is loaded by itself
    block = max(32, power_of_2(N)) if N * dtype.itemsize <= (4096 if is_ragged else 16384) else 2048
    rows = min(max(1024 // block, 1), power_of_2(M))
    warps = min(max(rows * block // 256, 1), 16)
    waves, stages = max(16 // warps, 1), 1 if is_ragged else 4 if block * dtype.itemsize <= 8192 else 3
    return {"ROWS": rows, "BLOCK": block, "WAVES": waves, "STAGES": stages, "STREAM": False, "num_warps": warps}


def differentiate(
    name: str, grad: Tensor, x: Tensor, weight: Tensor, eps: float, grad_sum: Tensor | None, centred: bool, bias: bool,
    WAVES: int, STREAM: bool, **tile: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of `x`, of the weight and, if there is one, of the bias."""
    check_tensors(name, grad, x, weight, *(() if grad_sum is None else (grad_sum,)))
    dx, *totals = empty_gradients(x, bias)
    if not x.numel():
        return dx, *(each.zero_() for each in totals)
    N = x.shape[-1]
    M, weight, (grad, grad_gap), (x, x_gap) = x.numel() // N, weight.contiguous(), as_rows(grad), as_rows(x)
    grad_sum, sum_gap = (None, 0) if grad_sum is None else as_rows(grad_sum)
    sizes = M, N, (N + grad_gap, N + x_gap, N + sum_gap), float(eps), centred
    across, down = cdiv(N, tile["BLOCK"]), cdiv(M, tile["ROWS"])
    groups = min(max(WAVES * tuner.gpu_of(x).sms // across, 1), down)
    parts = totals if groups == 1 else [x.new_empty((groups, N), dtype=torch.float32) for _ in totals]
    statistics = x.new_empty((M, 4), dtype=torch.float32) if across > 1 else None
    with torch.cuda.device(x.get_device()):
        if across > 1:
            _row_statistics[(down,)](grad, x, weight, statistics, *sizes, **tile)
        _norm_gradients[across, groups](
            grad, x, grad_sum, weight, statistics, dx, parts[0], parts[1] if bias else None, *sizes,
            groups > 1 and can_follow(x), eviction(STREAM), **tile,
        )  # fmt: skip
        for part, total in zip(parts, totals, strict=True) if groups > 1 else ():
            sum_splits(part, total)
    return dx, *totals
