"""Telling a difference in time from noise."""

import math
from collections.abc import Sequence

TIE = 1.02  # two times this close are a tie, however narrow their intervals


def interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median, from order statistics. With under eight samples it is their range."""
    ordered = sorted(samples)
    skip = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered)) - 0.5))
    return ordered[skip], ordered[-1 - skip]


def beyond_noise(slow: float, slow_span: tuple[float, float], fast: float, fast_span: tuple[float, float]) -> bool:
    """Whether the first median is truly the greater. Each comes with its 95% interval."""
    return slow > TIE * fast and slow_span[0] > fast_span[1]
