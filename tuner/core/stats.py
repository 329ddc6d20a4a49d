"""Telling a difference in time from noise."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

TIE = 1.02  # two times this close are a tie, however narrow their intervals
_FEW_SAMPLES, _STUDENT_T = 8, 2.365  # the two-sided 95% quantile for that many samples; it is smaller for more


def average(samples: Sequence[float], timing: str) -> float:
    """The median of a regime's timings or energies, or under sustained load their mean.

    At its power cap a card alternates between fast and slow periods, and a program runs in both. On an H100, a product
    that took 201.1 us in a long loop had windows with a mean of 200.7 us and a median of 194.3.
    """
    return fmean(samples) if timing == "sustained" else median(samples)


def interval(samples: Sequence[float], timing: str) -> tuple[float, float]:
    """A 95% interval for `average`. With under eight samples it is their range."""
    ordered = sorted(samples)
    if timing == "sustained" and len(ordered) >= _FEW_SAMPLES:
        mean, margin = fmean(ordered), _STUDENT_T * stdev(ordered) / math.sqrt(len(ordered))
        return max(mean - margin, ordered[0]), min(mean + margin, ordered[-1])
    skip = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered)) - 0.5))
    return ordered[skip], ordered[-1 - skip]


def beyond_noise(slow: float, slow_span: tuple[float, float], fast: float, fast_span: tuple[float, float]) -> bool:
    """Whether the first average is truly the greater. Each comes with its 95% interval."""
    return slow > TIE * fast and slow_span[0] > fast_span[1]
