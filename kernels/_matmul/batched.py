"""The kernels behind `bmm`, `grouped_gemm` and pointwise convolutions: many products in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl

import tuner

from .._sizes import cdiv, power_of_2
from .products import corner
from .tiles import addressable, cut_groups, describe, find_group, needs_small_tiles, steps_over


@triton.jit
def _locate(tile, cuts, M, N, GROUP_M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Which matrix of `a` and of `b` a tile belongs to, its first row and column, and where its rows end."""
    across = tl.cdiv(N, BLOCK_N)
    if cuts is None:
        each = tl.cdiv(M, BLOCK_M) * across
        row, col = corner(tile % each, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        batch, group, end = tile // each, tile // each, M
    else:
        group, start, end, first = find_group(tile // across, cuts[0], cuts[1], cuts[2], BLOCK_M)
        row, col = corner(tile - first * across, end - start, N, GROUP_M, BLOCK_M, BLOCK_N)
        batch, row = tl.zeros_like(group), start + row
    return batch, group, row, col, end


@triton.jit
def _by_pointers(
    a, b, a_strides, b_strides, batch, group, row, col, end, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    a += batch.to(tl.int64) * a_strides[0] + rows.to(tl.int64)[:, None] * a_strides[1]
    b += group.to(tl.int64) * b_strides[0] + cols.to(tl.int64)[None, :] * b_strides[2]
    a += ks.to(tl.int64)[None, :] * a_strides[2]
    b += ks.to(tl.int64)[:, None] * b_strides[1]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps_over(K, BLOCK_K)):
        live = ks < K - step * BLOCK_K
        left = tl.load(a, (rows < end)[:, None] & live[None, :], 0.0)
        right = tl.load(b, live[:, None] & (cols < N)[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += tl.cast(a_strides[2], tl.int64) * BLOCK_K
        b += tl.cast(b_strides[1], tl.int64) * BLOCK_K
    return total


@triton.jit
def _tile_of(source, batch, row, col, ROWS: tl.constexpr, COLS: tl.constexpr, FLIPPED: tl.constexpr):
    if FLIPPED:
        tile = source.load([batch, col, row]).reshape(COLS, ROWS).T
    else:
        tile = source.load([batch, row, col]).reshape(ROWS, COLS)
    return tile


@triton.jit
def _by_tma(
    a, b, batch, group, row, col, K, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps_over(K, BLOCK_K)):
        left = _tile_of(a, batch, row, step * BLOCK_K, BLOCK_M, BLOCK_K, A_FLIPPED)
        right = _tile_of(b, group, step * BLOCK_K, col, BLOCK_K, BLOCK_N, B_FLIPPED)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _store(out, bias, total, batch, row, col, end, M, N, TMA: tl.constexpr):
    rows, cols = row + tl.arange(0, total.shape[0]), col + tl.arange(0, total.shape[1])
    if bias is not None:
        total += tl.load(bias + cols, cols < N, 0.0)[None, :]
    if TMA:
        out.store([batch, row, col], total.to(out.dtype).reshape(1, total.shape[0], total.shape[1]))
    else:
        places = (batch.to(tl.int64) * M + rows)[:, None] * N + cols[None, :]
        tl.store(out + places, total.to(out.dtype.element_ty), (rows < end)[:, None] & (cols < N)[None, :])


@triton.jit(do_not_specialize=["B", "M", "GROUP_M"])
def _products(
    a, b, out, bias, offsets, a_strides, b_strides, B, M, N, K, GROUP_M,
    M_MULTIPLE: tl.constexpr, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, TMA_OUT: tl.constexpr,
    PERSISTENT: tl.constexpr, BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Operands with no strides are descriptors.

    With offsets, `a` is one matrix. Each group of its rows has a matrix of `b`, and the rows left over give zeros.
    """
    M = M // M_MULTIPLE * M_MULTIPLE  # lets the compiler widen the loads of a column-major `a`
    if offsets is None:
        cuts: tl.constexpr = None
        tiles = B * tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    else:
        cuts = cut_groups(offsets, B, M, BLOCK_G, BLOCK_M)
        tiles = tl.max(cuts[2]) * tl.cdiv(N, BLOCK_N)
    if PERSISTENT:
        # The store counts tiles for itself. With no value shared, it can overlap the next tile's first loads.
        stored = tl.program_id(0) - tl.num_programs(0)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            batch, group, row, col, end = _locate(tile, cuts, M, N, GROUP_M, BLOCK_M, BLOCK_N)
            total = _by_tma(a, b, batch, group, row, col, K, A_FLIPPED, B_FLIPPED, BLOCK_M, BLOCK_N, BLOCK_K)
            stored += tl.num_programs(0)
            batch, group, row, col, end = _locate(stored, cuts, M, N, GROUP_M, BLOCK_M, BLOCK_N)
            if offsets is not None:
                total = tl.where(group < B, total, 0.0)
            _store(out, bias, total, batch, row, col, end, M, N, TMA_OUT)
    elif tl.program_id(0) < tiles:
        batch, group, row, col, end = _locate(tl.program_id(0), cuts, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        if a_strides is None:
            total = _by_tma(a, b, batch, group, row, col, K, A_FLIPPED, B_FLIPPED, BLOCK_M, BLOCK_N, BLOCK_K)
        else:
            real = tl.minimum(group, B - 1)
            total = _by_pointers(
                a, b, a_strides, b_strides, batch, real, row, col, end, N, K, BLOCK_M, BLOCK_N, BLOCK_K
            )
        if offsets is not None:
            total = tl.where(group < B, total, 0.0)
        _store(out, bias, total, batch, row, col, end, M, N, TMA_OUT)


def _described(x: torch.Tensor, rows: int, cols: int) -> tuple[Any, bool]:
    """A descriptor of `x` or of its transpose, or None; and whether it is of the transpose."""
    if addressable(x):
        return describe(x, rows, cols), False
    return (describe(x.mT, cols, rows), True) if addressable(x.mT) else (None, False)


def multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    ALGORITHM: str,
    **config: Any,
) -> None:
    """Fills the dense `out` with `a @ b`; all have three dimensions. Operands that TMA cannot address get pointers."""
    if ALGORITHM not in ("pointer", "tma", "persistent"):
        raise ValueError(f"ALGORITHM is pointer, tma or persistent, not {ALGORITHM!r}")
    (B, K, N), M = b.shape, a.shape[1]
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    # Only the device knows the groups, so the grid allows for a part tile in each.
    tiles = (B * cdiv(M, block_m) if offsets is None else min(M, cdiv(M, block_m) + B)) * cdiv(N, block_n)
    operands, strides = [a, b, out], [a.stride(), b.stride()]
    flags = dict.fromkeys(("A_FLIPPED", "B_FLIPPED", "TMA_OUT", "PERSISTENT"), False)
    multiple = 16 if a.stride(1) == 1 and M % 16 == 0 else 1
    if ALGORITHM != "pointer":
        (left, a_flipped), (right, b_flipped) = _described(a, block_m, block_k), _described(b, block_k, block_n)
        # A group may start at any row, and TMA cannot start in the middle of 16 bytes.
        if left and right and not (a_flipped and offsets is not None):
            whole = offsets is None and addressable(out)
            operands, strides = [left, right, describe(out, block_m, block_n) if whole else out], [None, None]  # type: ignore[list-item]
            flags.update(A_FLIPPED=a_flipped, B_FLIPPED=b_flipped, TMA_OUT=whole, PERSISTENT=ALGORITHM == "persistent")
            multiple = 1
    programs = min(tiles, config["WAVES"] * tuner.gpu_of(a).sms) if flags["PERSISTENT"] else tiles
    del config["WAVES"]
    block_g = 1 if offsets is None else max(32, power_of_2(B + 1))
    with torch.cuda.device(a.get_device()):
        _products[(programs,)](
            *operands, bias, offsets, *strides, B, M, N, K, M_MULTIPLE=multiple, BLOCK_G=block_g, **flags, **config
        )


def default_tiles(rows: int, cols: int, depth: int, dtype: torch.dtype) -> dict[str, Any]:
    """Masked pointers, in tiles that fit the shared memory of every card since Ampere."""
    small = needs_small_tiles(dtype, cols, depth)
    side = 64 if small or rows <= 64 else 128
    high, wide = min(side, max(16, power_of_2(rows))), min(side, max(32, power_of_2(cols)))
    return {
        "ALGORITHM": "pointer",
        "BLOCK_M": high,
        "BLOCK_N": wide,
        "BLOCK_K": 32 if small else 64,
        "GROUP_M": 8,
        "WAVES": 1,
        "num_warps": 8 if high == wide == 128 else 4,
        "num_stages": 3,
    }
