"""The sustained timer: graphs replayed without a pause, so that the card settles at its power cap, and their energy.

NVML counts the whole card's energy in millijoules, but moves that count only at intervals. So the load is cut into
windows, each of which ends just after the count has moved. A window gives one time and one mean power.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml
import torch

from tuner.bench.cards import Card
from tuner.bench.deadline import deadline
from tuner.bench.timing.graph import Graph, timed_event

_WARM_UP_S = 1.0
_STILL_WARM_S = 0.1  # an H200's clocks were back to normal 0.08 s after the load
_LEAST_WINDOW_S, _MOST_WINDOW_S = 0.07, 1.0
_BATCH_US, _QUEUED = 4000.0, 2  # replays are queued in batches, and the host stays this many ahead
_POLL_S = 0.0005


@dataclass(frozen=True)
class Reading:
    joules: float
    at: float  # on the host's clock


@dataclass(frozen=True)
class Window:
    """What one call took."""

    us: float
    joules: float | None


def energy_counter(card: Card) -> Any | None:
    """NVML's handle of the card, if it counts the card's energy. It does not for a MIG slice."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        return handle
    return None


class EnergyMeter:
    def __init__(self, card: Card) -> None:
        self._handle = energy_counter(card)
        self.latest: Reading | None = None  # taken when the count last moved
        self.works = self._handle is not None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A thread asks NVML meanwhile, since the card would run dry during a slow answer."""
        self.latest, stop = None, threading.Event()
        thread = threading.Thread(target=self._poll, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _poll(self, stop: threading.Event) -> None:
        before = None
        while self.works and not stop.wait(_POLL_S):
            with suppress(pynvml.NVMLError):
                count = pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
                if before not in (None, count):
                    self.latest = Reading(count / 1e3, time.perf_counter())
                before = count


class SustainedTimer:
    def __init__(self, card: Card, timeout_s: float) -> None:
        self._meter, self._timeout_s = EnergyMeter(card), timeout_s
        self._queued: deque[torch.cuda.Event] = deque()
        self._warm_until = 0.0

    def time(self, graphs: Sequence[Graph], rounds: int) -> list[list[Window]]:
        """`rounds` windows of each graph. They take turns, in an order that is reversed each time."""
        spans: list[list[_Span]] = [[] for _ in graphs]
        with self._meter.watching():
            self._load(graphs[0], _WARM_UP_S)
            for turn in range(rounds):
                for i in range(len(graphs))[:: -1 if turn % 2 else 1]:
                    spans[i].append(self._turn(graphs[i]))
        with deadline(self._timeout_s * _QUEUED):
            torch.cuda.synchronize()
        self._warm_until = time.perf_counter() + _STILL_WARM_S
        return [[span.window() for span in own] for own in spans]

    def cool_down(self) -> None:
        """Waits until the clocks have recovered from the last load."""
        time.sleep(max(0.0, self._warm_until - time.perf_counter()))

    def _turn(self, graph: Graph) -> "_Span":
        """One window in which the clocks follow the change of graph, and one that counts.

        At its cap an H200 slowed by up to 15% for two windows, about every 2 s. That must not hit all of a graph's.
        """
        _, before = self._load(graph, _LEAST_WINDOW_S)
        start = timed_event()
        calls, after = self._load(graph, _LEAST_WINDOW_S)
        watts = (after.joules - before.joules) / (after.at - before.at) if before and after else None
        return _Span(start, timed_event(), calls, watts)

    def _load(self, graph: Graph, seconds: float) -> tuple[int, Reading | None]:
        """Replays the graph for this long, and then until the count moves. Returns the calls made, and that reading."""
        replays, batches = math.ceil(_BATCH_US / graph.rough_us), 0
        end = time.perf_counter() + seconds
        while True:
            with deadline(self._timeout_s * _QUEUED):
                for _ in range(replays):
                    graph()
                self._queued.append(timed_event())
                while len(self._queued) >= _QUEUED:
                    self._queued.popleft().synchronize()
            batches, latest = batches + 1, self._meter.latest
            reading = latest if latest and latest.at >= end else None
            given_up = time.perf_counter() >= end + _MOST_WINDOW_S * self._meter.works
            if batches >= _QUEUED and (reading or given_up):
                return batches * replays * graph.calls, reading


@dataclass(frozen=True)
class _Span:
    """A window whose calls may still be running."""

    start: torch.cuda.Event
    end: torch.cuda.Event
    calls: int
    watts: float | None

    def window(self) -> Window:
        us = float(self.start.elapsed_time(self.end)) * 1e3 / self.calls
        return Window(us, self.watts * us * 1e-6 if self.watts and self.watts > 0 else None)
