"""Dtypes by their torch names, without importing torch."""

from tuner.core.errors import TunerError, choices

ITEMSIZE = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "bool": 1,
}
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp64": "float64",
    "f64": "float64",
    "double": "float64",
    "fp8": "float8_e4m3fn",
}


def dtype_name(dtype: object) -> str:
    """The torch name of a `torch.dtype`, or of a dtype as people write it (`bf16`, `FP32`, `torch.half`)."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(text, text)
    if name not in ITEMSIZE:
        raise TunerError(f"unknown dtype {str(dtype)!r}; {choices(text, ITEMSIZE)}")
    return name
