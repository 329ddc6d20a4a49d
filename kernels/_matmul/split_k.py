"""Adding up a product whose sum was split among programs. The order is fixed, so every run gives the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._dependent_launch import can_follow, follow
from .._sizes import cdiv
from .epilogue import PLAIN, finish
from .products import corner

_TILE_PIECE = 512


@triton.jit
def _sum(parts, places, live, size, splits, DEPTH: tl.constexpr):
    total = tl.zeros((DEPTH, places.shape[0]), parts.dtype.element_ty)
    for first in range(0, splits, DEPTH):
        split = (first + tl.arange(0, DEPTH))[:, None]
        total += tl.load(parts + split.to(tl.int64) * size + places, (split < splits) & live, 0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["N", "splits"])
def _sum_splits(
    parts, out, size, N, splits, scales, bias, ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    follow(EARLY)
    total = _sum(parts, places, places < size, size, splits, DEPTH)
    total = finish(total, places // N, places % N, size // N, N, scales, bias, ACTIVATION)
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)


def sum_splits(parts: torch.Tensor, out: torch.Tensor, epilogue: dict[str, Any] = PLAIN) -> None:
    """Adds up `parts` along its first dimension. Both tensors are dense."""
    splits, size, early = parts.shape[0], out.numel(), can_follow(out)
    depth, block = (4, 1024) if splits <= 4 else (8, 512) if splits <= 16 else (64, 64)
    _sum_splits[(cdiv(size, block),)](
        parts, out, size, out.shape[-1], splits, **epilogue, EARLY=early, DEPTH=depth, BLOCK=block, launch_pdl=early
    )


@triton.jit(do_not_specialize=["M", "GROUP_M", "splits"])
def _sum_last_tiles(
    parts, out, M, N, GROUP_M, splits, scales, bias, ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile, tiles = tl.program_id(1), tl.num_programs(1)
    row, col = corner(tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N) - tiles + tile, M, N, GROUP_M, BLOCK_M, BLOCK_N)
    within = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, cols = row + within // BLOCK_N, col + within % BLOCK_N
    live = (rows < M) & (cols < N)
    follow(EARLY)
    total = _sum(parts, tile * (BLOCK_M * BLOCK_N) + within, live, tiles * (BLOCK_M * BLOCK_N), splits, 4)
    total = finish(total, rows, cols, M, N, scales, bias, ACTIVATION)
    tl.store(out + rows.to(tl.int64) * N + cols, total.to(out.dtype.element_ty), live)


def sum_last_tiles(parts: torch.Tensor, out: torch.Tensor, group_m: int, epilogue: dict[str, Any]) -> None:
    """Adds up `parts`, which is [splits, tiles, rows, columns], into the last tiles of the matrix `out`."""
    (splits, tiles, rows, cols), early = parts.shape, can_follow(out)
    block = min(_TILE_PIECE, rows * cols)
    _sum_last_tiles[rows * cols // block, tiles](
        parts, out, *out.shape, group_m, splits, **epilogue,
        EARLY=early, BLOCK_M=rows, BLOCK_N=cols, BLOCK=block, launch_pdl=early,
    )  # fmt: skip
