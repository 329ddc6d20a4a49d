"""Moved to nvcc.py."""

from tuner.backends.nvcc import find_cutlass, find_nvcc

__all__ = ["find_cutlass", "find_nvcc"]
