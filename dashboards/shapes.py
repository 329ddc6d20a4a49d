"""Each shape's figures: speed-ups, throughput and progress."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from tuner.analysis.report import Section
from tuner.core.measurement import Trial
from tuner.core.result import Result, baseline_of
from tuner.core.task import text_of

from .labels import Labels


def shape_data(section: Section, labels: Labels) -> list[dict[str, Any]]:
    # With no default or baseline to beat, the typical config shows what tuning is worth.
    unrivalled = not any(result.default_us or result.baseline_us for result in section.results)
    return [
        {
            "label": labels.of(result.task),
            "config": text_of(result.config or {}, " "),
            "us": result.latency_us,
            "speedups": _speedups(result, section.trials.get(result.task, []) if unrivalled else []),
            "tflops": _rate(result.flops, result.latency_us, 1e6),
            "gbps": _rate(result.traffic_bytes, result.latency_us, 1e3),
            "intensity": _rate(result.flops, result.traffic_bytes, 1),
            "bytes": result.traffic_bytes,
            "trials": result.trials,
            "curve": result.curve,
        }
        for result in section.results
    ]


def rival_names(results: Sequence[Result]) -> dict[str, str]:
    """By their keys in a shape's `speedups`."""
    return {"default": "the default", "baseline": baseline_of(results), "median": "the median config"}


def ceilings(results: Sequence[Result]) -> dict[str, float]:
    """Each search measures the card anew."""
    measured = {key: [r.ceilings[key] for r in results if r.ceilings.get(key)] for key in ("tflops", "gbps")}
    return {key: median(values) for key, values in measured.items() if values}


def _speedups(result: Result, trials: Sequence[Trial]) -> dict[str, tuple[float, float, float]]:
    """Over each rival: the ratio of the times, and the least and the most that their intervals allow."""
    if not (ours := result.latency_us):
        return {}
    timed = [trial.measurement.latency_us for trial in trials if trial.measurement.latency_us]
    rivals = {"default": result.default_us, "baseline": result.baseline_us, "median": median(timed) if timed else None}
    our_low, our_high = result.intervals.get("latency_us", (ours, ours))
    found = {}
    for name, theirs in rivals.items():
        if theirs:
            low, high = result.intervals.get(f"{name}_us", (theirs, theirs))
            if (theirs, low, high) == (ours, our_low, our_high):  # the default won, and these are its own timings
                found[name] = 1.0, 1.0, 1.0
                continue
            found[name] = round(theirs / ours, 4), round(low / our_high, 4), round(high / (our_low or ours), 4)
    return found


def _rate(amount: float | None, per: float | None, scale: float) -> float | None:
    return float(f"{amount / per / scale:.4g}") if amount and per else None
