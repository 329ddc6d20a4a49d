"""Private parts of torch that timing needs."""

import torch


def spin(cycles: int) -> None:
    """Queue a kernel that keeps the stream waiting for this many clock cycles."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]
