"""Lists what the card ran, through torch's profiler, and follows CUDA graphs. The interpreter has a stand-in.

A marker is an empty kernel that is queued like any other, so the kernels between two markers are those of one launch.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any

import torch

from tuner.backends.launch_hooks import hide_from_dynamo
from tuner.backends.torch_cuda import spin

# A kernel's or a copy's name, which is None for a marker; its microseconds; and its device and stream.
Activity = tuple[str | None, float, tuple[int, int]]
_MARKER = "spin_kernel"
_MARGIN_S = 0.005  # the profiler drops what its clock places outside the session
_ONE_STREAM = 0, 0


class CardTracer:
    """The profiler must stop on the thread that started it, and programs launch from several. So it has its own."""

    def __init__(self) -> None:
        os.environ.setdefault("TEARDOWN_CUPTI", "0")  # CUDA graphs crash if CUPTI is started again
        self._devices: set[int] = set()
        self._profile: Any = None
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()  # an executor's would end before exit handlers run

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def mark(self) -> None:
        self._devices.add(torch.cuda.current_device())
        spin(1)

    def synchronize(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)

    def start(self) -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("the program runs torch's profiler itself")
        make = functools.partial(torch.autograd.profiler.profile, use_device="cuda", use_cpu=False, use_kineto=True)
        if self._profile is None and threading.current_thread() is threading.main_thread():
            with make():  # Kineto prints an error if a process's first session is on any other thread
                pass
        self._profile = make()
        self._on_own_thread(self._profile.__enter__)
        time.sleep(_MARGIN_S)

    def stop(self) -> list[Activity]:
        """In the order of their launches. The kernels of one replayed graph share a correlation id."""
        self.synchronize()
        time.sleep(_MARGIN_S)
        self._on_own_thread(lambda: self._profile.__exit__(None, None, None))
        events = [
            event
            for event in self._profile.kineto_results.events()
            if event.device_type().name == "CUDA" and not event.is_user_annotation()
        ]
        events.sort(key=lambda event: (event.correlation_id(), event.start_ns()))
        return [
            (
                None if _MARKER in e.name() else e.name(),
                e.duration_ns() / 1e3,
                (e.device_index(), e.device_resource_id()),
            )
            for e in events
        ]

    def _on_own_thread(self, function: Callable[[], Any]) -> None:
        device, done = torch.cuda.current_device(), Future[Any]()
        self._work.put((lambda: (torch.cuda.set_device(device), function()), done))  # type: ignore[func-returns-value]
        done.result()

    def _serve(self) -> None:
        while True:
            function, done = self._work.get()
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)


class InterpreterTracer:
    """The host's time between a launch's two markers stands for its kernel. Nothing else is seen."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def capturing(self) -> bool:
        return False

    def mark(self) -> None:
        self._times.append(time.perf_counter())

    def synchronize(self) -> None:
        pass

    def start(self) -> None:
        self._times = []

    def stop(self) -> list[Activity]:
        marker: Activity = None, 0.0, _ONE_STREAM
        pairs = zip(self._times[:-2:2], self._times[1:-2:2], strict=False)  # the last two only end the trace
        kernels = [("interpreter", (end - start) * 1e6, _ONE_STREAM) for start, end in pairs]
        return [*(each for kernel in kernels for each in (marker, kernel, marker)), marker, marker]


def follow_graphs(
    graph_class: Any,
    begin: Callable[[Any], None],
    end: Callable[[], None],
    replay: Callable[[Any], AbstractContextManager[None]],
) -> None:
    """Tells the three functions about every `torch.cuda.CUDAGraph` that is captured or replayed from now on."""
    originals = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        begin(graph)
        return originals[0](graph, *args, **kwargs)

    def capture_end(graph: Any, /) -> Any:
        try:
            return originals[1](graph)
        finally:
            end()

    def replayed(graph: Any, /) -> Any:
        with replay(graph):
            return originals[2](graph)

    for hook, original in zip((capture_begin, capture_end, replayed), originals, strict=True):
        hide_from_dynamo(hook)
        setattr(graph_class, original.__name__, functools.wraps(original)(hook))
