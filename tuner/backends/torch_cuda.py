"""Private parts of torch that timing and launching need."""

import torch


def spin(cycles: int) -> None:
    """Queue a kernel that keeps the stream waiting for this many clock cycles."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def raw_stream(device: int) -> int:
    """The device's current `cudaStream_t`, without the microseconds that making a `torch.cuda.Stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device)
