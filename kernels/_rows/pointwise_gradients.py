"""The gradients of an activation, alone or as a gate on a second tensor, computed in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._sizes import cdiv
from .addressing import as_rows, eviction
from .exponentials import exp
from .pointwise import _GRID_SIDE, _normal_tail


@triton.jit
def _share_and_slope(values, KIND: tl.constexpr):
    """Each activation is `x * share`. The slope is its derivative."""
    x = values.to(tl.float32)
    if KIND == "gelu":
        if values.dtype == tl.float32:
            share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        else:
            tail = _normal_tail(tl.abs(x))
            share = tl.where(x < 0, tail, 1 - tail)
        rise = 0.3989422804014327 * exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":
        share = 1 / (1 + exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
        rise = share * (1 - share) * (1.5957691216057308 + 0.21406444881780076 * x * x)
    else:
        share = 1 / (1 + exp(-x))
        rise = share * (1 - share)
    return share, share + x * rise


@triton.jit
def _tile(grad, x, up, dx, dup, pitches, rows, columns, live, KIND: tl.constexpr, EVICT: tl.constexpr):
    given = tl.load(grad + rows * pitches[0] + columns, live, 0.0, eviction_policy=EVICT).to(tl.float32)
    values = tl.load(x + rows * pitches[1] + columns, live, 0.0, eviction_policy=EVICT)
    share, slope = _share_and_slope(values, KIND)
    if up is not None:
        slope *= tl.load(up + rows * pitches[2] + columns, live, 0.0, eviction_policy=EVICT)
        tl.store(dup + rows * pitches[3] + columns, given * (share * values), live)
    tl.store(dx + rows * pitches[3] + columns, given * slope, live)


@triton.jit(do_not_specialize=["M"])
def _activation_gradients(
    grad, x, up, dx, dup, M, N, pitches,
    KIND: tl.constexpr, EVICT: tl.constexpr, RAGGED: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(2).to(INDEX) * tl.num_programs(1) + tl.program_id(1)) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0).to(INDEX) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    if RAGGED and start + BLOCK <= N:  # without a ragged mask, loads are wide
        _tile(grad, x, up, dx, dup, pitches, rows, columns, rows < M, KIND, EVICT)
    else:
        _tile(grad, x, up, dx, dup, pitches, rows, columns, (rows < M) & (columns < N), KIND, EVICT)


def differentiate(
    grad: Tensor, x: Tensor, up: Tensor | None, kind: str, BLOCK: int, STREAM: bool, num_warps: int, ROWS: int = 1
) -> tuple[Tensor, ...]:
    """The gradient of `x`, and that of `up` if there is one."""
    tensors = [grad, x] if up is None else [grad, x, up]
    results = tuple(x.new_empty(x.shape) for _ in tensors[1:])
    if not x.numel():
        return results
    if all(each.is_contiguous() for each in tensors):  # one long row
        M, N, pitches, ROWS, BLOCK = 1, x.numel(), [0] * 4, 1, ROWS * BLOCK
    else:
        M, N, pitches = x.numel() // x.shape[-1], x.shape[-1], [x.shape[-1]] * 4
        for number, (tensor, gap) in enumerate(map(as_rows, tensors)):
            tensors[number], pitches[number] = tensor, N + gap
    up, dup = (None, None) if up is None else (tensors[2], results[1])
    bands, index = cdiv(M, ROWS), tl.int64 if M * max(N, *pitches) >= 2**30 else tl.int32
    layers = cdiv(bands, _GRID_SIDE)
    with torch.cuda.device(x.get_device()):
        _activation_gradients[cdiv(N, BLOCK), cdiv(bands, layers), layers](
            *tensors[:2], up, results[0], dup, M, N, tuple(pitches), kind, eviction(STREAM), N % 16 != 0, index,
            ROWS, BLOCK, num_warps=num_warps,
        )  # fmt: skip
    return results
