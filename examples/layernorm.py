"""A LayerNorm that trains: a template for each pass, joined by `register_autograd`.

tuner search examples/layernorm.py:layernorm    # tunes both templates
tuner export examples/layernorm.py:layernorm
"""

import torch
import triton
import triton.language as tl

import tuner

EPS = 1e-5


@triton.jit
def _forward(x, weight, y, mean, rstd, N, eps, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * N + cols, cols < N, 0.0).to(tl.float32)
    centre = tl.sum(values) / N
    centred = tl.where(cols < N, values - centre, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / N + eps)
    tl.store(y + row * N + cols, centred * scale * tl.load(weight + cols, cols < N), cols < N)
    tl.store(mean + row, centre)
    tl.store(rstd + row, scale)


@triton.jit
def _backward(dy, x, weight, mean, rstd, dx, dw_parts, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    part, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    rows = part * ROWS + tl.arange(0, ROWS)[:, None]
    places, live = rows * N + cols[None, :], (rows < M) & (cols[None, :] < N)
    centre, scale = tl.load(mean + rows, rows < M, 0.0), tl.load(rstd + rows, rows < M, 0.0)
    normed = tl.where(live, tl.load(x + places, live, 0.0).to(tl.float32) - centre, 0.0) * scale
    given = tl.load(dy + places, live, 0.0).to(tl.float32)
    weighted = given * tl.load(weight + cols, cols < N, 0.0)[None, :]
    shared = normed * tl.sum(weighted * normed, 1, keep_dims=True) + tl.sum(weighted, 1, keep_dims=True)
    tl.store(dx + places, (weighted - shared / N) * scale, live)
    tl.store(dw_parts + part * N + cols, tl.sum(given * normed, 0), cols < N)


def reference(x, weight):
    variance, mean = torch.var_mean(x.float(), -1, correction=0)
    return torch.nn.functional.layer_norm(x, weight.shape, weight, eps=EPS), mean, (variance + EPS).rsqrt()


def inputs(M, N, dtype, device):
    return torch.randn(M, N, dtype=dtype, device=device), torch.randn(N, dtype=dtype, device=device)


@tuner.template(
    space={"num_warps": [2, 4, 8]},
    default={"num_warps": 4},
    shape=lambda x, weight: {"M": x.shape[0], "N": x.shape[1]},
    inputs=inputs,
    reference=reference,
    shapes=[{"M": 8, "N": 200}],
)
def layernorm(x, weight, *, config):
    """The normalised rows times `weight`, and each row's mean and reciprocal deviation."""
    (M, N), x = x.shape, x.contiguous()
    y, mean, rstd = torch.empty_like(x), x.new_empty(M, dtype=torch.float32), x.new_empty(M, dtype=torch.float32)
    _forward[(M,)](x, weight.contiguous(), y, mean, rstd, N, EPS, triton.next_power_of_2(N), **config)
    return y, mean, rstd


def backward_reference(dy, x, weight, mean, rstd):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(reference(x, weight)[0], (x, weight), dy)


def backward_inputs(M, N, dtype, device):
    x, weight = inputs(M, N, dtype, device)
    return torch.randn_like(x), x, weight, *reference(x, weight)[1:]


@tuner.template(
    space={"ROWS": [1, 2, 4, 8], "num_warps": [4, 8]},
    default={"ROWS": 4, "num_warps": 4},
    shape=lambda dy, *saved: {"M": dy.shape[0], "N": dy.shape[1]},
    inputs=backward_inputs,
    reference=backward_reference,
)
def layernorm_backward(dy, x, weight, mean, rstd, *, config):
    (M, N), parts = x.shape, triton.cdiv(len(x), config["ROWS"])
    dx, dw_parts = x.new_empty(M, N), x.new_empty(parts, N, dtype=torch.float32)
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    _backward[(parts,)](dy, x, weight, mean, rstd, dx, dw_parts, M, N, BLOCK=triton.next_power_of_2(N), **config)
    return dx, dw_parts.sum(0).to(weight.dtype)


def setup_context(ctx, inputs, output):
    _, mean, rstd = output
    ctx.mark_non_differentiable(mean, rstd)
    ctx.save_for_backward(*inputs, mean, rstd)


def backward(ctx, dy, dmean, drstd):
    return layernorm_backward(dy, *ctx.saved_tensors)


layernorm.register_autograd(backward, setup_context=setup_context)
