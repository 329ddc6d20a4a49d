"""Telling a difference in time from noise."""

import math
from collections.abc import Sequence
from statistics import mean, median, stdev

TIE = 1.02  # two times this close are a tie, however narrow their intervals
# Sustained windows are not normally distributed. With Student's interval for eight of an H100's, a config lost to an
# equal one once in 140 races. The quantile is the two-sided 95% one for this many samples, and is smaller for more.
_LEAST_FOR_STUDENT, _STUDENT_T = 12, 2.201


def average(samples: Sequence[float], timing: str) -> float:
    """The median of a regime's timings or energies, or under sustained load their mean.

    At its power cap a card alternates between fast and slow periods, and a program runs in both. On an H100, a product
    that took 201.1 us in a long loop had windows with a mean of 200.7 us and a median of 194.3.
    """
    return mean(samples) if timing == "sustained" else median(samples)


def interval(samples: Sequence[float], timing: str) -> tuple[float, float]:
    """A 95% interval for `average`. With few samples it is their range."""
    ordered = sorted(samples)
    if timing != "sustained":
        skip = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered)) - 0.5))  # by order statistics
        return ordered[skip], ordered[-1 - skip]
    if len(ordered) < _LEAST_FOR_STUDENT:
        return ordered[0], ordered[-1]
    centre, margin = mean(ordered), _STUDENT_T * stdev(ordered) / math.sqrt(len(ordered))
    return max(centre - margin, ordered[0]), min(centre + margin, ordered[-1])


def beyond_noise(slow: float, slow_span: tuple[float, float], fast: float, fast_span: tuple[float, float]) -> bool:
    """Whether the first average is truly the greater. Each comes with its 95% interval."""
    return slow > TIE * fast and slow_span[0] > fast_span[1]
