"""The kernels behind `matmul`."""

import triton
import triton.language as tl

from .._dependent_launch import lead
from .epilogue import finish
from .tiles import steps_over

# Sizes that only steer the grid and the loops are left unspecialised, so that one binary serves many shapes.
_STEERING = ["M", "N", "K", "GROUP_M"]


@triton.jit
def corner(tile, M, N, GROUP_M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's first row and column. Tiles go down bands of GROUP_M rows, so that neighbours share operands in L2."""
    per_band = GROUP_M * tl.cdiv(N, BLOCK_N)
    band_start = tile // per_band * GROUP_M
    band_rows = tl.minimum(GROUP_M, tl.cdiv(M, BLOCK_M) - band_start)
    place = tile % per_band
    return (band_start + place % band_rows) * BLOCK_M, place // band_rows * BLOCK_N


@triton.jit
def _no_sums(dtype: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    return tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if dtype == tl.int8 else tl.float32)


@triton.jit
def _add_product(total, left, right, TF32: tl.constexpr):
    if left.dtype == tl.float8e4nv:
        # Hopper sums float8 products in about 14 bits, so each tile's sum moves to a float32 register.
        total = tl.dot(left, right, total, max_num_imprecise_acc=left.shape[1])
    else:
        total = tl.dot(left, right, total, input_precision="tf32" if TF32 else "ieee", out_dtype=total.dtype)
    return total


@triton.jit
def _finished(total, row, col, M, N, scales, bias, ACTIVATION: tl.constexpr):
    rows, cols = row + tl.arange(0, total.shape[0]), col + tl.arange(0, total.shape[1])
    return finish(total, rows[:, None], cols[None, :], M, N, scales, bias, ACTIVATION)


@triton.jit
def _store_masked(out, total, row, col, M, N):
    """Stores a tile in this program's slice of `out`, which is [splits, M, N]."""
    rows, cols = row + tl.arange(0, total.shape[0]), col + tl.arange(0, total.shape[1])
    places = (tl.program_id(1).to(tl.int64) * M + rows)[:, None] * N + cols[None, :]
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < M)[:, None] & (cols < N)[None, :])


