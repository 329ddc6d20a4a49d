"""Calls as CUDA graphs, and the warm timer, which replays them with their operands in L2."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch

from tuner.backends.torch_cuda import spin
from tuner.bench.cards import Card
from tuner.bench.timing.timer import Call, ColdTimer
from tuner.core.errors import summary

# A replay costs the card a few microseconds of its own, so a graph holds enough calls to last this long.
_GRAPH_US, _MOST_CALLS = 400.0, 64
_HEAD_STARTS_S = (200e-6, 1e-3, 8e-3)  # how far the card is kept behind the host, in each attempt
_NOT_CAPTURABLE = "it cannot be replayed in a CUDA graph, as this --timing needs"


class NotCapturable(Exception):
    """The call waits for the card, or does something else that a CUDA graph cannot hold."""


@dataclass(frozen=True)
class Graph:
    """Calling it queues `calls` calls, which take about `rough_us` together."""

    replay: Call
    calls: int
    rough_us: float

    def __call__(self) -> None:
        self.replay()


class GraphRecorder:
    """Its graphs share their memory, since no two run at once and none keeps a result."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._first = self._capture(lambda: torch.zeros(1, device="cuda"), 1)  # a pool ends with its last graph

    def record(self, call: Call, rough_us: float) -> Graph:
        calls = min(max(round(_GRAPH_US / max(rough_us, 1.0)), 1), _MOST_CALLS)
        return Graph(self._capture(call, calls).replay, calls, calls * max(rough_us, 1.0))

    def _capture(self, call: Call, times: int) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also empty the allocator's cache, which takes longer than a trial."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            call()  # libraries make a workspace for each stream
            torch.cuda.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                with _no_waiting():
                    for _ in range(times):
                        call()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise NotCapturable(f"{_NOT_CAPTURABLE}: {summary(error)}") from None
            finally:
                _end_capture(graph)
        return graph


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Makes torch raise before it waits for the card. The wait itself would break the capture."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError("called torch.cuda.synchronize")

    synchronize, torch.cuda.synchronize = torch.cuda.synchronize, refuse
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.synchronize = synchronize
        torch.cuda.set_sync_debug_mode("default")


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    """After a broken capture torch's allocator and random generator are unusable, so the worker ends."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty graph
            graph.capture_end()
    except RuntimeError:
        print(_NOT_CAPTURABLE, file=sys.stderr, flush=True)
        os._exit(1)


def timed_event() -> torch.cuda.Event:
    """Recorded now, on the current stream."""
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


class WarmTimer:
    def __init__(self, card: Card, cold: ColdTimer) -> None:
        self._clock_hz, self._cold = card.clock_hz, cold

    def time(self, calls: Sequence[Call], restore: Call) -> list[float]:
        """Microseconds for one of each graph's calls. The canary is no graph, and is timed cold as it always is."""
        return [self._replay(c) if isinstance(c, Graph) else self._cold.time([c], restore)[0] for c in calls]

    def _replay(self, graph: Graph) -> float:
        for head_start_s in _HEAD_STARTS_S:
            spin(int(head_start_s * self._clock_hz))
            graph()  # brings the operands into L2
            start = timed_event()
            graph()
            end = timed_event()
            late = start.query()  # type: ignore[no-untyped-call]
            end.synchronize()
            if not late:
                break
        return float(start.elapsed_time(end)) * 1e3 / graph.calls
