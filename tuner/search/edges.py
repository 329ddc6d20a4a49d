"""Where a winner lies on the edge of its space, and which values would extend the space there."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from tuner.core.domain import Domain
from tuner.core.explanation import Edge
from tuner.core.measurement import Trial
from tuner.core.task import Config

_SUGGESTED = 2
# What Triton's launch options can be on any card.
_LIMITS = {"num_warps": (1, 32), "num_ctas": (1, 8), "maxnreg": (24, 255)}


def edges(domain: Domain, winner: Config, ranked: Sequence[Trial]) -> list[Edge]:
    """`ranked` has the trials that passed, fastest first. An edge that the rules or the card set is left out."""
    found = []
    for name, listed in domain.values.items():
        sizes: list[Any] = sorted(value for value in listed if type(value) in (int, float))
        # 0, 1, 2 and so on are taken for a flag or for names of variants, which have no order.
        if len(sizes) < 2 or sizes == list(range(len(sizes))) or winner.get(name) not in (sizes[0], sizes[-1]):
            continue
        largest = winner[name] == sizes[-1]
        low, high = _LIMITS.get(name, (0, float("inf")))
        beyond = [value for value in _continued(sizes if largest else sizes[::-1]) if value and low <= value <= high]
        if add := list(takewhile(lambda value: domain.would_allow(winner | {name: value}), beyond)):  # noqa: B023
            found.append(Edge(name, "largest" if largest else "smallest", add, _gain(name, winner, ranked)))
    return found


def _continued(sizes: Sequence[Any]) -> list[Any]:
    """The values after the last: in the same ratio for powers of two and for fractions, or else in the same steps."""
    before, last = sizes[-2:]
    steps = range(1, _SUGGESTED + 1)
    if all(isinstance(size, int) and size.bit_count() == 1 for size in sizes):
        return [last << step if last > before else last >> step for step in steps]
    if isinstance(last, float) and before > 0:
        return [float(f"{last * (last / before) ** step:.4g}") for step in steps]
    return [last + step * (last - before) for step in steps]


def _gain(name: str, winner: Config, ranked: Sequence[Trial]) -> float | None:
    own, other = (
        next((trial.measurement.latency_us for trial in ranked if (trial.config.get(name) == winner[name]) is same), 0)
        for same in (True, False)
    )
    return round(other / own, 3) if own and other else None
