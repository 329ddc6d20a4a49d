"""The kernels behind `matmul`."""

import triton
import triton.language as tl

from ._epilogue import finish


@triton.jit
def corner(tile, M, N, GROUP_M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's first row and column. Tiles go down bands of GROUP_M rows, so that neighbours share operands in L2."""
    per_band = GROUP_M * tl.cdiv(N, BLOCK_N)
    band_start = tile // per_band * GROUP_M
    band_rows = tl.minimum(GROUP_M, tl.cdiv(M, BLOCK_M) - band_start)
    place = tile % per_band
    return (band_start + place % band_rows) * BLOCK_M, place // band_rows * BLOCK_N


@triton.jit
def _my_steps(K, BLOCK_K: tl.constexpr):
    """This program's share of the steps along K, which the grid's second axis splits."""
    steps = tl.cdiv(K, BLOCK_K)
    share = tl.cdiv(steps, tl.num_programs(1))
    first = tl.program_id(1) * share
    return first, tl.minimum(first + share, steps)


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


# Sizes that only steer the grid are left unspecialised, so that one binary serves many shapes.
@triton.jit(do_not_specialize=["M", "GROUP_M"])
def by_pointers(
    a, b, out, M, N, K, a_row, a_col, b_row, b_col, GROUP_M, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    M_MULTIPLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    M = M // M_MULTIPLE * M_MULTIPLE  # lets the compiler widen the loads of a column-major `a`
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    first, last = _my_steps(K, BLOCK_K)
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    starts = (first * BLOCK_K + ks).to(tl.int64)
    a += rows.to(tl.int64)[:, None] * a_row + starts[None, :] * a_col
    b += starts[:, None] * b_row + cols.to(tl.int64)[None, :] * b_col
    total = _no_sums(a.dtype.element_ty, BLOCK_M, BLOCK_N)
    for step in range(first, last):
        live = ks < K - step * BLOCK_K
        left = tl.load(a, (rows < M)[:, None] & live[None, :], 0.0)
        right = tl.load(b, live[:, None] & (cols < N)[None, :], 0.0)
        total = _add_product(total, left, right, TF32)
        a += tl.cast(a_col, tl.int64) * BLOCK_K
        b += tl.cast(b_row, tl.int64) * BLOCK_K
    _store_masked(out, _finished(total, row, col, M, N, scales, bias, ACTIVATION), row, col, M, N)


@triton.jit
def _tma_step(a, b, total, row, col, k, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, TF32: tl.constexpr):
    left = a.load([k, row]).T if A_FLIPPED else a.load([row, k])
    right = b.load([col, k]).T if B_FLIPPED else b.load([k, col])
    return _add_product(total, left, right, TF32)


@triton.jit(do_not_specialize=["M", "GROUP_M"])
def by_tma(
    a, b, out, M, N, K, GROUP_M, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    if SPLIT:
        first, last = _my_steps(K, BLOCK_K)
    else:
        first, last = 0, tl.cdiv(K, BLOCK_K)
    total = _no_sums(a.dtype, BLOCK_M, BLOCK_N)
    for step in range(first, last):
        total = _tma_step(a, b, total, row, col, step * BLOCK_K, A_FLIPPED, B_FLIPPED, TF32)
    if SPLIT:
        _store_masked(out, total, row, col, M, N)
    else:
        out.store([row, col], _finished(total, row, col, M, N, scales, bias, ACTIVATION).to(out.dtype))


@triton.jit(do_not_specialize=["M", "GROUP_M"])
def persistently(
    a, b, out, M, N, K, GROUP_M, scales, bias, ACTIVATION: tl.constexpr, TF32: tl.constexpr,
    A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, SMS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # The store counts tiles for itself. With no value shared, it can overlap the next tile's first loads.
    stored = tl.program_id(0) - SMS
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), SMS, flatten=True):
        row, col = corner(tile, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        total = _no_sums(a.dtype, BLOCK_M, BLOCK_N)
        for step in range(tl.cdiv(K, BLOCK_K)):
            total = _tma_step(a, b, total, row, col, step * BLOCK_K, A_FLIPPED, B_FLIPPED, TF32)
        stored += SMS
        out_row, out_col = corner(stored, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        out.store([out_row, out_col], _finished(total, out_row, out_col, M, N, scales, bias, ACTIVATION).to(out.dtype))


@triton.jit
def add_splits(splits, out, size, N, scales, bias, ACTIVATION: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), splits.dtype.element_ty)
    for _ in tl.static_range(SPLITS):
        total += tl.load(splits + places, places < size, 0)
        splits += size
    total = finish(total, places // N, places % N, size // N, N, scales, bias, ACTIVATION)
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)
