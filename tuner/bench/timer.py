"""Timing calls: on the card's own clock with L2 cold and the launch left out, or on the host for the interpreter."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from tuner.backends.torch_cuda import spin
from tuner.bench.cards import Card

Call = Callable[[], object]

# How long the stream is held while the host queues a call. A launch takes 15 to 60 us; slower hosts get the next step.
_HEAD_STARTS_S = (100e-6, 800e-6, 6400e-6)


class HostTimer:
    def time(self, calls: Sequence[Call], restore: Call) -> list[float]:
        timings = []
        for call in calls:
            restore()
            start = time.perf_counter()
            call()
            timings.append((time.perf_counter() - start) * 1e6)
        return timings


class ColdTimer:
    def __init__(self, card: Card) -> None:
        self._clock_hz = card.clock_hz
        # It is read, not written: dirty lines would be written back on the next kernel's time.
        self._filler = torch.ones(card.l2_bytes * 5 // 2 // 4, device="cuda")
        self._sum = self._filler.sum()

    def time(self, calls: Sequence[Call], restore: Call) -> list[float]:
        """One timing of each call, in microseconds."""
        timings, late = [0.0] * len(calls), list(range(len(calls)))
        for head_start in _HEAD_STARTS_S:
            queued, late = late, []
            for i in queued:
                start, end = _events(i)
                restore()
                spin(int(head_start * self._clock_hz))
                torch.sum(self._filler, 0, out=self._sum)
                start.record()
                calls[i]()
                end.record()
                if start.query():  # the card got there first, so the timing may include the host's work
                    late.append(i)
            torch.cuda.synchronize()
            for i in queued:
                start, end = _events(i)
                timings[i] = start.elapsed_time(end) * 1e3
            if not late:
                break
        return timings  # a host function that waits for the card is always late, and its wait is part of its time


@cache
def _events(position: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
