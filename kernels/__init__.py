"""The built-in kernels. They use only the public API, as anyone's own would."""

from .matmul import matmul
from .rmsnorm import rmsnorm

__all__ = ["matmul", "rmsnorm"]
