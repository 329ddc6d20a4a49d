"""Whether the card's timings can be trusted just now: a canary kernel, and what NVML reports."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from tuner.bench.cards import Card
from tuner.core.gpu import name_matches

CANARY_SIZE = 2048  # of a float16 cuBLAS product: 30 us on an H100

# The power cap alone slows an H100 by up to 20% under load, which is how the card normally runs.
_DRIFT = 1.5
# A rested card repeats the canary's median within 3%, and one timing within 7%.
_CAPPED, _CAPPED_ONCE = 1.04, 1.1
# Dense float16 operations per multiprocessor and cycle. A sound H100 runs the canary at over half of that peak.
_PEAK = {"h100": 4096, "h200": 4096, "a100": 2048}
_LEAST_SHARE_OF_PEAK = 0.25
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "its power brake"}
_NVML_EVERY_S = 0.25


def driver_version() -> str:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return "unknown"


class Health:
    def __init__(self, card: Card, canary_us: Sequence[float]) -> None:
        self._usual_us = self._rested_us = statistics.median(canary_us)
        peak = next((ops for name, ops in _PEAK.items() if name_matches(name, card.gpu.name)), None)
        self._slowest_us = peak and 2e6 * CANARY_SIZE**3 / (peak * card.gpu.sms * card.clock_hz * _LEAST_SHARE_OF_PEAK)
        self._handle = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        self._asked_at = 0.0
        self._reported: str | None = None

    def complaint(self, canary_us: Sequence[float]) -> str | None:
        """What is wrong with timings that were taken beside these timings of the canary."""
        now_us = statistics.median(canary_us)
        if len(canary_us) > 4:
            self._usual_us = min(self._usual_us, now_us)  # the card may have been slow from the start
        if self._slowest_us and now_us > self._slowest_us:
            return f"cuBLAS ran at {_LEAST_SHARE_OF_PEAK * self._slowest_us / now_us:.0%} of the card's peak"
        if now_us > _DRIFT * self._usual_us:
            return f"a fixed kernel ran {now_us / self._usual_us:.1f} times slower than before"
        return self.reported()

    def needs_rest(self, canary_us: Sequence[float]) -> bool:
        """Whether the power cap had lowered the clocks during these timings of the canary."""
        now_us, many = statistics.median(canary_us), len(canary_us) > 4
        if many:
            self._rested_us = min(self._rested_us, now_us)
        return now_us > self._rested_us * (_CAPPED if many else _CAPPED_ONCE)

    def rested(self, canary_us: Sequence[float]) -> None:
        """Timings of the canary alone, after a rest. If they are as slow, more rests would not help."""
        self._rested_us = statistics.median(canary_us)

    def reported(self) -> str | None:
        """What NVML says is wrong."""
        if self._handle and time.monotonic() - self._asked_at > _NVML_EVERY_S:
            self._reported = _ask(_throttling, self._handle) or _ask(_other_processes, self._handle)
            self._asked_at = time.monotonic()
        return self._reported


def _ask(question: Callable[[Any], str | None], handle: Any) -> str | None:
    try:
        return question(handle)
    except pynvml.NVMLError:  # not every card or container answers every question
        return None


def _throttling(handle: Any) -> str | None:
    if pynvml.nvmlDeviceIsMigDeviceHandle(handle):  # slices share their card's clocks
        handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    return next((f"the card was throttled by {cause}" for bit, cause in _THROTTLES.items() if reasons & bit), None)


def _other_processes(handle: Any) -> str | None:
    # Inside a container NVML's process ids are not ours, so count: one busy process is this one. Idle ones do no harm.
    if len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) < 2:
        return None
    samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - 1) * 1e6))
    busy = {sample.pid for sample in samples if sample.smUtil > 0}
    return "another process was using the card" if len(busy) > 1 else None
