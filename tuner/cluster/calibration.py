"""Makes timings from different cards comparable.

Cards of one model differ by a few percent, which is more than the best configs do. So each task's first passing config
is timed on every card that runs the task, and trials are scaled to the first of those cards.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from tuner.cluster.placement import Device
from tuner.core.task import Config, Task

TimeOn = Callable[[Device, Task, Config], Coroutine[Any, Any, float | None]]


class Calibration:
    def __init__(self, time_on: TimeOn) -> None:
        self._time_on = time_on
        self._references: dict[Task, tuple[Device, Config, float]] = {}
        self._timings: dict[tuple[Task, Device], asyncio.Task[float | None]] = {}

    async def convert(self, task: Task, config: Config, device: Device, latency_us: float) -> float:
        """What the task's first card would have measured. A search on one card pays nothing for this."""
        first, reference, trial_us = self._references.setdefault(task, (device, config, latency_us))
        if device == first:
            return latency_us
        timings = [self._timing(task, where, reference) for where in (first, device)]
        there, here = [timing.result() if timing.done() else await asyncio.shield(timing) for timing in timings]
        return round(latency_us * (there or trial_us) / here, 3) if here else latency_us

    def _timing(self, task: Task, device: Device, config: Config) -> asyncio.Task[float | None]:
        if (task, device) not in self._timings:
            self._timings[task, device] = asyncio.create_task(self._time_on(device, task, config))
        return self._timings[task, device]
