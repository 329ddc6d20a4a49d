"""`a @ b` in float16, bfloat16 or float32, for any sizes and strides. Sums are kept in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tuner

from ._checks import check_tensors


@triton.jit
def _corner(tile, M, N, GROUP_M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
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
def _store_masked(out, total, row, col, M, N):
    """Stores a tile in this program's slice of `out`, which is [splits, M, N]."""
    rows, cols = row + tl.arange(0, total.shape[0]), col + tl.arange(0, total.shape[1])
    places = (tl.program_id(1).to(tl.int64) * M + rows)[:, None] * N + cols[None, :]
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < M)[:, None] & (cols < N)[None, :])


# Sizes that only steer the grid are left unspecialised, so that one binary serves many shapes.
@triton.jit(do_not_specialize=["M", "GROUP_M"])
def _pointer(
    a, b, out, M, N, K, a_row, a_col, b_row, b_col, GROUP_M,
    M_MULTIPLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    M = M // M_MULTIPLE * M_MULTIPLE  # lets the compiler widen the loads of a column-major `a`
    row, col = _corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    first, last = _my_steps(K, BLOCK_K)
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    starts = (first * BLOCK_K + ks).to(tl.int64)
    a += rows.to(tl.int64)[:, None] * a_row + starts[None, :] * a_col
    b += starts[:, None] * b_row + cols.to(tl.int64)[None, :] * b_col
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        live = ks < K - step * BLOCK_K
        left = tl.load(a, (rows < M)[:, None] & live[None, :], 0.0)
        right = tl.load(b, live[:, None] & (cols < N)[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += tl.cast(a_col, tl.int64) * BLOCK_K
        b += tl.cast(b_row, tl.int64) * BLOCK_K
    _store_masked(out, total, row, col, M, N)


@triton.jit
def _tma_step(a, b, total, row, col, k, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr):
    left = a.load([k, row]).T if A_FLIPPED else a.load([row, k])
    right = b.load([col, k]).T if B_FLIPPED else b.load([k, col])
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit(do_not_specialize=["M", "GROUP_M"])
def _tma(
    a, b, out, M, N, K, GROUP_M, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, col = _corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    if SPLIT:
        first, last = _my_steps(K, BLOCK_K)
    else:
        first, last = 0, tl.cdiv(K, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        total = _tma_step(a, b, total, row, col, step * BLOCK_K, A_FLIPPED, B_FLIPPED)
    if SPLIT:
        _store_masked(out, total, row, col, M, N)
    else:
        out.store([row, col], total.to(out.dtype))


@triton.jit(do_not_specialize=["M", "GROUP_M"])
def _persistent(
    a, b, out, M, N, K, GROUP_M, A_FLIPPED: tl.constexpr, B_FLIPPED: tl.constexpr, SMS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # The store counts tiles for itself. With no value shared, it can overlap the next tile's first loads.
    stored = tl.program_id(0) - SMS
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), SMS, flatten=True):
        row, col = _corner(tile, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            total = _tma_step(a, b, total, row, col, step * BLOCK_K, A_FLIPPED, B_FLIPPED)
        stored += SMS
        out_row, out_col = _corner(stored, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        out.store([out_row, out_col], total.to(out.dtype))


@triton.jit
def _add_splits(splits, out, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(SPLITS):
        total += tl.load(splits + places, places < size, 0.0)
        splits += size
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)


def _is_row_major(x: torch.Tensor, rows_at: int) -> bool:
    """Whether `x`, or its transpose, has dense rows that TMA can address whenever their length allows it."""
    pitch, width = x.stride(rows_at), x.shape[1 - rows_at]
    padded = pitch > width and pitch * x.element_size() % 16 == 0
    return x.stride(1 - rows_at) == 1 and (pitch == width or padded) and x.data_ptr() % 16 == 0


def _layout(x: torch.Tensor) -> str:
    return "row" if _is_row_major(x, 0) else "col" if _is_row_major(x, 1) else "strided"


def _shape(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"matmul needs an M x K and a K x N matrix, not {tuple(a.shape)} and {tuple(b.shape)}")
    b_layout = "col" if _is_row_major(b, 1) else _layout(b)  # a single element is both
    return {"M": a.shape[0], "N": b.shape[1], "K": a.shape[1], "a_layout": _layout(a), "b_layout": b_layout}


def _operand(rows: int, cols: int, layout: str, **options: Any) -> torch.Tensor:
    if layout == "row":
        return torch.randn(rows, cols, **options)
    if layout == "col":
        return torch.randn(cols, rows, **options).T
    if layout == "strided":
        return torch.randn(rows, 2 * cols, **options)[:, ::2]
    raise ValueError(f"a layout is row, col or strided, not {layout!r}")


def _inputs(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, a_layout: str = "row", b_layout: str = "col"
) -> tuple[torch.Tensor, torch.Tensor]:
    return _operand(M, K, a_layout, dtype=dtype, device=device), _operand(K, N, b_layout, dtype=dtype, device=device)


def _default(M: int, dtype: torch.dtype) -> dict[str, Any]:
    """Masked pointers, in tiles that fit the shared memory of every card since Ampere."""
    side = 64 if dtype == torch.float32 or M <= 64 else 128
    return {
        "ALGORITHM": "pointer",
        "BLOCK_M": min(side, max(16, triton.next_power_of_2(M))),
        "BLOCK_N": side,
        "BLOCK_K": 32 if dtype == torch.float32 else 64,
        "GROUP_M": 8,
        "SPLIT_K": 1,
        "num_warps": 4,
        "num_stages": 3,
    }


def _describe(x: torch.Tensor, flipped: bool, block: list[int]) -> Any:
    if flipped:
        return TensorDescriptor(x, x.shape[::-1], x.stride()[::-1], block[::-1])
    return TensorDescriptor.from_tensor(x, block)


def _launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, ALGORITHM: str, SPLIT_K: int, **config: Any) -> None:
    (M, K), N = a.shape, b.shape[1]
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    tiles = -(-M // block_m) * -(-N // block_n)
    if ALGORITHM == "pointer":
        multiple = 16 if a.stride(0) == 1 and M % 16 == 0 else 1
        _pointer[tiles, SPLIT_K](a, b, out, M, N, K, *a.stride(), *b.stride(), M_MULTIPLE=multiple, **config)
        return
    config["A_FLIPPED"], config["B_FLIPPED"] = not _is_row_major(a, 0), _is_row_major(b, 1)
    operands = (
        _describe(a, config["A_FLIPPED"], [block_m, block_k]),
        _describe(b, config["B_FLIPPED"], [block_k, block_n]),
        out if SPLIT_K > 1 else _describe(out, False, [block_m, block_n]),
    )
    if ALGORITHM == "tma":
        _tma[tiles, SPLIT_K](*operands, M, N, K, SPLIT=SPLIT_K > 1, **config)
    elif ALGORITHM == "persistent":
        sms = tuner.gpu_of(a).sms
        _persistent[(min(sms, tiles),)](*operands, M, N, K, SMS=sms, **config)
    else:
        raise ValueError(f"ALGORITHM is pointer, tma or persistent, not {ALGORITHM!r}")


@tuner.template(
    space="../search_spaces/matmul.toml",
    shapes="../studies/llama3_8b_matmul.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=lambda a, b: a @ b,
    flops=lambda M, N, K: 2 * M * N * K,
)
def matmul(a: torch.Tensor, b: torch.Tensor, *, config: dict[str, Any]) -> torch.Tensor:
    """`a @ b` for an M x K and a K x N matrix. Float32 operands keep their full precision."""
    check_tensors("matmul", a, b)
    (M, K), N = a.shape, b.shape[1]
    if not (M and N and K):
        return a.new_zeros((M, N))
    out, count = a.new_empty((M, N)), config["SPLIT_K"]
    with torch.cuda.device(a.get_device()):
        if count == 1:
            _launch(a, b, out, **config)
        else:
            splits = a.new_empty((count, M, N), dtype=torch.float32)
            _launch(a, b, splits, **config)
            _add_splits[(-(-M * N // 1024),)](splits, out, M * N, count, BLOCK=1024)
    return out
