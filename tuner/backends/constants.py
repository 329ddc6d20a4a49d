"""Python values as C++ macros. Each becomes one literal or type name, so no value can add code."""

import math
import re
from collections.abc import Mapping
from numbers import Integral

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


def definitions(constants: Mapping[str, object]) -> str:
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
