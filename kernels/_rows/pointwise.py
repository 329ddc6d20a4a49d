"""An activation, alone or as a gate on a second tensor, computed in float32."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._sizes import cdiv
from .addressing import as_rows, eviction
from .exponentials import exp

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
_GRID_SIDE = 65535  # the most programs along a grid's second or third axis


@triton.jit
def _normal_tail(z):
    """The standard normal's mass beyond `z >= 0`, to 1 part in 10,000 up to z = 4, from a fit to its logarithm."""
    fit = (((-0.000336150284 * z + 0.00599519772) * z - 0.0488835727) * z - 0.463053118) * z - 1.14987529
    return tl.exp2(fit * z - 1)


@triton.jit
def _activate(values, KIND: tl.constexpr):
    x = values.to(tl.float32)
    if KIND == "gelu" and values.dtype != tl.float32:  # `erf` is too slow to keep up with 16-bit data
        tail = _normal_tail(tl.abs(x))
        y = x * tl.where(x < 0, tail, 1 - tail)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        y = x / (1 + exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    else:
        y = x / (1 + exp(-x))
    return y


@triton.jit
def _tile(x, up, out, rows, columns, live, x_pitch, up_pitch, out_pitch, KIND: tl.constexpr, EVICT: tl.constexpr):
    values = tl.load(x + rows * x_pitch + columns, live, 0.0, eviction_policy=EVICT)
    factors = 1.0
    if up is not None:
        factors = tl.load(up + rows * up_pitch + columns, live, 0.0, eviction_policy=EVICT).to(tl.float32)
    tl.store(out + rows * out_pitch + columns, _activate(values, KIND) * factors, live)


@triton.jit(do_not_specialize=["M"])
def _activation(
    x, up, out, M, N, x_pitch, up_pitch, out_pitch,
    KIND: tl.constexpr, EVICT: tl.constexpr, RAGGED: tl.constexpr, HUGE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # A small call feels every instruction before its first load, so there is no division and no needless 64-bit sum.
    INDEX: tl.constexpr = tl.int64 if HUGE else tl.int32
    band = tl.program_id(2).to(INDEX) * tl.num_programs(1) + tl.program_id(1)
    rows, start = band * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(0).to(INDEX) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    if RAGGED and start + BLOCK <= N:  # without a ragged mask, loads are wide
        _tile(x, up, out, rows, columns, rows < M, x_pitch, up_pitch, out_pitch, KIND, EVICT)
    else:
        _tile(x, up, out, rows, columns, (rows < M) & (columns < N), x_pitch, up_pitch, out_pitch, KIND, EVICT)


def check_kind(kernel: str, kind: str) -> str:
    if kind not in ACTIVATIONS:
        raise ValueError(f"the kind of {kernel} is gelu, gelu_tanh or silu, not {kind!r}")
    return kind


def activate(
    x: Tensor, up: Tensor | None, kind: str, BLOCK: int, STREAM: bool, num_warps: int, ROWS: int = 1
) -> Tensor:
    out = x.new_empty(x.shape)
    if not out.numel():
        return out
    if x.is_contiguous() and (up is None or up.is_contiguous()):  # one long row
        M, N, pitches, ROWS, BLOCK = 1, x.numel(), (0, 0, 0), 1, ROWS * BLOCK
    else:
        N = x.shape[-1]
        M, (x, x_gap), (up, up_gap) = x.numel() // N, as_rows(x), (None, 0) if up is None else as_rows(up)
        pitches = (N + x_gap, N + up_gap, N)
    bands, huge = cdiv(M, ROWS), M * max(N, *pitches) >= 2**30
    layers = cdiv(bands, _GRID_SIDE)
    with torch.cuda.device(x.get_device()):
        _activation[cdiv(N, BLOCK), cdiv(bands, layers), layers](
            x, up, out, M, N, *pitches, kind, eviction(STREAM), N % 16 != 0, huge, ROWS, BLOCK, num_warps=num_warps
        )
    return out
