"""Kernels whose faults show only on equal values or exact zeros: top-k, and the gradients of ReLU and a max pool."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_ROWS, _K, _WINDOW, _BLOCK = 16, 4, 4, 1024


@triton.jit(do_not_specialize=["M", "N"])
def _top_k(x, values, indices, M, N, WAY: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    row = tl.load(x + rows * N + cols, (rows < M) & (cols < N), -float("inf")).to(tl.float32)
    left = row
    for rank in tl.static_range(K):
        best = tl.max(left, 1, keep_dims=True)
        if WAY == "last_of_ties":
            at = tl.max(tl.where(left == best, cols, 0), 1, keep_dims=True)
        else:
            at = tl.min(tl.where(left == best, cols, BLOCK), 1, keep_dims=True)
        left = tl.where(left == best if WAY == "drops_equal_values" else cols == at, -float("inf"), left)
        if WAY == "repeats_an_index":  # looks the value up again in the whole row
            at = tl.min(tl.where(row == best, cols, BLOCK), 1, keep_dims=True)
        tl.store(values + rows * K + rank, best, rows < M)
        tl.store(indices + rows * K + rank, at, rows < M)


def _launch_top_k(x, way):
    M, N = x.shape
    values, indices = x.new_empty(M, _K), x.new_empty(M, _K, dtype=torch.int64)
    _top_k[(triton.cdiv(M, _ROWS),)](x, values, indices, M, N, way, _K, _ROWS, triton.next_power_of_2(N))
    return values, indices


def _on_rows(reference):
    return tuner.template(
        **ways("first_of_ties"),
        shape=lambda x: {"M": x.shape[0], "N": x.shape[1]},
        inputs=lambda M, N, dtype, device: (randn(M, N, dtype=dtype, device=device),),
        reference=reference,
    )


@_on_rows(lambda x: tuple(x.topk(_K)))
def top_k(x, *, config):
    return _launch_top_k(x, config["WAY"])


@_on_rows(lambda x: x.softmax(1, dtype=FLOAT).topk(_K).indices)
def router(x, *, config):
    return _launch_top_k(x, config["WAY"])[1]


@triton.jit(do_not_specialize=["N"])
def _relu_gradient(x, dy, dx, N, WAY: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values, slope = tl.load(x + i, i < N, 0.0).to(tl.float32), tl.load(dy + i, i < N, 0.0).to(tl.float32)
    passes = values >= 0 if WAY == "passes_at_zero" else values > 0
    tl.store(dx + i, slope * passes.to(tl.float32), i < N)


@tuner.template(
    **ways("multiplies_by_mask"),
    shape=lambda x, dy: {"N": len(x)},
    inputs=lambda N, dtype, device: tuple(randn(N, dtype=dtype, device=device) for _ in range(2)),
    reference=lambda x, dy: torch.where(x > 0, dy, 0),
)
def relu_gradient(x, dy, *, config):
    dx = torch.empty_like(x)
    _relu_gradient[(triton.cdiv(len(x), _BLOCK),)](x, dy, dx, len(x), config["WAY"], _BLOCK)
    return dx


@triton.jit(do_not_specialize=["N"])
def _pool_gradient(x, dy, dx, N, WAY: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr):
    windows, cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, WINDOW)[None, :]
    values = tl.load(x + windows * WINDOW + cols, windows < N, 0.0).to(tl.float32)
    chosen = values == tl.max(values, 1, keep_dims=True)
    if WAY == "first_of_ties":
        chosen = cols == tl.min(tl.where(chosen, cols, WINDOW), 1, keep_dims=True)
    elif WAY == "last_of_ties":
        chosen = cols == tl.max(tl.where(chosen, cols, 0), 1, keep_dims=True)
    slope = tl.load(dy + windows, windows < N, 0.0).to(tl.float32)
    tl.store(dx + windows * WINDOW + cols, tl.where(chosen, slope, 0.0), windows < N)


def _pool_reference(x, dy):
    x = x.detach().requires_grad_()
    pooled = torch.nn.functional.max_pool2d(x[None, None], (1, _WINDOW))
    return torch.autograd.grad((pooled.flatten() * dy).sum(), x)[0]


@tuner.template(
    **ways("first_of_ties"),
    shape=lambda x, dy: {"N": len(dy)},
    inputs=lambda N, dtype, device: (
        randn(N * _WINDOW, dtype=dtype, device=device),
        randn(N, dtype=dtype, device=device),
    ),
    reference=_pool_reference,
)
def pool_gradient(x, dy, *, config):
    dx = torch.empty_like(x)
    _pool_gradient[(triton.cdiv(len(dy), _BLOCK),)](x, dy, dx, len(dy), config["WAY"], _WINDOW, _BLOCK)
    return dx


ROWS, FLAT = {"M": 16, "N": 60}, {"N": 500}
ENTRIES = [
    Entry(top_k, "first_of_ties", "ok", ROWS, FLOAT),
    Entry(top_k, "last_of_ties", "ok", ROWS),
    Entry(router, "last_of_ties", "ok", ROWS),
    Entry(relu_gradient, "multiplies_by_mask", "ok", FLAT),
    Entry(pool_gradient, "first_of_ties", "ok", FLAT, FLOAT),
    Entry(pool_gradient, "last_of_ties", "ok", FLAT),
    Entry(top_k, "drops_equal_values", "wrong", ROWS, FLOAT),
    Entry(top_k, "repeats_an_index", "wrong", ROWS, FLOAT),
    Entry(router, "drops_equal_values", "wrong", ROWS, FLOAT),
    Entry(relu_gradient, "passes_at_zero", "wrong", FLAT),
    Entry(pool_gradient, "all_of_ties", "wrong", FLAT, FLOAT),
]
