"""What eager and compiled calls of a kernel share, and what decides whether two calls have the same config."""

from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

# Every `Kernel` of this process by its handle. A compiled graph can hold a text, but not the kernel itself.
KERNELS: WeakValueDictionary[str, Any] = WeakValueDictionary()
_NO_TENSOR = torch.empty(0, dtype=torch.float32, device="cpu")


def leading_tensor(values: Iterable[Any]) -> torch.Tensor:
    """The tensor that gives a call its dtype and device: the first floating one, else the first."""
    first = _NO_TENSOR
    for value in values:
        if isinstance(value, tuple | list | dict):
            value = leading_tensor(value.values() if isinstance(value, dict) else value)
        if isinstance(value, torch.Tensor) and value is not _NO_TENSOR:
            if value.is_floating_point():
                return value
            if first is _NO_TENSOR:
                first = value
    return first


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it stands for a tensor while one of torch's compilers builds a graph."""
    return type(tensor) is not torch.Tensor and is_fake(tensor)


class Reads(IntEnum):
    """What a template's `shape` reads of its tensors. Calls that agree in that have one shape."""

    SIZES = 0  # with the dtype and the device
    LAYOUTS = 1  # strides, and how an address is aligned
    MORE = 2  # such as a value


_SIZES = "shape size dim ndim numel __len__ dtype itemsize element_size is_floating_point device get_device is_cuda"
_LAYOUTS = "stride is_contiguous data_ptr T mT t transpose"
_KNOWN = dict.fromkeys(_SIZES.split(), Reads.SIZES) | dict.fromkeys(_LAYOUTS.split(), Reads.LAYOUTS)


class ReadTracker(TorchFunctionMode):
    """Records the most that the code inside it reads of any tensor."""

    reads = Reads.SIZES

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (reads := _reads_of(func)) > self.reads:
            self.reads = reads
        return func(*args, **kwargs) if kwargs else func(*args)


@lru_cache(1024)
def _reads_of(function: Any) -> Reads:
    read = function.__self__ if getattr(function, "__name__", "") == "__get__" else function  # of a property
    return _KNOWN.get(getattr(read, "__name__", ""), Reads.MORE)
