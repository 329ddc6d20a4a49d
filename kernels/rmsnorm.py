"""RMSNorm over the last dimension, computed in float32, with or without a residual added first, and its gradients."""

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
def _fold_squares(summary, values, squares, weights, added):
    unused, total, count = summary
    return unused, total + tl.sum(values * values if squares is None else squares, 1, keep_dims=True), count + added


@triton.jit
def _scaled(values, summary, tile, eps):
    return values * tl.rsqrt(summary[1] / tl.maximum(summary[2], 1) + eps)


@triton.jit(do_not_specialize=SIZES)
def _rmsnorm(x, out, words, M, N, gap, patience, residual, summed, weight, bias, eps, PLAN: tl.constexpr):
    sweep(x, out, words, M, N, gap, patience, residual, summed, weight, bias, eps, _fold_squares, _scaled, 0.0, PLAN)


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, residual: bool = False) -> dict[str, Tensor]:
    sizes = {"x": (M, N), "weight": (N,)} | ({"residual": (M, N)} if residual else {})
    return {name: torch.randn(size, dtype=dtype, device=device) for name, size in sizes.items()}


def _reference(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Normed:
    summed = x if residual is None else x + residual
    out = torch.nn.functional.rms_norm(summed, weight.shape, weight, eps)
    return out if residual is None else (out, summed)


@tuner.template(
    space="../search_spaces/rmsnorm.toml",
    shapes="../studies/rmsnorm.toml",
    default=default,
    shape=lambda x, weight, eps, residual: norm_shape("rmsnorm", x, weight, None, residual),
    inputs=_inputs,
    reference=_reference,
    cache_launches=True,
)
def rmsnorm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, residual: Tensor | None = None, *, config: dict[str, Any]
) -> Normed:
    """`x / sqrt(mean(x^2) + eps) * weight`. With a residual: that of `x + residual`, and the sum itself."""
    return normalise("rmsnorm", _rmsnorm, x, weight, None, eps, residual, config)


def _gradient_reference(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, grad_sum: Tensor | None
) -> tuple[Tensor, Tensor]:
    dx, dweight = by_autograd(lambda x, weight: _reference(x, weight, eps, None), (x, weight), grad)
    return dx if grad_sum is None else dx + grad_sum, dweight


@tuner.template(
    space="../search_spaces/norm_backward.toml",
    shapes="../studies/backward.toml",
    default=norm_gradients.default,
    shape=lambda grad, x, weight, eps, grad_sum: norm_gradients.shape("rmsnorm_backward", grad, x, weight, grad_sum),
    inputs=norm_gradients.inputs,
    reference=_gradient_reference,
    baseline_name="torch's two passes",
    outputs=lambda grad, x, *_: norm_gradients.empty_gradients(x, False),
    cache_launches=True,
)
def rmsnorm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6, grad_sum: Tensor | None = None,
    *, config: dict[str, Any],
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of `x` and `weight`. After a residual, `x` is the sum, and `grad_sum` is that result's gradient."""
    return norm_gradients.differentiate("rmsnorm_backward", grad, x, weight, eps, grad_sum, False, False, **config)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, ctx.eps, residual = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _backward(ctx: Any, grad: Tensor, grad_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
    dx, dweight = rmsnorm_backward(grad, *ctx.saved_tensors, ctx.eps, grad_sum)
    return dx, dweight, None, None if grad_sum is None else dx


register(rmsnorm, _backward, _save, promoted)
