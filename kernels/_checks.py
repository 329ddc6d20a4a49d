"""What every built-in kernel asks of its tensors."""

import torch
import triton

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def check_tensors(kernel: str, *tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype or tensor.dtype not in FLOATS:
            found = ", ".join(str(tensor.dtype) for tensor in tensors)
            raise TypeError(f"{kernel} takes tensors that are all float16, all bfloat16 or all float32, not {found}")
    check_placement(kernel, *tensors)


def check_placement(kernel: str, *tensors: torch.Tensor) -> None:
    first = tensors[0]
    for tensor in tensors:
        if tensor.device != first.device:
            raise ValueError(f"{kernel} takes tensors on one device, not on {first.device} and {tensor.device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{kernel} has no backward pass; call it under torch.no_grad(), or detach its inputs")
    if first.is_cpu:
        if not triton.knobs.runtime.interpret:
            raise ValueError(f"{kernel} needs tensors on a GPU, or TRITON_INTERPRET=1 set before Triton is imported")
        if first.dtype in (torch.bfloat16, torch.float8_e4m3fn):
            raise TypeError(f"Triton's interpreter computes {first.dtype} wrongly; use float16 or float32")
