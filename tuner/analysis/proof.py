"""What the traces of a program say: which pins win in it, and how its GPU time changes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from tuner.capture.proof.trace import Window
from tuner.core.task import Config, Shape

_FEWEST_SAMPLES = 2  # of each config
_LEAST_STEADY_S = 0.1  # of traces after the warm-up; less is only the end of the program's last step
_CLIPPED = 95  # percentile; a longer launch was held up by something else
_CLEAR_GAIN = 1.1  # in the search, which keeps a pin that the program launches too seldom to judge
_BETWEEN_RUNS = 0.01  # of a time, added to the interval of a graph's launch, whose two configs may run in two processes
# Of the pinned launches' time, added to the totals' interval. The trace does not show what a pin does to the kernels
# after it. On an H200, separate profiles of three programs were 0.1 to 0.2% of the GPU time away from the totals.
_SIDE_EFFECTS = 0.01
_LIBRARIES = {
    "NCCL": "nccl",
    "attention kernels": "flash|fmha|sdpa",
    "cuDNN": "cudnn|fprop|dgrad|wgrad|convolve|nchwToNhwc|nhwcToNchw",
    "cuBLAS": "gemm|gemv|nvjet|cublas|cutlass",
    "copies": "^Mem(cpy|set)",
    "torch's own kernels": "at::|at_cuda",
    "other kernels": "",
}


@dataclass(frozen=True)
class Change:
    """Microseconds with the authors' configs and with the pins."""

    before_us: float
    after_us: float
    margin_us: float  # half the 95% interval of their difference

    @property
    def saved_us(self) -> float:
        return self.before_us - self.after_us

    @property
    def saved(self) -> tuple[float, float, float]:
        """As a share of the time before, and then its interval."""
        before = self.before_us or math.inf
        low, high = ((self.saved_us + sign * self.margin_us) / before for sign in (-1, 1))
        return self.saved_us / before, low, min(high, 1.0)


@dataclass(frozen=True)
class PinVerdict:
    """A pin that differs from its author's config."""

    kernel: str
    shape: Shape
    config: Config
    authors: Config
    search_gain: float  # the author's time over the pin's, in the search
    outcome: Literal["proven", "unproven", "dropped"] = "unproven"
    launches: int = 0  # in the windows that the totals cover
    time: Change | None = None  # of one launch

    @property
    def saved_us(self) -> float:
        return self.launches * self.time.saved_us if self.time and self.outcome != "dropped" else 0.0


@dataclass(frozen=True)
class Proof:
    pins: list[PinVerdict]  # those that save the most first
    gpu_time: Change | None = None  # of all that ran in the traced windows
    triton_time: Change | None = None
    untunable: dict[str, float] | None = None  # each library's share of the GPU time before
    busy: float | None = None  # the share of the host's clock for which the card had work
    warm_up: bool = False  # the program hardly got past it, so the totals include it


def needs_second_run(windows: Iterable[Window]) -> bool:
    """Whether a CUDA graph replays a compared launch, which has the same config each time."""
    return any(in_graph for window in windows for _, _, in_graph, _ in window.samples)


def prove(pins: Mapping[str, PinVerdict], windows: Sequence[Window], may_drop: bool = True) -> Proof:
    """`pins` are named as the windows name them. With no trace at all, every pin stays as the search left it."""
    if not (traced := [window for window in windows if window.traced]):
        return Proof(list(pins.values()))
    steady = [window for window in traced if not window.warm_up]
    too_short = sum(window.seconds for window in steady) < _LEAST_STEADY_S
    counted = traced if too_short else steady
    seen: dict[str, list[float]] = defaultdict(list)
    for pin, _, _, times in (sample for window in counted for sample in window.samples):
        seen[pin] += times
    changes = _changes(traced)
    judged = {name: _judged(pin, changes.get(name), len(seen[name]), may_drop) for name, pin in pins.items()}
    before = sum(window.triton_us for window in counted)
    before += sum(len(own) * changes[name].before_us if name in changes else sum(own) for name, own in seen.items())
    kept = [(pin.launches, pin.time) for pin in judged.values() if pin.time and pin.outcome != "dropped"]
    saved, margin = sum(n * time.saved_us for n, time in kept), math.hypot(*(n * time.margin_us for n, time in kept))
    margin += _SIDE_EFFECTS * sum(n * time.before_us for n, time in kept)
    others = _by_library(counted)
    total = before + sum(others.values())
    return Proof(
        sorted(judged.values(), key=lambda pin: (-pin.saved_us, pin.outcome == "dropped")),
        Change(total, total - saved, margin),
        Change(before, before - saved, margin),
        {name: us / total for name, us in others.most_common() if us},
        _busy(total / sum(window.launches for window in counted), windows),
        too_short,
    )


def _changes(windows: Iterable[Window]) -> dict[str, Change]:
    """Of one launch of each pin. Launches in graphs and outside are not mixed: the more numerous count."""
    samples: dict[tuple[str, bool], tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for pin, pinned, in_graph, times in (sample for window in windows for sample in window.samples):
        samples[pin, in_graph][pinned].extend(times)
    enough = [(key, pair) for key, pair in samples.items() if min(map(len, pair)) >= _FEWEST_SAMPLES]
    enough.sort(key=lambda item: sum(map(len, item[1])))
    return {pin: _change(*pair, _BETWEEN_RUNS * in_graph) for (pin, in_graph), pair in enough}


def _change(authors: Sequence[float], pinned: Sequence[float], drift: float) -> Change:
    """The two means, with Welch's interval. Totals need means, as one shape's launches differ with their place."""
    limit = np.percentile([*authors, *pinned], _CLIPPED)
    series = [np.minimum(times, limit) for times in (authors, pinned)]
    before, after = (float(times.mean()) for times in series)
    variances = [float(times.var(ddof=1)) / len(times) for times in series]
    spread = sum(variance**2 / (len(times) - 1) for variance, times in zip(variances, series, strict=True))
    margin = stdtrit(sum(variances) ** 2 / spread, 0.975) * math.sqrt(sum(variances)) if spread else 0.0
    return Change(before, after, float(margin) + drift * before)


def _judged(pin: PinVerdict, time: Change | None, launches: int, may_drop: bool) -> PinVerdict:
    pin = replace(pin, time=time, launches=launches)
    if time and time.saved[1] > 0:
        return replace(pin, outcome="proven")
    possible = time is None or (time.saved_us > 0 and time.saved[2] >= 1 - 1 / _CLEAR_GAIN)
    return pin if not may_drop or (possible and pin.search_gain >= _CLEAR_GAIN) else replace(pin, outcome="dropped")


def _by_library(windows: Iterable[Window]) -> Counter[str]:
    found: Counter[str] = Counter()
    for name, us in (item for window in windows for item in window.others_us.items()):
        found[next(library for library, pattern in _LIBRARIES.items() if re.search(pattern, name))] += us  # type: ignore[assignment]
    return found


def _busy(us_per_launch: float, windows: Iterable[Window]) -> float | None:
    """Tracing slows the host, so the rate of launches is taken from the windows between the traces."""
    quiet = [window for window in windows if not window.traced and not window.warm_up]
    if not quiet:
        return None
    return min(1.0, us_per_launch * sum(each.launches for each in quiet) / (1e6 * sum(each.seconds for each in quiet)))
