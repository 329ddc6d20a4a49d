"""A compiled CUDA C++ file, loaded into this process. entry.cuh is the other side."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tuner.backends.binary import CudaError

# A block with too many threads or too much shared memory may be reported as an invalid value.
_TOO_LARGE = (
    "cudaErrorLaunchOutOfResources",
    "cudaErrorInvalidConfiguration",
    "cudaErrorInvalidClusterSize",
    "cudaErrorInvalidValue",
)


class Library:
    def __init__(self, path: Path, name: str) -> None:
        self._name = name
        try:
            loaded = ctypes.CDLL(str(path))
        except OSError as error:
            reason = f"cannot load {name}: {str(error).removeprefix(f'{path}: ')}"
            raise CudaError("compile_error", reason, doubtful="undefined symbol" not in reason) from None
        loaded.tuner_parameters.restype = loaded.tuner_launch.restype = ctypes.c_char_p
        loaded.tuner_launch.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p
        self._launch = loaded.tuner_launch
        self.dynamic_shared_bytes: int = loaded.tuner_shared_bytes()
        self._kinds: list[str] = loaded.tuner_parameters().decode().split()
        self._pointers = [(i, int(k[1:].rstrip("f")), k[-1] == "f") for i, k in enumerate(self._kinds) if k[1:]]
        self._slots = struct.Struct("=" + "".join(f"{k[0]}{8 - struct.calcsize('=' + k[0])}x" for k in self._kinds))

    def launch(self, device: int, stream: int, arguments: Sequence[Any]) -> None:
        """`device` is as `Tensor.get_device` gives it."""
        if len(arguments) != len(self._kinds):
            raise TypeError(f"{self._name} takes {len(self._kinds)} arguments after the stream, not {len(arguments)}")
        values = list(arguments)
        for place, size, floating in self._pointers:
            tensor = values[place]
            if tensor is None:
                values[place] = 0
            elif not isinstance(tensor, Tensor):
                raise TypeError(f"{self._label(place)} is a pointer: pass a tensor or None, not {tensor!r:.60}")
            elif tensor.get_device() != device:
                raise ValueError(f"{self._label(place)} is on {tensor.device}, and the first tensor is not")
            # A multiple is a vector, such as float4. But a float is never two halves.
            elif size % tensor.itemsize or (floating and size != tensor.itemsize and tensor.is_floating_point()):
                raise TypeError(f"{self._label(place)} points to {size}-byte values, and cannot take {tensor.dtype}")
            else:
                values[place] = tensor.data_ptr()
        try:
            slots = self._slots.pack(*values)
        except (struct.error, OverflowError, TypeError):
            raise self._misfit(values) from None
        if (problem := self._launch(device, stream, slots)) is not None:
            text = problem.decode(errors="replace")
            raise CudaError("out_of_resources" if text.startswith(_TOO_LARGE) else "crashed", f"{self._name}: {text}")

    def _label(self, place: int) -> str:
        return f"argument {place + 1} of {self._name}"

    def _misfit(self, values: Sequence[Any]) -> ValueError:
        for place, (kind, value) in enumerate(zip(self._kinds, values, strict=True)):
            try:
                struct.pack(f"={kind[0]}", value)
            except (struct.error, OverflowError, TypeError) as error:
                return ValueError(f"{self._label(place)} cannot take {value!r:.60}: {error}")
        raise AssertionError("every argument fits")
