"""What fills the memory that a kernel has no business with.

No one pattern shows every fault: `tl.max` ignores NaN, a multiply by zero hides a finite value, and an atomic add
changes neither a NaN nor a huge value. So each use of memory has its own pattern, and they change between rounds.
"""

from functools import cache
from typing import Literal

import torch

from tuner.gate.storage import bits

# Around memory that is only read, around memory that is written, and inside an uninitialised allocation.
Use = Literal["read", "written", "fresh"]
ROUNDS = 3


@cache
def poison(dtype: torch.dtype, use: Use, round_: int) -> int:
    """One element's bits, as a signed integer."""
    if dtype.is_complex:
        return poison(torch.float32 if dtype.itemsize == 8 else torch.float64, use, round_)
    if dtype == torch.bool:
        return {"read": (1, 0, 1), "written": (0x5A, 0x3C, 0x69), "fresh": (1, 0, 1)}[use][round_]
    if not dtype.is_floating_point:
        huge = 0x7B7B7B7B7B7B7B7B >> (64 - 8 * dtype.itemsize)
        # Small at first: a stray index then gives a wrong result, which says more than a crash.
        return {"read": (37, huge, -huge), "written": (-43, 53, -59), "fresh": (-91, -huge + 2, huge - 2)}[use][round_]
    nan, large = float("nan"), 0.9 * torch.finfo(dtype).max
    values = {"read": (nan, large, -large), "written": (0.0437, nan, -0.0291), "fresh": (nan, -large, large)}
    pattern = int(bits(torch.tensor([values[use][round_]], dtype=torch.float64, device="cpu").to(dtype)))
    # The last bits tell the uses apart, so that copying one NaN onto another shows. fp8 has no bits to spare.
    return pattern if dtype.itemsize == 1 else pattern ^ {"read": 0, "written": 1, "fresh": 2}[use]
