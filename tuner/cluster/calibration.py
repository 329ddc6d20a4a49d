"""Cards of one model differ by a few percent, which is more than the best configs do.

So each task's first passing config is timed on every card that the task meets, and trials are scaled to the first card.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from tuner.cluster.placement import Seat
from tuner.core.task import Config, Task

TimeOn = Callable[[Seat, Task, Config], Coroutine[Any, Any, float | None]]


class Calibration:
    def __init__(self, time_on: TimeOn) -> None:
        self._time_on = time_on
        self._standards: dict[Task, tuple[Seat, Config, float]] = {}
        self._timings: dict[tuple[Task, Seat], asyncio.Task[float | None]] = {}

    async def convert(self, task: Task, config: Config, seat: Seat, latency_us: float) -> float:
        """What the task's first card would have measured. A search on one card pays nothing for this."""
        first, standard, trial_us = self._standards.setdefault(task, (seat, config, latency_us))
        if seat == first:
            return latency_us
        timings = [self._timing(task, where, standard) for where in (first, seat)]
        there, here = [timing.result() if timing.done() else await asyncio.shield(timing) for timing in timings]
        return round(latency_us * (there or trial_us) / here, 3) if here else latency_us

    def _timing(self, task: Task, seat: Seat, config: Config) -> asyncio.Task[float | None]:
        if (task, seat) not in self._timings:
            self._timings[task, seat] = asyncio.create_task(self._time_on(seat, task, config))
        return self._timings[task, seat]
