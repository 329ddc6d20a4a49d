"""What a template's `shape` reads of its tensors. Calls that agree in that have one shape."""

from enum import IntEnum
from typing import Any

from torch.overrides import TorchFunctionMode


class Reads(IntEnum):
    SIZES = 0  # with the dtype and the device
    LAYOUTS = 1  # strides, and how an address is aligned
    MORE = 2  # such as a value


_SIZES = "shape size dim ndim numel __len__ dtype itemsize element_size is_floating_point device get_device is_cuda"
_LAYOUTS = "stride is_contiguous data_ptr T mT t transpose"
_KNOWN = dict.fromkeys(_SIZES.split(), Reads.SIZES) | dict.fromkeys(_LAYOUTS.split(), Reads.LAYOUTS)


class Watch(TorchFunctionMode):
    """Notes the most that the code inside it reads."""

    reads = Reads.SIZES

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = func.__self__ if getattr(func, "__name__", "") == "__get__" else func  # a property, or a function
        self.reads = max(self.reads, _KNOWN.get(getattr(read, "__name__", ""), Reads.MORE))
        return func(*args, **(kwargs or {}))
