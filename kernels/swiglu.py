"""The gate of a transformer's feed-forward layer: SwiGLU and GeGLU."""

from typing import Any

import torch
from torch import Tensor

import tuner

from ._checks import check_tensors
from ._rows.addressing import plain_tile, rows_shape
from ._rows.pointwise import ACTIVATIONS, activate, check_kind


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
