"""A section's headline figures."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from tuner.analysis.report import Section
from tuner.core.text import ratio_text

from .shapes import ceilings, rival_names

_RATES = {"tflops": ("TFLOP/s", "compute"), "gbps": ("GB/s", "memory")}
_NEAR = 0.5


class Tile(NamedTuple):
    value: str
    label: str
    detail: str


def tiles(section: Section, shapes: Sequence[dict[str, Any]], rejected: int) -> list[Tile]:
    count, failed = len(shapes), sum(result.status == "failed" for result in section.results)
    trials = sum(result.trials for result in section.results)
    outcome = f"{failed:,} with no winner" if failed else "each with a winner" if count > 1 else "with a winner"
    return [
        *_speedups(section, shapes),
        *_peak(section, shapes),
        Tile(f"{count:,}", "shape" + "s" * (count != 1), outcome),
        Tile(f"{trials:,}", "trial" + "s" * (trials != 1), f"{rejected:,} rejected"),
    ]


def _speedups(section: Section, shapes: Sequence[dict[str, Any]]) -> Iterator[Tile]:
    for rival, name in rival_names(section.results).items():
        if ratios := [ratio for shape in shapes if (ratio := shape["speedups"].get(rival, [0])[0])]:
            span = f"geomean of {ratio_text(min(ratios))} to {ratio_text(max(ratios))}" if ratios[1:] else ""
            yield Tile(ratio_text(geometric_mean(ratios)), f"over {name}", span)


def _peak(section: Section, shapes: Sequence[dict[str, Any]]) -> Iterator[Tile]:
    """TFLOP/s for a kernel that comes near that ceiling, else whichever rate comes nearest to its own."""
    peaks = [
        (best / ceiling, best, key)
        for key, ceiling in ceilings(section.results).items()
        if (best := max(shape[key] or 0 for shape in shapes))
    ]
    if peaks:
        share, best, key = peaks[0] if peaks[0][0] > _NEAR else max(peaks)
        unit, bound = _RATES[key]
        yield Tile(f"{best:,.{0 if best >= 10 else 2}f}", f"{unit} at best", f"{share:.0%} of the {bound} ceiling")
