"""The built-in kernels. They use only the public API, as anyone's own would.

Each template has a module here, beside `configs/`, and that module's name is part of its identity. What a family of
kernels shares is in `_matmul/`, `_convolution/` and `_rows/`.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .activation import activation, activation_backward
    from .attention import attention, attention_backward
    from .batched_matmul import bmm, grouped_gemm
    from .conv2d import conv2d, conv2d_dgrad, conv2d_wgrad
    from .cross_entropy import cross_entropy, cross_entropy_backward
    from .cutlass_matmul import cutlass_matmul
    from .fused_moe import fused_moe
    from .layernorm import layernorm, layernorm_backward
    from .matmul import matmul
    from .matmul_w4a16 import matmul_w4a16, pack_w4
    from .quantize_fp8 import quantize_fp8
    from .reduce import reduce
    from .rmsnorm import rmsnorm, rmsnorm_backward
    from .rope import rope
    from .softmax import softmax, softmax_backward
    from .swiglu import swiglu, swiglu_backward

__all__ = [
    "activation",
    "activation_backward",
    "attention",
    "attention_backward",
    "bmm",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "cross_entropy",
    "cross_entropy_backward",
    "cutlass_matmul",
    "fused_moe",
    "grouped_gemm",
    "layernorm",
    "layernorm_backward",
    "matmul",
    "matmul_w4a16",
    "pack_w4",
    "quantize_fp8",
    "reduce",
    "rmsnorm",
    "rmsnorm_backward",
    "rope",
    "softmax",
    "softmax_backward",
    "swiglu",
    "swiglu_backward",
]

_FILES = {
    "bmm": "batched_matmul",
    "grouped_gemm": "batched_matmul",
    "conv2d_dgrad": "conv2d",
    "conv2d_wgrad": "conv2d",
    "pack_w4": "matmul_w4a16",
}  # the others have files of their own names, which also hold their backward passes


class _Library(ModuleType):
    """Loads a kernel when it is first used. Loading them all would add a second to each search."""

    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        file = _FILES.get(name, name.removesuffix("_backward"))
        globals()[name] = getattr(import_module(f".{file}", __name__), name)
        return globals()[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a kernel's file would bind that file under the kernel's name.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*globals(), *__all__})


sys.modules[__name__].__class__ = _Library
