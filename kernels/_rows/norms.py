"""What RMSNorm and LayerNorm share on the host."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_tensors
from .addressing import rows_shape
from .two_pass import launch

Normed = Tensor | tuple[Tensor, Tensor]


def norm_shape(kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> dict[str, Any]:
    shape = rows_shape(kernel, x)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{kernel} needs one {name} per column, not {tuple(vector.shape)} for {tuple(x.shape)}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"{kernel} needs a residual of shape {tuple(x.shape)}, not {tuple(residual.shape)}")
    return {**shape, "residual": residual is not None}


def normalise(
    name: str, kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None,
    config: dict[str, Any],
) -> Normed:  # fmt: skip
    check_tensors(name, x, *(tensor for tensor in (weight, bias, residual) if tensor is not None))
    out = x.new_empty(x.shape)
    summed = None if residual is None else torch.empty_like(out)
    residual, bias = (None if tensor is None else tensor.contiguous() for tensor in (residual, bias))
    launch(kernel, x, out, residual, summed, weight.contiguous(), bias, float(eps), **config)
    return out if summed is None else (out, summed)
