"""Sum, maximum and argmax along one dimension. Sums are kept in float32, and no atomics are used."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from ._checks import check_tensors
from ._dependent_launch import can_follow, follow, lead
from ._rows.addressing import (
    VECTOR,
    as_rows,
    bodies,
    body_tile,
    edge_tile,
    eviction,
    is_ragged,
    load_tile,
    share_of,
    split_tile,
)
from ._sizes import cdiv, power_of_2

_OPS: dict[str, Callable[[Tensor, int], Tensor]] = {"sum": torch.sum, "max": torch.amax, "argmax": torch.argmax}
_NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def _meet(held, where, values, place, OP: tl.constexpr):
    """Adds later values to what each lane holds. As in torch, NaN is the largest, and the first of equals wins."""
    if OP == "sum":
        held += values
    elif OP == "max":
        held = tl.maximum(held, values, propagate_nan=tl.PropagateNan.ALL)
    else:
        better = ~(values <= held) & (held == held)
        held, where = tl.where(better, values, held), tl.where(better, place, where)
    return held, where


@triton.jit
def _settle(held, where, OP: tl.constexpr):
    """Each row's result over its lanes, and for argmax the least `where` that has it."""
    if OP == "sum":
        result = tl.sum(held, 1, keep_dims=True)
    else:
        bits = held.to(tl.int32, bitcast=True)  # `tl.max` drops NaN, so compare integers that order as the floats do
        keys = tl.where(held != held, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
        top = tl.max(keys, 1, keep_dims=True)
        result = tl.where(top < 0, -top | -0x80000000, top).to(tl.float32, bitcast=True)
        if OP == "argmax":
            where = tl.where(keys == top, where, _NOWHERE)
    return result, tl.min(where, 1, keep_dims=True)


@triton.jit
def _peaks(values):
    """The largest of each vector of 8, or its NaN, which `tl.max` would drop."""
    for _ in tl.static_range(3):
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        values = tl.maximum(even, odd, propagate_nan=tl.PropagateNan.ALL)
    return values


@triton.jit(do_not_specialize=["M", "N"])
def _reduce(
    x, origins, out, indices, M, N, K, gap, OP: tl.constexpr, INNER: tl.constexpr, RAGGED: tl.constexpr,
    EVICT: tl.constexpr, LEADS: tl.constexpr, FOLLOWS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """From [M, N, K] to [M, K, splits]. If `x` holds partial maxima, `origins` says where each came from."""
    lead(LEADS)
    follow(FOLLOWS)
    PAD: tl.constexpr = 0.0 if OP == "sum" else float("-inf")
    # Following a 16-bit element's place costs more than loading it, so argmax finds the best vector and rereads it.
    SPAN: tl.constexpr = VECTOR if OP == "argmax" and not INNER and x.dtype.element_ty != tl.float32 else 1
    split, splits, lanes = tl.program_id(1), tl.num_programs(1), tl.arange(0, BLOCK)[None, :]
    if INNER:  # a tile's rows are neighbours in memory
        across = tl.cdiv(K, ROWS)
        outer = (tl.program_id(0) // across).to(tl.int64)
        kept = tl.program_id(0) % across * ROWS + tl.arange(0, ROWS)[:, None]
        rows, live, head = outer * K + kept, kept < K, 0
    else:
        rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        body = bodies(rows, M, N, RAGGED)
        live, head = rows < M, body[1]
    first, last = share_of(N, split, splits, BLOCK)
    held, where = tl.full((ROWS, BLOCK // SPAN), PAD, tl.float32), tl.zeros((ROWS, BLOCK // SPAN), tl.int32)
    for step in tl.range(first, last, loop_unroll_factor=UNROLL):
        if INNER:
            along = step * BLOCK + lanes
            values = tl.load(x + (outer * N + along) * K + kept, live & (along < N), PAD, eviction_policy=EVICT)
        else:
            values = load_tile(x, gap, body_tile(body, step * BLOCK, BLOCK)[0], PAD, EVICT)
        terms = _peaks(values.to(tl.float32)) if SPAN > 1 else values.to(tl.float32)
        held, where = _meet(held, where, terms, tl.cast(step - first, tl.int32), OP)
    result, offset = _settle(held, where * BLOCK + tl.arange(0, BLOCK // SPAN)[None, :] * SPAN, OP)
    if SPAN > 1:
        vector = load_tile(x, gap, body_tile(body, first * BLOCK + offset, SPAN)[0], PAD, "")
        result, offset = _settle(vector.to(tl.float32), offset + tl.arange(0, SPAN)[None, :], OP)
    index = offset.to(tl.int64) + head + first * BLOCK
    if RAGGED:  # the head goes to the first split and the tail to the last, so that the splits stay in order
        edge = edge_tile(body, M, N, split == 0, split == splits - 1)
        ends = tl.broadcast_to(tl.arange(0, edge[1].shape[1])[None, :], edge[1].shape)
        value, end = _settle(load_tile(x, gap, edge, PAD, "").to(tl.float32), ends, OP)
        column = tl.sum(tl.where(ends == end, edge[1], 0), 1, keep_dims=True).to(tl.int64)
        tied = (value == result) | ((value != value) & (result != result))
        result, index = _meet(result, tl.where(tied, tl.minimum(index, column), index), value, column, OP)
    if out is not None:
        tl.store(out + rows * splits + split, result, live)
    if indices is not None:
        if origins is not None:
            index = tl.load(origins + rows * N + index, live)
        tl.store(indices + rows * splits + split, index, live)


def _sizes(x: Tensor, dim: int | None) -> tuple[int, int, int]:
    if dim is None:
        return 1, x.numel(), 1
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"reduce got dim={dim} for a tensor of shape {tuple(x.shape)}")
    dim %= x.dim()
    return math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])


def _shape(x: Tensor, op: str, dim: int | None) -> dict[str, Any]:
    if op not in _OPS:
        raise ValueError(f"reduce does sum, max or argmax, not {op!r}")
    M, N, K = _sizes(x, dim)
    return {"M": M, "N": N, "K": K, "op": op}


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, K: int = 1, op: str = "sum") -> tuple[Any, ...]:
    return torch.randn((M, N) if K == 1 else (M, N, K), dtype=dtype, device=device), op, 1


def _default(M: int, N: int, K: int, gpu: Any) -> dict[str, Any]:
    if K <= 1:
        config = split_tile(M, N, gpu.sms, 1024)
    else:
        rows = min(power_of_2(K), 64)
        block = max(min(power_of_2(N), 1024 // rows), 16)
        splits = min(power_of_2(4 * gpu.sms // max(M * K // rows, 1)), power_of_2(N // max(256, 2 * block)), 1024)
        warps = max(rows * block // 256, 1)
        config = {"ROWS": rows, "BLOCK": block, "SPLITS": splits, "STREAM": False, "num_warps": warps}
    if N >= 2**30:
        config["SPLITS"] = 1024
    return {**config, "UNROLL": 4 if 4 * config["BLOCK"] * config["SPLITS"] <= N else 1}


def _launch(
    x: Tensor, origins: Tensor | None, out: Tensor | None, indices: Tensor | None, M: int, N: int, K: int, op: str,
    ROWS: int, BLOCK: int, num_warps: int, SPLITS: int = 1, UNROLL: int = 1, STREAM: bool = False,
    follows: bool = False,
) -> None:  # fmt: skip
    inner = K > 1
    x, gap = (x, 0) if x.is_contiguous() else (x.contiguous(), 0) if inner else as_rows(x.reshape(M, N))
    _reduce[M * cdiv(K, ROWS) if inner else cdiv(M, ROWS), SPLITS](
        x, origins, out, indices, M, N, K, gap, op, inner, not inner and is_ragged(N), eviction(STREAM),
        SPLITS > 1 and can_follow(x), follows, ROWS, BLOCK, UNROLL, num_warps=num_warps, launch_pdl=follows,
    )  # fmt: skip


@tuner.template(
    space="../search_spaces/reduce.toml",
    shapes="../studies/reduce.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=lambda x, op, dim: _OPS[op](x.flatten(), 0) if dim is None else _OPS[op](x, dim),
    cache_launches=True,
)
def reduce(x: Tensor, op: str = "sum", dim: int | None = -1, *, config: dict[str, Any]) -> Tensor:
    """`x.sum(dim)`, `x.amax(dim)` or `x.argmax(dim)`. With `dim=None`, over all the elements."""
    check_tensors("reduce", x)
    (M, N, K), splits = _sizes(x, dim), config["SPLITS"]
    if not N and op != "sum":
        raise ValueError(f"no {op} can be taken over no elements, as in a tensor of shape {tuple(x.shape)}")
    sizes = [] if dim is None else [size for axis, size in enumerate(x.shape) if axis != dim % x.dim()]
    out = x.new_empty(sizes, dtype=torch.int64 if op == "argmax" else x.dtype)
    if not x.numel():
        return out.zero_()
    values, indices = (None, out) if op == "argmax" else (out, None)
    with torch.cuda.device(x.get_device()):
        if splits == 1:
            _launch(x, None, values, indices, M, N, K, op, **config)
        else:
            partials = x.new_empty((M * K, splits), dtype=torch.float32)
            origins = torch.empty_like(partials, dtype=torch.int64) if op == "argmax" else None
            _launch(x, None, partials, origins, M, N, K, op, **config)
            tile = (4, 32, 1) if splits <= 32 else (1, 128, 1) if splits <= 128 else (1, 1024, 4)  # rows, block, warps
            _launch(partials, origins, values, indices, M * K, splits, 1, op, *tile, follows=can_follow(x))
    return out