@triton.jit(do_not_specialize=["M", "GROUP_M"])
def by_pointers(
    a, b, out, M, N, K, a_row, a_col, b_row, b_col, GROUP_M, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    EARLY: tl.constexpr, M_MULTIPLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    lead(EARLY)
    M = M // M_MULTIPLE * M_MULTIPLE  # lets the compiler widen the loads of a column-major `a`
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    share = steps_over(K, BLOCK_K * tl.num_programs(1))
    first = tl.program_id(1) * share
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    starts = (first * BLOCK_K + ks).to(tl.int64)
    a += rows.to(tl.int64)[:, None] * a_row + starts[None, :] * a_col
    b += starts[:, None] * b_row + cols.to(tl.int64)[None, :] * b_col
    total = _no_sums(a.dtype.element_ty, BLOCK_M, BLOCK_N)
    for step in range(share):
        live = ks < K - (first + step) * BLOCK_K
        left = tl.load(a, (rows < M)[:, None] & live[None, :], 0.0)
        right = tl.load(b, live[:, None] & (cols < N)[None, :], 0.0)
        total = _add_product(total, left, right, TF32)
        a += tl.cast(a_col, tl.int64) * BLOCK_K
        b += tl.cast(b_row, tl.int64) * BLOCK_K
    _store_masked(out, _finished(total, row, col, M, N, scales, bias, ACTIVATION), row, col, M, N)


@triton.jit
def _tma_tile(x, row, col, FLIPPED: tl.constexpr):
    return x.load([col, row]).T if FLIPPED else x.load([row, col])


@triton.jit
def _tma_sums(
    a, b, row, col, first, steps, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A step past the end of K reads zeros."""
    total = _no_sums(a.dtype, BLOCK_M, BLOCK_N)
    for step in range(steps):
        k = (first + step) * BLOCK_K
        total = _add_product(total, _tma_tile(a, row, k, A_FLIPPED), _tma_tile(b, k, col, B_FLIPPED), TF32)
    return total


@triton.jit
def _store_by_tma(out, total, row, col, M, N, scales, bias, ACTIVATION: tl.constexpr):
    """A descriptor half as wide as the tile stores it in two turns."""
    total = _finished(total, row, col, M, N, scales, bias, ACTIVATION).to(out.dtype)
    WIDTH: tl.constexpr = out.block_shape[1]
    if total.shape[1] == WIDTH:
        out.store([row, col], total)
    else:
        left, right = total.reshape(total.shape[0], 2, WIDTH).permute(0, 2, 1).split()
        out.store([row, col], left)
        out.store([row, col + WIDTH], right)


@triton.jit(do_not_specialize=_STEERING)
def by_tma(
    a, b, out, M, N, K, GROUP_M, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    total = _tma_sums(a, b, row, col, 0, steps_over(K, BLOCK_K), A_FLIPPED, B_FLIPPED, TF32, BLOCK_M, BLOCK_N, BLOCK_K)
    _store_by_tma(out, total, row, col, M, N, scales, bias, ACTIVATION)


@triton.jit(do_not_specialize=_STEERING)
def in_two_parts(
    a, b, b_extra, out, out_extra, M, N, K, GROUP_M, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, MAIN_N: tl.constexpr, EXTRA_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Triton's sizes are powers of 2, so a tile of 144 columns is a main part of 128 and an extra 16.

    It has no persistent form: with two sums in a flattened loop, ptxas makes each matrix instruction wait.
    """
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, MAIN_N + EXTRA_N)
    main, extra = _no_sums(a.dtype, BLOCK_M, MAIN_N), _no_sums(a.dtype, BLOCK_M, EXTRA_N)
    for step in range(steps_over(K, BLOCK_K)):
        left = _tma_tile(a, row, step * BLOCK_K, A_FLIPPED)
        right = _tma_tile(b, step * BLOCK_K, col, B_FLIPPED)
        beside = _tma_tile(b_extra, step * BLOCK_K, col + MAIN_N, B_FLIPPED)
        extra = _add_product(extra, left, beside, TF32)
        main = _add_product(main, left, right, TF32)  # the long one goes last, and runs while the loop turns round
    _store_by_tma(out, main, row, col, M, N, scales, bias, ACTIVATION)
    _store_by_tma(out_extra, extra, row, col + MAIN_N, M, N, scales, bias, ACTIVATION)


@triton.jit(do_not_specialize=["M", "K", "GROUP_M"])
def split_by_tma(
    a, b, parts, M, N, K, GROUP_M, TF32: tl.constexpr, EARLY: tl.constexpr,
    A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    lead(EARLY)
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    share = steps_over(K, BLOCK_K * tl.num_programs(1))
    first = tl.program_id(1) * share
    total = _tma_sums(a, b, row, col, first, share, A_FLIPPED, B_FLIPPED, TF32, BLOCK_M, BLOCK_N, BLOCK_K)
    _store_masked(parts, total, row, col, M, N)


@triton.jit(do_not_specialize=[*_STEERING, "whole", "splits"])
def persistently(
    a, b, out, parts, M, N, K, GROUP_M, whole, splits, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    EARLY: tl.constexpr, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, SMS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Makes the first `whole` tiles. Each of the rest is split along K, into `parts`, to fill the last wave.

    Sharing out those steps evenly, whatever tile they belong to, would leave neighbours at different places along K,
    where they no longer find each other's operands in L2.
    """
    me = tl.program_id(0)
    # The store counts tiles for itself. With no value shared, it can overlap the next tile's first loads.
    stored = me - SMS
    for tile in tl.range(me, whole, SMS, flatten=True):
        row, col = corner(tile, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        total = _tma_sums(a, b, row, col, 0, tl.cdiv(K, BLOCK_K), A_FLIPPED, B_FLIPPED, TF32, BLOCK_M, BLOCK_N, BLOCK_K)
        stored += SMS
        out_row, out_col = corner(stored, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        _store_by_tma(out, total, out_row, out_col, M, N, scales, bias, ACTIVATION)
    if parts is not None:
        lead(EARLY)
        rest = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N) - whole
        share = steps_over(K, BLOCK_K * splits)
        places = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)
        for piece in range(me, rest * splits, SMS):
            top, left = corner(whole + piece % rest, M, N, GROUP_M, BLOCK_M, BLOCK_N)
            first = piece // rest * share
            part = _tma_sums(a, b, top, left, first, share, A_FLIPPED, B_FLIPPED, TF32, BLOCK_M, BLOCK_N, BLOCK_K)
            tl.store(parts + piece * (BLOCK_M * BLOCK_N) + places, part)
