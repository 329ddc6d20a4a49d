"""Passing Python values to CUDA C++: constants as macros, and arguments through a compiled library's entry.cuh."""

import ctypes
import math
import re
import struct
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor

from tuner.backends.binary import CudaError
from tuner.core.errors import TunerError

_TYPES = {
    "torch.float16": ("__half", "cuda_fp16.h"),
    "torch.bfloat16": ("__nv_bfloat16", "cuda_bf16.h"),
    "torch.float8_e4m3fn": ("__nv_fp8_e4m3", "cuda_fp8.h"),
    "torch.float8_e5m2": ("__nv_fp8_e5m2", "cuda_fp8.h"),
    "torch.float32": ("float", "cstdint"),
    "torch.float64": ("double", "cstdint"),
    "torch.bool": ("bool", "cstdint"),
    **{f"torch.{name}": (f"{name}_t", "cstdint") for name in ("uint8", "int8", "int16", "int32", "int64")},
}
# A block with too many threads or too much shared memory may be reported as an invalid value.
_TOO_LARGE = (
    "cudaErrorLaunchOutOfResources",
    "cudaErrorInvalidConfiguration",
    "cudaErrorInvalidClusterSize",
    "cudaErrorInvalidValue",
)


def definitions(constants: Mapping[str, object]) -> str:
    """C++ macros for these values. Each becomes one literal or type name, so no value can add code."""
    includes, macros = [], []
    for name, value in sorted(constants.items()):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise TunerError(f"{name!r} cannot name a constant in C++; use letters, digits and underscores")
        if type(value).__name__ == "dtype" and str(value) in _TYPES:
            text, header = _TYPES[str(value)]
            includes.append(f"#include <{header}>\n")
        else:
            text = _literal(name, value)
        macros.append(f"#define {name} {text}\n")
    return "".join(includes + macros)


def _literal(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Integral) and abs(int(value)) < 2**63:
        return str(int(value))
    if isinstance(value, float) and math.isfinite(value):
        return repr(float(value))
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:03o}" for byte in value.encode(errors="replace")) + '"'
    kinds = "a 64-bit integer, a finite float, a boolean, text or a torch dtype"
    raise TunerError(f"the constant {name} is {value!r:.60}; C++ can take {kinds}")


class Library:
    """A compiled CUDA C++ file, loaded into this process."""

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
