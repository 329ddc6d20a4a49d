"""LayerNorm over the last dimension, computed in float32, with or without a residual added first, and its gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from ._rows import norm_gradients
from ._rows.norms import Normed, norm_shape, normalise
from ._rows.two_pass import SIZES, default, sweep
from ._training import by_autograd, promoted, register


@triton.jit
def _fold_moments(summary, means, spreads, weights, added):
    """The mean, and the sum of squared distances from it, which stays accurate far from zero."""
    old_mean, spread, seen = summary
    count = seen + added
    offsets = tl.where(weights, means - old_mean, 0.0) if spreads is None else weights * (means - old_mean)
    mean = old_mean + tl.sum(offsets, 1, keep_dims=True) / tl.maximum(count, 1)
    apart, moved = means - mean, mean - old_mean
    squares = tl.where(weights, apart * apart, 0.0) if spreads is None else spreads + weights * apart * apart
    return mean, spread + seen * moved * moved + tl.sum(squares, 1, keep_dims=True), count


@triton.jit
def _standardised(values, summary, tile, eps):
    mean, spread, count = summary
    return (values - mean) * tl.rsqrt(spread / tl.maximum(count, 1) + eps)


@triton.jit(do_not_specialize=SIZES)
def _layernorm(x, out, words, M, N, gap, patience, residual, summed, weight, bias, eps, PLAN: tl.constexpr):
    sweep(
        x, out, words, M, N, gap, patience, residual, summed, weight, bias, eps, _fold_moments, _standardised, 0.0, PLAN
    )


def _shape(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None) -> dict[str, Any]:
    return {**norm_shape("layernorm", x, weight, bias, residual), "bias": bias is not None}


def _inputs(
    M: int, N: int, dtype: torch.dtype, device: torch.device, residual: bool = False, bias: bool = True
) -> dict[str, Tensor]:
    sizes = (
        {"x": (M, N), "weight": (N,)} | ({"bias": (N,)} if bias else {}) | ({"residual": (M, N)} if residual else {})
    )
    return {name: torch.randn(size, dtype=dtype, device=device) for name, size in sizes.items()}


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None) -> Normed:
    summed = x if residual is None else x + residual
    out = torch.nn.functional.layer_norm(summed, weight.shape, weight, bias, eps)
    return out if residual is None else (out, summed)


@tuner.template(
    space="../search_spaces/layernorm.toml",
    shapes="../studies/layernorm.toml",
    default=default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    cache_launches=True,
)
def layernorm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5, residual: Tensor | None = None,
    *, config: dict[str, Any],
) -> Normed:  # fmt: skip
    """`(x - mean) / sqrt(variance + eps) * weight + bias`. With a residual: that of `x + residual`, and the sum."""
    return normalise("layernorm", _layernorm, x, weight, bias, eps, residual, config)


def _gradient_shape(
    grad: Tensor, x: Tensor, weight: Tensor, bias: bool, eps: float, grad_sum: Tensor | None
) -> dict[str, Any]:
    return {**norm_gradients.shape("layernorm_backward", grad, x, weight, grad_sum), "bias": bool(bias)}


def _gradient_inputs(
    M: int, N: int, dtype: torch.dtype, device: torch.device, residual: bool = False, bias: bool = True
) -> dict[str, Any]:
    return {**norm_gradients.inputs(M, N, dtype, device, residual), "bias": bias}


def _gradient_reference(
    grad: Tensor, x: Tensor, weight: Tensor, bias: bool, eps: float, grad_sum: Tensor | None
) -> tuple[Tensor, ...]:
    leaves = (x, weight, torch.zeros_like(weight)) if bias else (x, weight)
    dx, *others = by_autograd(lambda x, weight, bias=None: _reference(x, weight, bias, eps, None), leaves, grad)
    return dx if grad_sum is None else dx + grad_sum, *others


@tuner.template(
    space="../search_spaces/norm_backward.toml",
    shapes="../studies/backward.toml",
    default=norm_gradients.default,
    shape=_gradient_shape,
    inputs=_gradient_inputs,
    reference=_gradient_reference,
    baseline_name="torch's two passes",
    outputs=lambda grad, x, weight, bias, *_: norm_gradients.empty_gradients(x, bias),
    cache_launches=True,
)
def layernorm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: bool = True, eps: float = 1e-5, grad_sum: Tensor | None = None,
    *, config: dict[str, Any],
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of `x`, `weight` and, with `bias`, of the bias. A residual is as in `rmsnorm_backward`."""
    return norm_gradients.differentiate("layernorm_backward", grad, x, weight, eps, grad_sum, True, bias, **config)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, _, ctx.eps, residual = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _backward(ctx: Any, grad: Tensor, grad_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
    dx, dweight, *dbias = layernorm_backward(grad, *ctx.saved_tensors, ctx.needs_input_grad[2], ctx.eps, grad_sum)
    return dx, dweight, dbias[0] if dbias else None, None, None if grad_sum is None else dx


register(layernorm, _backward, _save, promoted)
