"""Addressing the rows of a matrix so that loads are 16 bytes wide, whatever the rows' length.

The compiler widens a load only if it starts on a whole vector and its mask changes only between vectors. So a row
is a *body* of whole vectors and, where its length is ragged, a few elements at its *edges*.

A tile is `(rows, columns, places, live)`, where the places are offsets in a dense matrix.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from .._sizes import power_of_2

VECTOR = tl.constexpr(8)


@triton.jit
def bodies(rows, M, N, RAGGED: tl.constexpr):
    """For a column of row numbers: those, and each body's first column, first place and length."""
    if RAGGED:
        first = (rows * N + VECTOR - 1) // VECTOR * VECTOR
        head = (first - rows * N).to(tl.int32)
    else:
        first = rows * N // VECTOR * VECTOR
        head = tl.zeros(rows.shape, tl.int32)
    return rows, head, first, tl.where(rows < M, tl.maximum(N - head, 0), 0) // VECTOR * VECTOR


@triton.jit
def body_tile(body, start, BLOCK: tl.constexpr):
    """The tile that begins `start` elements into each body, and how many elements of each row it holds."""
    rows, head, first, length = body
    lanes = tl.arange(0, BLOCK)[None, :]
    count = tl.minimum(tl.maximum(length - start, 0), BLOCK).to(tl.int32) // VECTOR * VECTOR
    return (rows, head + start + lanes, first + start + lanes, lanes < count), count


@triton.jit
def edge_tile(body, M, N, with_head, with_tail):
    """The elements before and after each body."""
    rows, head, _, length = body
    lanes = tl.arange(0, 2 * VECTOR)[None, :]
    columns = tl.where(lanes < VECTOR, lanes, head + length + lanes - VECTOR)
    wanted = ((lanes < head) & with_head) | ((lanes >= VECTOR) & with_tail)
    return rows, columns, rows * N + columns, wanted & (columns < N) & (rows < M)


@triton.jit
def load_tile(x, gap, tile, PAD: tl.constexpr, EVICT: tl.constexpr):
    """`gap` is the distance from the end of a row of `x` to the start of the next."""
    rows, _, places, live = tile
    return tl.load(x + rows * gap + places, live, PAD, eviction_policy=EVICT)


@triton.jit
def share_of(N, split, splits, BLOCK: tl.constexpr):
    """The first step along a row, and the one after the last, when several programs share it."""
    steps = (N - 1) // BLOCK + 1
    share = tl.cdiv(steps, splits)
    return split * share, tl.minimum(split * share + share, steps)


def rows_shape(kernel: str, x: torch.Tensor) -> dict[str, int]:
    if x.dim() == 0:
        raise ValueError(f"{kernel} needs a tensor of at least one dimension")
    return {"M": math.prod(x.shape[:-1]), "N": x.shape[-1]}


def as_rows(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A tensor with dense and evenly spaced rows, and the gap between them. Only other layouts are copied."""
    if x.is_contiguous():
        return x, 0
    x = x.reshape(-1, x.shape[-1])
    return (x, x.stride(0) - x.shape[1]) if x.stride(1) == 1 else (x.contiguous(), 0)


def is_ragged(N: int) -> bool:
    return bool(N % VECTOR.value)


def eviction(stream: bool) -> str:
    """Data that is read for the last time can leave the caches first, which keeps the output there."""
    return "evict_first" if stream else ""


def plain_tile(M: int, N: int, widest: int) -> dict[str, int]:
    """For defaults: whole rows up to `widest`, several of them if they are short, and 16 elements a thread."""
    block = min(max(32, power_of_2(N)), widest)
    rows = min(max(1024 // block, 1), power_of_2(M))
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(max(rows * block // 512, 1), 16)}


def split_tile(M: int, N: int, sms: int, most: int) -> dict[str, Any]:
    """For defaults of kernels that only read: long rows are split until each multiprocessor has a few programs."""
    splits = min(power_of_2(4 * sms // max(M, 1)), power_of_2(N // 16384), most)
    return {**plain_tile(M, N, 4096), "SPLITS": splits, "STREAM": False}
