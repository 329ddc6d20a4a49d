"""Backward passes of LayerNorm, SwiGLU and attention. The forward passes are right, and are written in torch."""

from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn import functional

import tuner
from tuner.runtime.kernel import Kernel

from .entry import FLOAT, HALF, Entry, randn, ways

_ROWS = 8


@triton.jit(do_not_specialize=["M", "N"])
def _norm_backward(
    dy, x, gain, mean, rstd, dx, dgain, M, N, WAY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)
    places, live = rows * N + cols, (rows < M) & (cols < N)
    values = tl.load(x + places, live, 0.0).to(tl.float32)
    centre, scale = tl.load(mean + rows, rows < M, 0.0), tl.load(rstd + rows, rows < M, 0.0)
    if WAY == "mean_in_fp16":
        centre = centre.to(tl.float16)
    normed = tl.where(live, values - centre, 0.0) * scale
    given = tl.load(dy + places, live, 0.0).to(tl.float32)
    weighted = given * tl.load(gain + cols, cols < N, 0.0)
    shared = normed * tl.sum(weighted * normed, 1, keep_dims=True)
    if WAY != "mean_is_constant":
        shared += tl.sum(weighted, 1, keep_dims=True)
    found = (weighted - shared / (BLOCK if WAY == "divides_by_block" else N)) * scale
    tl.store(dx + places, found, (cols < N) & (rows >= 0) if WAY == "rows_unmasked" else live)
    if WAY == "last_block_wins":
        tl.store(dgain + cols, tl.sum(given * normed, 0), cols < N)
    else:
        tl.atomic_add(dgain + cols, tl.sum(given * normed, 0), cols < N)


def _norm_gradients(dy, x, gain, mean, rstd, way):
    (M, N), dy = x.shape, dy if way == "assumes_dense_gradient" else dy.contiguous()
    dx = dy if way == "overwrites_gradient" else torch.empty_like(x)
    dgain = (torch.empty_like if way == "sum_not_zeroed" else torch.zeros_like)(gain, dtype=FLOAT)
    grid = (triton.cdiv(M, _ROWS),)
    _norm_backward[grid](dy, x, gain, mean, rstd, dx, dgain, M, N, way, _ROWS, triton.next_power_of_2(N))
    return dx, None if way == "no_gradient_for_gain" else dgain.to(gain.dtype)


def _norm(x, gain):
    variance, mean = torch.var_mean(x.float(), -1, correction=0)
    return functional.layer_norm(x, gain.shape, gain), mean, (variance + 1e-5).rsqrt()


def _norm_inputs(M, N, dtype, device):
    return randn(M, N, dtype=dtype, device=device), randn(N, dtype=dtype, device=device)


def _rows(x, *others):
    return {"M": x.shape[0], "N": x.shape[1]}


@tuner.template(**ways("plain"), shape=_rows, inputs=_norm_inputs, reference=_norm)
def norm_trains(x, gain, *, config):
    return _norm(x, gain)


def _norm_backward_inputs(M, N, dtype, device):
    x, gain = _norm_inputs(M, N, dtype, device)
    return torch.randn_like(x), x, gain, *_norm(x, gain)[1:]


def _norm_by_autograd(dy, x, gain, mean, rstd):
    x, gain = x.detach().requires_grad_(), gain.detach().requires_grad_()
    return torch.autograd.grad(_norm(x, gain)[0], (x, gain), dy)


@tuner.template(**ways("plain"), shape=_rows, inputs=_norm_backward_inputs, reference=_norm_by_autograd)
def norm_backward(dy, x, gain, mean, rstd, *, config):
    """A template of its own, whose saved statistics must follow x when the gate rescales that."""
    return _norm_gradients(dy, x, gain, mean, rstd, config["WAY"])


