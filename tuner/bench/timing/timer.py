"""Timing calls: on the card's own clock with L2 cold and the launch left out, or on the host for the interpreter."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from tuner.backends.torch_cuda import spin
from tuner.bench.cards import Card

Call = Callable[[], object]

# How far the card is kept behind the host. It follows the host, whose launches take up to 600 us beside the compilers.
_LEAST_HEAD_START_S, _MOST_HEAD_START_S = 100e-6, 1e-3
_RETRIES = (1, 4, 16)  # times the head start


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
        self._head_start_s = 2 * _LEAST_HEAD_START_S

    def time(self, calls: Sequence[Call], restore: Call) -> list[float]:
        """One timing of each call, in microseconds."""
        timings, late = [0.0] * len(calls), list(range(len(calls)))
        stream, head_start_s = torch.cuda.current_stream(), self._head_start_s
        for factor in _RETRIES:
            queued, late, held_until = late, [], 0.0
            for i in queued:
                start, end = _events(i)
                restore()
                # Earlier spins still count, so a batch waits for one head start and not for one each.
                now = time.perf_counter()
                spin(int((now + factor * head_start_s - max(now, held_until)) * self._clock_hz))
                held_until = now + factor * head_start_s
                torch.sum(self._filler, 0, out=self._sum)
                start.record(stream)
                calls[i]()
                end.record(stream)
                if start.query():  # type: ignore[no-untyped-call]
                    late.append(i)  # the card got there first, so the timing may include host work
            torch.cuda.synchronize()
            for i in queued:
                start, end = _events(i)
                timings[i] = start.elapsed_time(end) * 1e3
            self._head_start_s *= 1.2 if late else 0.995
            self._head_start_s = min(max(self._head_start_s, _LEAST_HEAD_START_S), _MOST_HEAD_START_S)
            if not late:
                break
        return timings  # a host function that waits for the card is always late, and its wait is part of its time


@cache
def _events(position: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
