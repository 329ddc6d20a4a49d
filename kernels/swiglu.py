"""The gate of a transformer's feed-forward layer: SwiGLU and GeGLU, and their gradients."""

from typing import Any

import torch
from torch import Tensor

import tuner

from ._checks import check_tensors
from ._rows.addressing import plain_tile, rows_shape
from ._rows.pointwise import ACTIVATIONS, activate, check_kind
from ._rows.pointwise_gradients import differentiate
from ._training import by_autograd, check_alike, promoted, register


def _shape(gate: Tensor, up: Tensor, kind: str) -> dict[str, Any]:
    if gate.shape != up.shape:
        raise ValueError(f"swiglu needs two tensors of one shape, not {tuple(gate.shape)} and {tuple(up.shape)}")
    return {**rows_shape("swiglu", gate), "kind": check_kind("swiglu", kind)}


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, kind: str = "silu") -> tuple[Tensor, Tensor, str]:
    both = torch.randn(M, 2 * N, dtype=dtype, device=device)  # as one projection makes them
    return both[:, :N], both[:, N:], kind


@tuner.template(
    space="../search_spaces/swiglu.toml",
    shapes="../studies/swiglu.toml",
    default=lambda M, N: {**plain_tile(M, N, 1024), "STREAM": False},
    shape=_shape,
    inputs=_inputs,
    reference=lambda gate, up, kind: ACTIVATIONS[kind](gate) * up,
    cache_launches=True,
)
def swiglu(gate: Tensor, up: Tensor, kind: str = "silu", *, config: dict[str, Any]) -> Tensor:
    """`silu(gate) * up`, or GeGLU with `gelu` or `gelu_tanh`. The halves of one tensor are read in place."""
    check_tensors("swiglu", gate, up)
    return activate(gate, up, kind, **config)


def _gradient_shape(grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> dict[str, Any]:
    check_alike("swiglu_backward", "grad", grad, gate.shape)
    return _shape(gate, up, kind)


def _gradient_inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, kind: str = "silu") -> tuple[Any, ...]:
    return torch.randn(M, N, dtype=dtype, device=device), *_inputs(M, N, dtype, device, kind)


@tuner.template(
    space="../search_spaces/swiglu.toml",
    shapes="../studies/backward.toml",
    default=swiglu.template.default,
    shape=_gradient_shape,
    inputs=_gradient_inputs,
    reference=lambda grad, gate, up, kind: by_autograd(lambda g, u: ACTIVATIONS[kind](g) * u, (gate, up), grad),
    baseline_name="torch's two passes",
    outputs=lambda grad, *_: (grad.new_empty(grad.shape), grad.new_empty(grad.shape)),
    cache_launches=True,
)
def swiglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, kind: str = "silu", *, config: dict[str, Any]
) -> tuple[Tensor, ...]:
    """The gradients of `gate` and `up`, given that of `swiglu(gate, up, kind)`."""
    check_tensors("swiglu_backward", grad, gate, up)
    return differentiate(grad, gate, up, kind, **config)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.kind = inputs
    ctx.save_for_backward(gate, up)


register(swiglu, lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors, ctx.kind), _save, promoted)
