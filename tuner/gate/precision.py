"""The precision in which a correct kernel may work, and the error that its sums may have."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The root mean square of the relative error of rounding to nearest, in units of its bound.
ROUNDING = 0.425
# The most terms that a kernel is assumed to add in sequence. Longer sums are sums of blocks.
_LONGEST_CHAIN = 2**16
# `tl.dot` truncates fp32 factors to TF32 on a GPU, unless told otherwise.
_TF32 = 2.0**-10


def unit(dtype: torch.dtype) -> float:
    """The bound on the relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Precision:
    accumulator: torch.dtype  # of sums, and of functions such as exp
    factors: torch.dtype  # of what goes into a product or a sum
    stored: torch.dtype  # of other intermediate values, and of partial sums
    tensor_cores: bool

    @classmethod
    def of(
        cls, working: torch.dtype, inputs: list[torch.dtype], results: list[torch.dtype], device: torch.device
    ) -> "Precision":
        accumulator = torch.float64 if working == torch.float64 else torch.float32
        # fp8 is only a storage format.
        inputs, results = (
            [d for d in dtypes if d.is_floating_point and d.itemsize > 1] for dtypes in (inputs, results)
        )
        factors = max([accumulator, *(inputs or results)], key=unit)
        stored = min(factors, max([accumulator, *results], key=unit), key=unit)
        return cls(accumulator, factors, stored, device.type == "cuda")

    def at_best(self) -> "Precision":
        """The precision of a kernel that does everything in the accumulator's dtype."""
        return Precision(self.accumulator, self.accumulator, self.accumulator, False)

    @property
    def rounds_factors(self) -> bool:
        return self.factors.itemsize == 2 or (self.tensor_cores and self.factors == torch.float32)

    @property
    def fine(self) -> float:
        """The relative error of one step in the accumulator's dtype. Fast exp and division are a few units off."""
        return 2 * unit(self.accumulator)

    def tensor_core_error(self, depth: int) -> float:
        """The relative error of tensor cores. Their accumulators round toward zero, so it grows with the depth."""
        if not self.tensor_cores:
            return 0.0
        return unit(self.accumulator) * depth / 16 + (_TF32 if self.factors == torch.float32 else 0.0)

    def chain(self, terms: int) -> float:
        """The relative error of a running sum, at about three times its typical size."""
        return 0.75 * unit(self.accumulator) * float(min(terms, _LONGEST_CHAIN) ** 0.5) + self.fine

    def drift(self, total: Tensor, squares: Tensor, terms: int) -> Tensor:
        """What a running sum loses when its terms are so alike that they all round the same way."""
        steps = min(terms, _LONGEST_CHAIN)
        spacing = total.abs() * (2 * unit(self.accumulator))
        variance = (squares - total * total / terms).clamp_(min=0) / steps
        return (spacing * spacing / variance).nan_to_num_(0.0).clamp_(max=1) * spacing * (steps / 8)

    def partial_sums(self, roundings: float) -> float:
        """The relative error of storing partial sums this many times."""
        return ROUNDING * unit(self.stored) * float(roundings**0.5)


def split_roundings(terms: int) -> float:
    """How often a product of this depth may be rounded on the way, beyond what any result may be.

    Split-K with 16-bit atomics and a 16-bit accumulator make the same error, and differ only in how often they
    round. This line runs between the two: it admits 8 splits at a depth of 1,024, and 64 at 32,768.
    """
    return max(float(terms**0.7) / 170, 0.4)
