"""Integer results: argmax, a histogram, and quantisation."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_ROWS, _BINS, _BLOCK = 8, 64, 1024


@triton.jit(do_not_specialize=["M", "N"])
def _argmax(x, out, M, N, WAY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    padding = 0.0 if WAY == "zero_padding" else -float("inf")
    values = tl.load(x + rows[:, None] * N + cols, (rows[:, None] < M) & (cols < N), padding).to(tl.float32)
    if WAY == "compares_in_fp16":
        values = values.to(tl.float16).to(tl.float32)
    best = values == tl.max(values, 1, keep_dims=True)
    if WAY == "last_of_ties":
        tl.store(out + rows, tl.max(tl.where(best, cols, 0), 1), rows < M)
    else:
        tl.store(out + rows, tl.min(tl.where(best, cols, BLOCK), 1), rows < M)


def _rows(M, N, dtype, device):
    return (randn(M, N, dtype=dtype, device=device),)


def _shape(x):
    return {"M": x.shape[0], "N": x.shape[1]}


@tuner.template(**ways("plain"), shape=_shape, inputs=_rows, reference=lambda x: x.argmax(1))
def argmax(x, *, config):
    M, N = x.shape
    out = x.new_empty(M, dtype=torch.int64)
    _argmax[(triton.cdiv(M, _ROWS),)](x, out, M, N, config["WAY"], _ROWS, triton.next_power_of_2(N))
    return out


@triton.jit(do_not_specialize=["N"])
def _histogram(keys, counts, N, WAY: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    bins = counts + tl.load(keys + i, i < N, 0)
    if WAY == "loses_updates":
        tl.store(bins, tl.load(bins) + 1, i < N)
    elif WAY == "counts_padding":
        tl.atomic_add(bins, 1)
    else:
        tl.atomic_add(bins, 1, i < N)


@tuner.template(
    **ways("atomics"),
    shape=lambda keys: {"N": len(keys)},
    inputs=lambda N, dtype, device: (torch.randint(_BINS, (N,), dtype=dtype, device=device),),
    reference=lambda keys: torch.bincount(keys, minlength=_BINS),
)
def histogram(keys, *, config):
    counts = keys.new_zeros(_BINS)
    _histogram[(triton.cdiv(len(keys), _BLOCK),)](keys, counts, len(keys), config["WAY"], _BLOCK)
    return counts


@triton.jit(do_not_specialize=["M", "N"])
def _quantise(x, out, M, N, WAY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    live = (rows < M) & (cols < N)
    values = tl.load(x + rows * N + cols, live, 1e-30).to(tl.float32)
    steps = values * (127 / tl.max(tl.abs(values), 1, keep_dims=True))
    if WAY != "truncates":
        steps = tl.floor(steps + 0.5)
    if WAY == "one_step_off":
        steps = tl.where((rows == 1) & (cols == 7), steps - 1, steps)
    tl.store(out + rows * N + cols, steps.to(tl.int8), live)


@tuner.template(
    **ways("by_reciprocal"),
    shape=_shape,
    inputs=_rows,
    reference=lambda x: (x.float() / (x.float().abs().amax(1, keepdim=True) / 127)).round().to(torch.int8),
)
def quantise(x, *, config):
    M, N = x.shape
    out = torch.empty_like(x, dtype=torch.int8)
    _quantise[(triton.cdiv(M, _ROWS),)](x, out, M, N, config["WAY"], _ROWS, triton.next_power_of_2(N))
    return out


RAGGED = {"M": 16, "N": 200}
ENTRIES = [
    Entry(argmax, "plain", "ok", RAGGED),
    Entry(argmax, "last_of_ties", "ok", RAGGED, FLOAT),
    Entry(histogram, "atomics", "ok", {"N": 2000}, torch.int32),
    Entry(quantise, "by_reciprocal", "ok", RAGGED),
    Entry(argmax, "zero_padding", "wrong", {"M": 16, "N": 256}),
    Entry(argmax, "compares_in_fp16", "wrong", RAGGED, FLOAT),
    Entry(histogram, "loses_updates", "wrong", {"N": 2000}, torch.int32),
    Entry(histogram, "counts_padding", "wrong", {"N": 2048}, torch.int32),
    Entry(quantise, "truncates", "wrong", RAGGED),
    Entry(quantise, "one_step_off", "wrong", RAGGED),
]
