"""What the kernels with a backward pass share: how it is registered, their casts under autocast, and its reference."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS

Function = Callable[..., Any]


def register(kernel: Any, backward: Function, setup_context: Function, cast: Function | None = None) -> None:
    """Most searches are for inference, so they leave the backward pass out. `cast` picks the dtype under autocast."""
    kernel.register_autograd(backward, setup_context=setup_context, in_search=False)
    for device_type in ("cuda", "cpu") if cast else ():
        kernel.register_autocast(device_type, cast)


def lowered(*operands: Tensor | None, bias: Tensor | None = None) -> torch.dtype | None:
    """Autocast's own dtype, as for torch's products. A call in one dtype that needs no gradient keeps that dtype."""
    tensors = [each for each in operands if each is not None]
    dtypes = {each.dtype for each in tensors}
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (*tensors, bias))
    if dtypes.issubset(FLOATS) and (trains or len(dtypes) > 1):
        return torch.get_autocast_dtype(tensors[0].device.type)
    return None


def promoted(*arguments: Any) -> torch.dtype | None:
    """The dtype that holds all the tensors' values, if they differ."""
    dtypes = {each.dtype for each in arguments if isinstance(each, Tensor)}
    return reduce(torch.promote_types, dtypes) if len(dtypes) > 1 and dtypes.issubset(FLOATS) else None


def by_autograd(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """The gradients of a function's inputs, given that of its result."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        result = function(*leaves)
    if not result.requires_grad:  # as when it is empty
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad(result, leaves, grad)


def check_alike(kernel: str, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{kernel} needs {name} of shape {tuple(shape)}, not {tuple(tensor.shape)}")
