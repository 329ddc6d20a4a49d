"""Quantisation to float8_e4m3fn, with a float32 scale for each row or for each block."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from ._checks import check_tensors
from ._rows import two_pass as _sweep
from ._rows.addressing import as_rows, eviction, rows_shape
from ._rows.two_pass import SIZES, sweep
from ._sizes import power_of_2

Block = tuple[int, int] | None

_LARGEST = tl.constexpr(448.0)
_LEAST_PEAK = tl.constexpr(2.0**-100)  # so that zeros get a scale that can be divided by
_MOST_ROWS, _MOST_COLUMNS = 128, 256


@triton.jit
def _encode(values, NATIVE: tl.constexpr):
    """The bytes of the nearest fp8 values, with ties to even. Before Hopper no instruction does this in one step."""
    if NATIVE:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), _LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # floats near 2^14 are spaced as these are
        magnitude = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        codes = (magnitude | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def _magnitudes(values):
    """As integers, which order as the floats do and put NaN on top, where `tl.max` would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(peak):
    return tl.where(peak < _LEAST_PEAK, _LEAST_PEAK, peak) * (1 / _LARGEST)


@triton.jit
def _fold_peaks(summary, values, seconds, weights, added):
    peak = tl.maximum(_magnitudes(summary[0]), tl.max(_magnitudes(values), 1, keep_dims=True))
    return peak.to(tl.float32, bitcast=True), summary[1], summary[2]


@triton.jit
def _row_codes(values, summary, tile, extra):
    scales, M = extra[0], extra[1]
    NATIVE: tl.constexpr = extra[2]
    scale = _scale(summary[0])
    tl.store(scales + tile[0], scale, tile[0] < M)  # every tile of a row stores the same
    return _encode(values * (1 / scale), NATIVE)


@triton.jit(do_not_specialize=SIZES)
def _quantize_rows(x, out, words, M, N, gap, patience, scales, NATIVE: tl.constexpr, PLAN: tl.constexpr):
    sweep(
        x, out, words, M, N, gap, patience, None, None, None, None, (scales, M, NATIVE),
        _fold_peaks, _row_codes, 0.0, PLAN,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M"])
def _quantize_blocks(
    x, out, scales, M, N, gap, NATIVE: tl.constexpr, EVICT: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A tile is [rows, blocks, a block's columns]. It is one block high unless those are single rows."""
    across, per_row = (N - 1) // BLOCK + 1, (N - 1) // WIDTH + 1
    band = (tl.program_id(0) // across).to(tl.int64)
    rows = band * (ROWS * HEIGHT) + tl.arange(0, ROWS * HEIGHT)[:, None, None]
    blocks = tl.program_id(0) % across * (BLOCK // WIDTH) + tl.arange(0, BLOCK // WIDTH)[None, :, None]
    columns = blocks * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    places, live = rows * N + columns, (rows < M) & (columns < N)
    values = tl.load(x + rows * gap + places, live, 0.0, eviction_policy=EVICT).to(tl.float32)
    peaks = tl.max(_magnitudes(values), 2, keep_dims=True)
    if HEIGHT > 1:
        scale = _scale(tl.max(peaks, 0, keep_dims=True).to(tl.float32, bitcast=True))
        tl.store(scales + band * per_row + blocks, scale, blocks < per_row)
    else:
        scale = _scale(peaks.to(tl.float32, bitcast=True))
        tl.store(scales + rows * per_row + blocks, scale, (rows < M) & (blocks < per_row))
    # A thread loads 8 values at a time. Were it to store 16, they would first be shuffled through shared memory.
    tl.store(out + tl.max_contiguous(places, [1, 1, 8]), _encode(values * (1 / scale), NATIVE), live)


def _shape(x: Tensor, block: Block) -> dict[str, int]:
    shape = rows_shape("quantize_fp8", x)
    height, width = block or (1, 0)
    if block is not None:
        if not (height == power_of_2(height) <= _MOST_ROWS and 8 <= width == power_of_2(width) <= _MOST_COLUMNS):
            limits = f"1 to {_MOST_ROWS} rows by 8 to {_MOST_COLUMNS} columns"
            raise ValueError(f"quantize_fp8 takes blocks whose sides are powers of 2, {limits}, not {block}")
        if height > 1 and x.dim() != 2:
            raise ValueError(f"quantize_fp8 needs a matrix for blocks of {height} rows, not {tuple(x.shape)}")
    return {**shape, "block_rows": height, "block_cols": width}


def _inputs(
    M: int, N: int, dtype: torch.dtype, device: torch.device, block_rows: int = 1, block_cols: int = 0
) -> tuple[Tensor, Block]:
    return torch.randn(M, N, dtype=dtype, device=device), (block_rows, block_cols) if block_cols else None


def _default(M: int, N: int, block_rows: int, block_cols: int) -> dict[str, Any]:
    if not block_cols:
        return _sweep.default(M, N)
    block = max(block_cols, 32, min(power_of_2(N), 2048 // block_rows))
    warps = min(max(block_rows * block // 512, 1), 16)
    return {"ROWS": 1, "BLOCK": block, "SPLIT": False, "STREAM": False, "num_warps": warps}


def _outputs(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    sizes = [*x.shape[:-1], 1 if block is None else (x.shape[-1] + block[1] - 1) // block[1]]
    if block is not None and block[0] > 1:
        sizes[0] = (sizes[0] + block[0] - 1) // block[0]
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(sizes, dtype=torch.float32)


def _reference(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    M, N = rows_shape("quantize_fp8", x).values()
    height, width = block or (1, max(N, 1))
    bands, across = -(-M // height), -(-N // width) if block else 1
    padded, margins = x.reshape(M, N).float(), (0, across * width - N, 0, bands * height - M)
    if any(margins):  # it would copy in any case, and this is also the baseline
        padded = torch.nn.functional.pad(padded, margins)
    blocks = padded.reshape(bands, height, across, width)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=_LEAST_PEAK.value) / _LARGEST.value
    codes = (blocks / scales).reshape(padded.shape)[:M, :N].to(torch.float8_e4m3fn)
    return codes.reshape(x.shape), scales.reshape((bands, across) if height > 1 else (*x.shape[:-1], across))


@tuner.template(
    space="../search_spaces/quantize_fp8.toml",
    shapes="../studies/quantize_fp8.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    outputs=_outputs,
    exact=("block_rows", "block_cols"),
    cache_launches=True,
)
def quantize_fp8(x: Tensor, block: Block = None, *, config: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`x / scale` in float8_e4m3fn, and the scales: the largest magnitude over 448, of each row or each `block`."""
    check_tensors("quantize_fp8", x)
    out, scales = _outputs(x, block)
    if not x.numel():
        return out, scales.fill_(_LEAST_PEAK.value / _LARGEST.value)
    codes, native = out.view(torch.uint8), tuner.gpu_of(x).capability >= 90
    if block is None:
        _sweep.launch(_quantize_rows, x, codes, scales, native, **config)
        return out, scales
    N, rows, width = x.shape[-1], config["ROWS"], config["BLOCK"]
    M = x.numel() // N
    x, gap = as_rows(x)
    with torch.cuda.device(x.get_device()):
        _quantize_blocks[(-(-M // (rows * block[0])) * -(-N // width),)](
            x, codes, scales, M, N, gap, native, eviction(config["STREAM"]), *block, rows, width,
            num_warps=config["num_warps"],
        )  # fmt: skip
    return out, scales
