"""LayerNorm, with the reciprocal of each row's deviation as a second output."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_ROWS = 4


@triton.jit(do_not_specialize=["M", "N"])
def _layer_norm(x, gain, out, rstd, M, N, WAY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    places, live = rows[:, None] * N + cols, (rows[:, None] < M) & (cols < N)
    gains = tl.load(gain + cols, cols < N, 0.0)
    values = tl.load(x + places, live, 0.0).to(tl.float32)
    mean = tl.sum(values, 1) / N
    centred = values - mean[:, None]
    if WAY != "padding_in_variance":
        centred = tl.where(live, centred, 0.0)
    squares = centred * centred
    if WAY == "squares_in_fp16":
        squares = squares.to(tl.float16).to(tl.float32)
    if WAY == "one_pass_variance":
        variance = tl.maximum(tl.sum(values * values, 1) / N - mean * mean, 0.0)
    elif WAY == "divides_by_n_minus_1":
        variance = tl.sum(squares, 1) / (N - 1)
    elif WAY == "divides_by_block":
        variance = tl.sum(squares, 1) / BLOCK
    else:
        variance = tl.sum(squares, 1) / N
    scale = tl.rsqrt(variance + (1e-6 if WAY == "wrong_epsilon" else 1e-5))
    if WAY == "narrow_arithmetic":
        tl.store(out + places, (centred * scale[:, None]).to(gains.dtype) * gains, live)
    else:
        tl.store(out + places, centred * scale[:, None] * gains.to(tl.float32), live)
    if WAY == "stores_deviation":
        tl.store(rstd + rows, 1 / scale, rows < M)
    elif WAY == "second_output_unmasked":
        tl.store(rstd + rows, scale)
    else:
        tl.store(rstd + rows, scale, rows < M)


def _inputs(M, N, dtype, device, spread=False):
    x, gain = randn(M, N, dtype=dtype, device=device), randn(N, dtype=dtype, device=device)
    return x, gain * torch.logspace(-12, 6, N, device=device).to(dtype) if spread else gain


def _reference(x, gain):
    rstd = (x.float().var(-1, correction=0) + 1e-5).rsqrt()
    return torch.nn.functional.layer_norm(x, gain.shape, gain), rstd


@tuner.template(
    **ways("plain"), shape=lambda x, gain: {"M": x.shape[0], "N": x.shape[1]}, inputs=_inputs, reference=_reference
)
def layer_norm(x, gain, *, config):
    M, N = x.shape
    out, rstd = torch.empty_like(x), x.new_empty(M, dtype=FLOAT)
    _layer_norm[(triton.cdiv(M, _ROWS),)](x, gain, out, rstd, M, N, config["WAY"], _ROWS, triton.next_power_of_2(N))
    return out, rstd


ALIGNED, RAGGED = {"M": 8, "N": 1024}, {"M": 8, "N": 1000}
ENTRIES = [
    Entry(layer_norm, "plain", "ok", RAGGED, FLOAT),
    Entry(layer_norm, "plain", "ok", RAGGED | {"spread": True}, FLOAT, "columns_of_any_scale"),
    Entry(layer_norm, "narrow_arithmetic", "ok", RAGGED),
    Entry(layer_norm, "padding_in_variance", "wrong", RAGGED),
    Entry(layer_norm, "squares_in_fp16", "wrong", RAGGED),
    Entry(layer_norm, "one_pass_variance", "wrong", RAGGED, FLOAT),
    Entry(layer_norm, "divides_by_n_minus_1", "wrong", RAGGED, FLOAT),
    Entry(layer_norm, "divides_by_block", "wrong", ALIGNED),
    Entry(layer_norm, "wrong_epsilon", "wrong", RAGGED),
    Entry(layer_norm, "stores_deviation", "wrong", RAGGED),
    Entry(layer_norm, "second_output_unmasked", "out_of_bounds", ALIGNED),
]
