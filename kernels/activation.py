"""GELU and SiLU."""

from typing import Any

import torch

import tuner

from ._checks import check_tensors
from ._rows.pointwise import ACTIVATIONS, activate, check_kind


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
