"""The bit patterns that fill guard bands and uninitialised memory.

No one pattern shows every fault: `tl.max` ignores NaN, a multiply by zero hides a finite value, and an atomic add
changes neither a NaN nor a huge value. So each use of memory has its own pattern, and they change between rounds.
"""

from functools import cache
from typing import Literal

import torch

from tuner.gate.storage import bits

# Around memory that is only read, around memory that is written, and inside an uninitialised allocation.
Use = Literal["read", "written", "fresh"]
ROUNDS = 4
# The last bits tell the uses apart, so that copying one NaN onto another shows. fp8 has none to spare.
_MARKS = {"read": 0, "written": 1, "fresh": 2}


@cache
def poison(dtype: torch.dtype, use: Use, round_: int) -> int:
    """One element's bits, as a signed integer."""
    if dtype.is_complex:
        return poison(torch.float32 if dtype.itemsize == 8 else torch.float64, use, round_)
    if dtype == torch.bool:
        return {"read": (1, 0, 1, 0), "written": (0x5A, 0x3C, 1, 0), "fresh": (1, 0, 1, 0)}[use][round_]
    if not dtype.is_floating_point:
        huge = 0x7B7B7B7B7B7B7B7B >> (64 - 8 * dtype.itemsize)
        # Small at first: a stray index then gives a wrong result, which is easier to read than a crash.
        whole = {"read": (37, huge, -huge, 3), "written": (-43, 53, -huge, huge), "fresh": (-91, -huge, huge, 5)}
        return whole[use][round_] ^ _MARKS[use]
    nan, large = float("nan"), 0.9 * torch.finfo(dtype).max
    values = {
        "read": (nan, large, -large, -1.5),
        "written": (0.04, nan, -large, large),
        "fresh": (nan, -large, large, 3),
    }
    pattern = int(bits(torch.tensor([values[use][round_]], dtype=torch.float64, device="cpu").to(dtype)))
    return pattern if dtype.itemsize == 1 else pattern ^ _MARKS[use]
