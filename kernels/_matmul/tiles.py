"""What the tensor-core kernels share: TMA descriptors, and rows cut into groups."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .._checks import check_placement


def needs_small_tiles(dtype: torch.dtype, *widths: int) -> bool:
    """Whether large ones would spill: float32 is multiplied, and ragged rows are loaded, an element at a time."""
    return dtype == torch.float32 or any(width % 16 for width in widths)


def addressable(x: torch.Tensor) -> bool:
    """Whether TMA can read `x`: rows are dense and start on 16 bytes, and coordinates fit 32 bits."""
    *outer, inner = x.stride()
    step = 16 // x.element_size()
    aligned = all(stride and stride % step == 0 for stride in outer) and x.data_ptr() % 16 == 0
    return inner == 1 and aligned and max(x.shape) < 2**30


def describe(x: torch.Tensor, rows: int, cols: int) -> Any:
    """A descriptor for tiles of the last two dimensions."""
    return TensorDescriptor.from_tensor(x, [1] * (x.dim() - 2) + [rows, cols])


def check_indices(kernel: str, name: str, indices: torch.Tensor, like: torch.Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{kernel} takes {name} as int32 or int64, not {indices.dtype}")
    check_placement(kernel, like, indices)


@triton.jit
def steps_over(size, step):
    """At least one. Where a loop may be skipped, ptxas can make each of Hopper's matrix instructions wait (C7515)."""
    return tl.maximum(tl.cdiv(size, step), 1)


@triton.jit
def cut_groups(offsets, groups, rows, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr):
    """Each group's first row, its end, and the tiles of rows up to that end. The rows left over are one more group."""
    group = tl.arange(0, BLOCK_G)
    starts = tl.where(group == 0, 0, tl.load(offsets + group - 1, (group > 0) & (group <= groups), rows))
    ends = tl.load(offsets + group, group < groups, rows)
    # Bad offsets cannot be refused without waiting for the device, but they must not lead outside a tensor.
    starts = tl.minimum(tl.maximum(starts, 0), rows).to(rows.dtype)
    ends = tl.minimum(tl.maximum(ends, starts), rows).to(rows.dtype)
    return starts, ends, tl.cumsum(tl.cdiv(ends - starts, BLOCK_M), 0)


@triton.jit
def find_group(row_tile, starts, ends, tile_ends, BLOCK_M: tl.constexpr):
    """The group that holds this tile of rows, with its first row, its end and its first tile."""
    tile_starts = tile_ends - tl.cdiv(ends - starts, BLOCK_M)
    mine = (tile_starts <= row_tile) & (row_tile < tile_ends)
    group = tl.sum(tl.where(mine, tl.arange(0, starts.shape[0]), 0))
    start, end = tl.sum(tl.where(mine, starts, 0)), tl.sum(tl.where(mine, ends, 0))
    return group, start, end, tl.sum(tl.where(mine, tile_starts, 0))
