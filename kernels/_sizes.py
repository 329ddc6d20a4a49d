"""Integer helpers for host code."""


def cdiv(size: int, step: int) -> int:
    """Triton's own takes a microsecond on the host."""
    return -(-size // step)


def power_of_2(size: int) -> int:
    """The least one that is no smaller. Triton's own gives 0 for 0."""
    return 1 << max(size - 1, 0).bit_length()
