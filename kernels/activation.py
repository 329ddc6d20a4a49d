"""GELU and SiLU, and their gradients."""

from typing import Any

import torch

import tuner

from ._checks import check_tensors
from ._rows.pointwise import ACTIVATIONS, activate, check_kind
from ._rows.pointwise_gradients import differentiate
from ._training import check_alike, register


def _inputs(N: int, dtype: torch.dtype, device: torch.device, kind: str = "gelu") -> tuple[torch.Tensor, str]:
    return torch.randn(N, dtype=dtype, device=device), kind


@tuner.template(
    space="../search_spaces/activation.toml",
    shapes="../studies/activation.toml",
    default=lambda N: {"BLOCK": 2048 if N > 2**20 else 1024, "STREAM": False, "num_warps": 4},
    shape=lambda x, kind: {"N": x.numel(), "kind": check_kind("activation", kind)},
    inputs=_inputs,
    reference=lambda x, kind: ACTIVATIONS[kind](x),
    cache_launches=True,
)
def activation(x: torch.Tensor, kind: str = "gelu", *, config: dict[str, Any]) -> torch.Tensor:
    """`gelu`, `gelu_tanh` (its approximation) or `silu` of each element."""
    check_tensors("activation", x)
    return activate(x.contiguous(), None, kind, **config)


def _gradient_shape(grad: torch.Tensor, x: torch.Tensor, kind: str) -> dict[str, Any]:
    check_alike("activation_backward", "grad", grad, x.shape)
    return {"N": x.numel(), "kind": check_kind("activation_backward", kind)}


def _gradient_inputs(N: int, dtype: torch.dtype, device: torch.device, kind: str = "gelu") -> tuple[Any, ...]:
    return torch.randn(N, dtype=dtype, device=device), *_inputs(N, dtype, device, kind)


def _gradient_reference(grad: torch.Tensor, x: torch.Tensor, kind: str) -> Any:
    if kind == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh" if kind == "gelu_tanh" else "none")


@tuner.template(
    space="../search_spaces/activation.toml",
    shapes="../studies/backward.toml",
    default={"BLOCK": 1024, "STREAM": False, "num_warps": 4},
    shape=_gradient_shape,
    inputs=_gradient_inputs,
    reference=_gradient_reference,
    outputs=lambda grad, x, kind: x.new_empty(x.shape),
    cache_launches=True,
)
def activation_backward(
    grad: torch.Tensor, x: torch.Tensor, kind: str = "gelu", *, config: dict[str, Any]
) -> torch.Tensor:
    """The gradient of `x`, given that of `activation(x, kind)`."""
    check_tensors("activation_backward", grad, x)
    return differentiate(grad, x, None, kind, **config)[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, ctx.kind = inputs
    ctx.save_for_backward(x)


register(activation, lambda ctx, grad: activation_backward(grad, *ctx.saved_tensors, ctx.kind), _save)
