"""The hash of Triton's installation, which is part of every cache key. This module does not import torch."""

from triton.runtime import cache


def hash_installation() -> None:
    """Triton hashes its own 400 MB before a process's first compile. Forked workers inherit the result."""
    cache.triton_key()
