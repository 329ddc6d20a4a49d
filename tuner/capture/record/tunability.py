"""Launches whose effect a copy of their arguments would not repeat."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner.capture.site import Untunable
from tuner.core.dtypes import ITEMSIZE
from tuner.runtime.kernel import leading_tensor

# Below this lie ordinary counts. CUDA reserves its addresses in the process's own space, far above.
_LOWEST_ADDRESS = 2**32
_LARGEST_TABLE = 2**20  # elements


def check_arguments(tensors: Mapping[str, Tensor], others: Mapping[str, Any]) -> None:
    if not tensors:
        raise Untunable("it is passed no tensor, so nothing shows what it does")
    if len({tensor.device for tensor in tensors.values() if tensor.numel()}) > 1:
        raise Untunable("its tensors are on more than one device")
    if (dtype := str(leading_tensor(tensors.values()).dtype).removeprefix("torch.")) not in ITEMSIZE:
        raise Untunable(f"it works on {dtype}, which the gate does not know")
    for label, value in others.items():
        if hasattr(value, "data_ptr") or (type(value) is int and _any_address([value])):
            raise Untunable(f"{label} is an address, and what lies there is no argument")
    for label, tensor in tensors.items():
        if tensor.dtype in (torch.int64, torch.uint64) and tensor.numel() <= _LARGEST_TABLE:
            values = tensor.view(torch.int64)
            if _any_address(values[values >= _LOWEST_ADDRESS].tolist()):
                raise Untunable(f"{label} is a tensor of pointers, and what they point to is no argument")


def _any_address(numbers: Iterable[int]) -> bool:
    large = [number for number in numbers if number >= _LOWEST_ADDRESS]
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines() if large else []
    edges = [int(edge, 16) for line in lines for edge in line.partition(" ")[0].split("-")]
    return any(bisect_right(edges, number) % 2 for number in large)
