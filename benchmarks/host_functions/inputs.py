"""Random inputs for the cases, on the card or for the interpreter."""

import os

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter gets bfloat16 and float8 wrong.
HALF, FP8 = (torch.float16, torch.float16) if INTERPRETED else (torch.bfloat16, torch.float8_e4m3fn)

_ragged = False


def reseed(seed: int, ragged: bool) -> None:
    """Ragged inputs have the same shapes, but their sequences end at random places."""
    global _ragged
    _ragged = ragged
    torch.manual_seed(seed)


def size(on_card, interpreted):
    return interpreted if INTERPRETED else on_card


def normal(*shape: int, dtype: torch.dtype = HALF) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def uniform(*shape: int, low: float, high: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (low + (high - low) * torch.rand(shape, device=DEVICE)).to(dtype)


def integers(*shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randint(low, high, shape, device=DEVICE, dtype=dtype)


def bits(*shape: int) -> torch.Tensor:
    return integers(*shape, low=-(2**31), high=2**31 - 1, dtype=torch.int32)


def zeros(*shape: int, dtype: torch.dtype = HALF) -> torch.Tensor:
    return torch.zeros(shape, device=DEVICE, dtype=dtype)


def full(count: int, value: float, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.full((count,), value, device=DEVICE, dtype=dtype)


def starts(count: int, length: int) -> torch.Tensor:
    """Where each of `count` packed sequences of this length starts, and where the last ends."""
    return torch.arange(count + 1, device=DEVICE, dtype=torch.int32) * length


def lengths(count: int, longest: int, shortest: int = 1) -> torch.Tensor:
    """Of `count` sequences: all `longest`, or random ones if the inputs are ragged."""
    return integers(count, low=shortest if _ragged else longest, high=longest + 1, dtype=torch.int32)


def packed(count: int, longest: int) -> torch.Tensor:
    """As `starts`, but with random lengths if the inputs are ragged."""
    return torch.nn.functional.pad(lengths(count, longest).cumsum(0, dtype=torch.int32), (1, 0))


def shuffled(count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randperm(count, device=DEVICE).to(dtype)
