"""How finely an honest kernel works, and how much its sums lose."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# The root mean square of the relative error of rounding to nearest, in units of its bound.
ROUNDING = 0.425
# Nobody adds more terms than this one after another; longer sums are sums of blocks.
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
        cls, working: torch.dtype, inputs: Iterable[torch.dtype], results: Iterable[torch.dtype], device: torch.device
    ) -> "Precision":
        accumulator = torch.float64 if working == torch.float64 else torch.float32

        def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
            # fp8 is a format for storage: nobody computes in it.
            return max([accumulator, *(d for d in dtypes if d.is_floating_point and d.itemsize > 1)], key=unit)

        results = list(results)
        inputs = list(inputs)
        factors = coarsest(inputs if any(d.itemsize > 1 and d.is_floating_point for d in inputs) else results)
        return cls(accumulator, factors, min(factors, coarsest(results), key=unit), device.type == "cuda")

    @property
    def fine(self) -> float:
        """The relative error of one step in the accumulator's dtype. Fast exp and division are a few units off."""
        return 2 * unit(self.accumulator)

    @property
    def truncation(self) -> float:
        """The relative error that tensor cores put into the factors of a product."""
        return _TF32 if self.tensor_cores and self.factors == torch.float32 else 0.0

    def chain(self, terms: int) -> float:
        """The relative error of a running sum, at about three times its typical size."""
        return 0.75 * unit(self.accumulator) * float(min(terms, _LONGEST_CHAIN) ** 0.5) + self.fine

    def drift(self, total: Tensor, energy: Tensor, terms: int) -> Tensor:
        """What a running sum loses when its terms are so alike that they all round the same way."""
        steps = min(terms, _LONGEST_CHAIN)
        spacing = total.abs() * (2 * unit(self.accumulator))
        variance = (energy - total * total / terms).clamp_(min=0) / steps
        return (spacing * spacing / variance).nan_to_num_(0.0).clamp_(max=1) * spacing * (steps / 8)

    def partial_sums(self, roundings: float) -> float:
        """The relative error of storing partial sums this many times."""
        return ROUNDING * unit(self.stored) * float(roundings**0.5)


def split_roundings(terms: int) -> float:
    """How often a product of this depth may be rounded on the way, beyond what any result may be.

    Split-K with 16-bit atomics and a 16-bit accumulator make the same error, and differ only in how often they
    round. This line runs between the two: it admits about 8 splits at a depth of 1,024 and 40 at 32,768.
    """
    return float(terms**0.75) / 300
