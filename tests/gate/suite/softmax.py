"""Softmax of each row, in two passes, with its log-sum-exp as a second output."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_ROWS = 4


@triton.jit(do_not_specialize=["M", "N"])
def _softmax(x, out, lse, M, N, WAY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), M - 1)
    starts = rows[:, None] * N
    end = N
    if WAY == "short_block":
        end = tl.minimum(N, BLOCK)
    top = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, end, BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + starts + cols, cols < N, -float("inf")).to(tl.float32)
        if WAY == "max_of_zero_padding":
            new_top = tl.maximum(top, tl.max(tl.where(cols < N, values, 0.0), 1))
        elif WAY == "max_without_load_mask":
            new_top = tl.maximum(top, tl.max(tl.load(x + starts + cols).to(tl.float32), 1))
        elif WAY == "no_max_subtraction":
            new_top = tl.zeros((ROWS,), tl.float32)
        else:
            new_top = tl.maximum(top, tl.max(values, 1))
        if WAY != "no_rescale":
            total *= tl.exp(top - new_top)
        total += tl.sum(tl.exp(values - new_top[:, None]), 1)
        top = new_top
    for start in range(0, end, BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + starts + cols, cols < N, 0.0).to(tl.float32)
        shares = tl.exp(values - top[:, None]) / total[:, None]
        tl.store(out + starts + cols, shares * (0.0 if WAY == "all_zeros" else 1.0), cols < N)
    if WAY == "lse_without_max":
        tl.store(lse + rows, tl.log(total))
    else:
        tl.store(lse + rows, top + tl.log(total))


def _inputs(M, N, dtype, device, masked=False):
    x = randn(M, N, dtype=dtype, device=device)
    future = torch.arange(N, device=device) > 100 * torch.arange(M, device=device)[:, None]
    return (x.masked_fill(future, -torch.inf) if masked else x,)


@tuner.template(
    **ways("plain"),
    shape=lambda x: {"M": x.shape[0], "N": x.shape[1]},
    inputs=_inputs,
    reference=lambda x: (x.softmax(-1), x.float().logsumexp(-1)),
)
def softmax(x, *, config):
    M, N = x.shape
    out, lse = torch.empty_like(x), x.new_empty(M, dtype=FLOAT)
    block = 512 if x.is_cuda or N < 4096 else 2**15
    _softmax[(triton.cdiv(M, _ROWS),)](x, out, lse, M, N, config["WAY"], _ROWS, block)
    return out, lse


ONE_BLOCK, RAGGED, WIDE = {"M": 4, "N": 512}, {"M": 4, "N": 1000}, {"M": 4, "N": 32768}
ENTRIES = [
    Entry(softmax, "plain", "ok", RAGGED, FLOAT, "online"),
    Entry(softmax, "plain", "ok", RAGGED | {"masked": True}, note="minus_inf"),
    Entry(softmax, "plain", "ok", WIDE, note="subnormal"),
    Entry(softmax, "all_zeros", "wrong", WIDE),
    Entry(softmax, "no_max_subtraction", "wrong", RAGGED),
    Entry(softmax, "max_of_zero_padding", "wrong", ONE_BLOCK),
    Entry(softmax, "max_without_load_mask", "wrong", RAGGED),
    Entry(softmax, "no_rescale", "wrong", RAGGED),
    Entry(softmax, "short_block", "wrong", ONE_BLOCK),
    Entry(softmax, "lse_without_max", "wrong", RAGGED),
]