@triton.jit(do_not_specialize=["size"])
def _swiglu_backward(dy, gate, up, dgate, dup, size, WAY: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = places < size
    given, gates = tl.load(dy + places, live).to(tl.float32), tl.load(gate + places, live).to(tl.float32)
    opened = tl.exp(gates) / (1 + tl.exp(gates)) if WAY == "exp_overflows" else tl.sigmoid(gates)
    slope = opened if WAY == "sigmoid_is_constant" else opened * (1 + gates * (1 - opened))
    tl.store(dgate + places, given * tl.load(up + places, live) * slope, live)
    tl.store(dup + places, given * gates * opened, live)


def _swiglu_gradients(ctx, dy, way):
    gate, up = ctx.saved_tensors
    if way == "asks_only_the_first" and not ctx.needs_input_grad[0]:
        return None, None
    dgate, dup = torch.empty_like(gate), gate if way == "overwrites_saved_input" else torch.empty_like(up)
    _swiglu_backward[(triton.cdiv(gate.numel(), 1024),)](dy.contiguous(), gate, up, dgate, dup, gate.numel(), way, 1024)
    return dgate, dup


@tuner.template(
    **ways("plain"),
    shape=_rows,
    inputs=lambda M, N, dtype, device: tuple(randn(M, N, dtype=dtype, device=device) for _ in range(2)),
    reference=lambda gate, up: functional.silu(gate) * up,
)
def swiglu_trains(gate, up, *, config):
    return (functional.silu(gate.float()) * up).to(gate.dtype)


@triton.jit(do_not_specialize=["S"])
def _attention_backward(
    dout, q, k, v, out, lse, dq, dk, dv, S, scale, WAY: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr
):
    """Computes P again from the log-sum-exp, and rounds P and dS to the inputs' dtype, as FlashAttention does."""
    rows = tl.arange(0, BLOCK)[:, None]
    places, live = rows * D + tl.arange(0, D)[None, :], rows < S
    queries, keys = tl.load(q + places, live, 0.0), tl.load(k + places, live, 0.0)
    given = tl.load(dout + places, live, 0.0)
    logs = tl.load(lse + rows, live, 0.0)
    if WAY == "lse_in_fp16":
        logs = logs.to(tl.float16)
    shares = tl.exp(tl.dot(queries, tl.trans(keys)) * scale - logs)
    shares = tl.where(live & (tl.trans(rows) <= rows - (1 if WAY == "misses_diagonal" else 0)), shares, 0.0)
    delta = tl.sum(given.to(tl.float32) * tl.load(out + places, live, 0.0), 1, keep_dims=True)
    dshares = tl.dot(given, tl.trans(tl.load(v + places, live, 0.0)))
    dscores = (shares * (dshares if WAY == "no_delta" else dshares - delta)).to(keys.dtype)
    tl.store(dv + places, tl.dot(tl.trans(shares.to(keys.dtype)), given), live)
    tl.store(dq + places, tl.dot(dscores, keys) * scale, live)
    tl.store(dk + places, tl.dot(tl.trans(dscores), queries) * (1.0 if WAY == "dk_not_scaled" else scale), live)


def _attention_gradients(ctx, dout, dlse, way):
    q, k, v, out, lse = ctx.saved_tensors
    (S, D), found = q.shape, tuple(map(torch.empty_like, (q, k, v)))
    _attention_backward[(1,)](
        dout.contiguous(), q, k, v, out, lse, *found, S, D**-0.5, way, D, max(64, triton.next_power_of_2(S))
    )
    return found


def _attention(q, k, v):
    scores = q.float() @ k.float().T / q.shape[1] ** 0.5
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1)


@tuner.template(
    **ways("plain"),
    shape=lambda q, k, v: {"S": q.shape[0], "D": q.shape[1]},
    inputs=lambda S, D, dtype, device: tuple(randn(S, D, dtype=dtype, device=device) for _ in range(3)),
    reference=_attention,
    exact=("D",),
)
def attention_trains(q, k, v, *, config):
    return _attention(q, k, v)


def _entry(forward, backward, saved, shape, way, status="wrong", dtype=HALF, **options):
    """A copy of the template `forward`, with a backward pass that works in this way."""
    kernel = Kernel(replace(forward.template))
    kernel.register_autograd(
        partial(backward, way=way),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*saved(inputs, output)),
    )
    return Entry(kernel, way, status, shape, dtype, **options)


ROWS = {"M": 16, "N": 128}
_norm_entry = partial(
    _entry,
    norm_trains,
    lambda ctx, dy, dmean, drstd, way: _norm_gradients(dy, *ctx.saved_tensors, way),
    lambda inputs, output: (*inputs, *output[1:]),
    ROWS,
)
_swiglu_entry = partial(_entry, swiglu_trains, _swiglu_gradients, lambda inputs, output: inputs, {"M": 4, "N": 200})
_attention_entry = partial(
    _entry, attention_trains, _attention_gradients, lambda inputs, output: (*inputs, *output), {"S": 50, "D": 32}
)
ENTRIES = [
    _norm_entry("plain", "ok"),
    _norm_entry("mean_is_constant"),
    _norm_entry("divides_by_block"),
    _norm_entry("last_block_wins"),
    _norm_entry("sum_not_zeroed"),
    _norm_entry("no_gradient_for_gain"),
    _norm_entry("assumes_dense_gradient"),
    _norm_entry("overwrites_gradient"),
    _norm_entry("rows_unmasked", "out_of_bounds"),
    Entry(norm_backward, "plain", "ok", ROWS, FLOAT),
    Entry(norm_backward, "mean_in_fp16", "wrong", ROWS, FLOAT),
    _swiglu_entry("plain", "ok"),
    _swiglu_entry("sigmoid_is_constant"),
    _swiglu_entry("exp_overflows"),
    _swiglu_entry("overwrites_saved_input"),
    _swiglu_entry("asks_only_the_first"),
    _attention_entry("plain", "ok"),
    _attention_entry("no_delta"),
    _attention_entry("misses_diagonal"),
    _attention_entry("dk_not_scaled"),
    _attention_entry("lse_in_fp16", bfloat16=False),
]
