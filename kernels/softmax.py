"""Softmax and log-softmax, computed in float32, and their gradients."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

import tuner

from ._checks import check_tensors
from ._rows.addressing import plain_tile, split_tile
from ._rows.exponentials import MINUS_INFINITY, exp, fold_exponentials
from ._rows.softmax_gradient import differentiate
from ._rows.two_pass import SIZES, default, launch, sweep
from ._training import check_alike, register


@triton.jit
def _probabilities(values, summary, tile, extra):
    return exp(values - summary[0]) * (1 / summary[1])


@triton.jit
def _logarithms(values, summary, tile, extra):
    return values - summary[0] - tl.log(summary[1])


@triton.jit(do_not_specialize=SIZES)
def _softmax(x, out, words, M, N, gap, patience, LOG: tl.constexpr, PLAN: tl.constexpr):
    sweep(
        x, out, words, M, N, gap, patience, None, None, None, None, None,
        fold_exponentials, _logarithms if LOG else _probabilities, MINUS_INFINITY, PLAN,
    )  # fmt: skip


def _shape(x: torch.Tensor, dim: int, log: bool) -> dict[str, Any]:
    sizes = list(x.shape)
    if not -len(sizes) <= dim < len(sizes):
        raise ValueError(f"softmax got dim={dim} for a tensor of shape {tuple(sizes)}")
    N = sizes.pop(dim)
    return {"M": math.prod(sizes), "N": N, "log": bool(log)}


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, log: bool = False) -> tuple[Any, ...]:
    return torch.randn(M, N, dtype=dtype, device=device), -1, log


@tuner.template(
    space="../search_spaces/softmax.toml",
    shapes="../studies/softmax.toml",
    default=default,
    shape=_shape,
    inputs=_inputs,
    reference=lambda x, dim, log: x.log_softmax(dim) if log else x.softmax(dim),
    cache_launches=True,
)
def softmax(x: torch.Tensor, dim: int = -1, log: bool = False, *, config: dict[str, Any]) -> torch.Tensor:
    """`x.softmax(dim)`, or `x.log_softmax(dim)`. Any `dim` but the last costs two copies."""
    check_tensors("softmax", x)
    moved = dim not in (-1, x.dim() - 1)
    rows = x.movedim(dim, -1) if moved else x
    out = rows.new_empty(rows.shape)
    launch(_softmax, rows, out, bool(log), **config)
    return out.movedim(-1, dim).contiguous() if moved else out


def _gradient_shape(grad: torch.Tensor, y: torch.Tensor, dim: int, log: bool) -> dict[str, Any]:
    check_alike("softmax_backward", "grad", grad, y.shape)
    return _shape(y, dim, log)


def _gradient_inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, log: bool = False) -> tuple[Any, ...]:
    grad, x = (torch.randn(M, N, dtype=dtype, device=device) for _ in range(2))
    return grad, x.log_softmax(-1) if log else x.softmax(-1), -1, log


def _gradient_reference(grad: torch.Tensor, y: torch.Tensor, dim: int, log: bool) -> Any:
    operator = torch.ops.aten._log_softmax_backward_data if log else torch.ops.aten._softmax_backward_data
    return operator(grad, y, dim, y.dtype)


def _gradient_default(M: int, N: int, gpu: Any) -> dict[str, Any]:
    if N <= 16384:
        return {**plain_tile(M, N, 16384), "SPLITS": 1, "STREAM": False}
    return {**split_tile(M, N, gpu.sms, 64), **plain_tile(M, N, 8192), "STREAM": True}


@tuner.template(
    space="../search_spaces/softmax_backward.toml",
    shapes="../studies/backward.toml",
    default=_gradient_default,
    shape=_gradient_shape,
    inputs=_gradient_inputs,
    reference=_gradient_reference,
    outputs=lambda grad, y, *_: y.new_empty(y.shape),
    vary=("grad",),
    cache_launches=True,
)
def softmax_backward(
    grad: torch.Tensor, y: torch.Tensor, dim: int = -1, log: bool = False, *, config: dict[str, Any]
) -> torch.Tensor:
    """The gradient of `x`, given `y = softmax(x, dim, log)` and the gradient of `y`."""
    check_tensors("softmax_backward", grad, y)
    if dim in (-1, y.dim() - 1):
        return differentiate(grad, y, bool(log), **config)
    return differentiate(grad.movedim(dim, -1), y.movedim(dim, -1), bool(log), **config).movedim(-1, dim).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = inputs[1:]
    ctx.save_for_backward(output)


register(softmax, lambda ctx, grad: softmax_backward(grad, *ctx.saved_tensors, *ctx.options), _save)
