"""Whether an exported entry has lost ground since it was tuned, once the speed of the card is allowed for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tuner.core.result import Result

# The share by which an entry may be slower, unless the user says. The interpreter's times follow the machine's load.
_TOLERANCE, _INTERPRETER_TOLERANCE = 0.10, 0.50


@dataclass(frozen=True)
class Trend:
    """An entry's time now, against its time in the file."""

    recorded_us: float
    expected_us: float  # what the recorded time comes to on this card
    scaled_by: str  # `the probes`, or the baseline's name
    slowdown: float  # the time now, over the expected one
    regressed: bool


def recorded_time(value: Any) -> float | None:
    """A time from a config file, which may have been edited."""
    return float(value) if type(value) in (int, float) and 1e-9 < value < 1e18 else None


def recorded_interval(notes: Mapping[str, Any]) -> tuple[float, float] | None:
    latency, span = recorded_time(notes.get("latency_us")), notes.get("interval_us")
    low, high = map(recorded_time, span) if isinstance(span, list) and len(span) == 2 else (None, None)
    return (low, high) if low and high and latency and low <= latency <= high else None


def trend(notes: Mapping[str, Any], now: Result, tolerance: float | None, same_model: bool) -> Trend | None:
    """None if the entry's `notes` lack its time, or the time of anything that ran beside it both then and now."""
    recorded, before = recorded_time(notes.get("latency_us")), notes.get("probes_us")
    if not (recorded and now.latency_us):
        return None
    before = before if isinstance(before, dict) else {}
    times = {name: (then, us) for name, us in now.probes_us.items() if (then := recorded_time(before.get(name)))}
    scaled_by = "the probes"
    # The baseline comes second, since it may be a Triton kernel that the same upgrade has slowed.
    if not times and now.baseline_us and (then := recorded_time(notes.get("baseline_us"))):
        times, scaled_by = {"baseline": (then, now.baseline_us)}, now.baseline_label
    if not times:
        return None
    expected = _expected(recorded, times)
    if not same_model:  # a kernel that waits on latency gains nothing from a wider card
        expected = max(expected, recorded)
    if tolerance is None:
        tolerance = _INTERPRETER_TOLERANCE if now.timing == "interpreter" else _TOLERANCE
    slowdown, highest = now.latency_us / expected, (recorded_interval(notes) or (recorded,))[-1] * expected / recorded
    apart = now.intervals.get("latency_us", (now.latency_us,))[0] > highest
    regressed = slowdown > 1 + tolerance and apart and not now.warning
    return Trend(recorded, round(expected, 3), scaled_by, round(slowdown, 4), regressed)


def _expected(recorded: float, times: dict[str, tuple[float, float]]) -> float:
    """Every time includes that of an empty kernel. The rest may grow as much as the probe that slowed most."""
    empty_then, empty_now = times.get("empty", (0.0, 0.0))
    ratios = [(us - empty_now) / (then - empty_then) for then, us in times.values() if then > empty_then]
    return empty_now + max(recorded - empty_then, 0.0) * max([ratio for ratio in ratios if ratio > 0], default=1.0)
