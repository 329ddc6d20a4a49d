"""Timing one launch inside a running program, well enough to rank its kernels."""

import time
from collections.abc import Callable
from typing import Any

import torch
from triton import knobs

from tuner.backends.launch_hooks import thread
from tuner.backends.torch_cuda import spin

_SPIN_CYCLES = 1_000_000  # for which the stream waits while the host queues the launch
_SLOWEST_HOST_US = 5000.0  # a launch that took the host longer was compiling or tuning


def timed(launch: Callable[[], Any], on_card: bool, by_triton: bool) -> tuple[Any, float | None]:
    """What the launch returns, and its microseconds if they are known."""
    if not on_card:
        began = time.perf_counter()
        return launch(), (time.perf_counter() - began) * 1e6
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]

    def begin(_: object = None) -> None:
        if thread.inside and not thread.benchmarking:
            spin(_SPIN_CYCLES)
            start.record()

    begin()
    # Triton calls this once it has compiled and tuned, so that even a first launch is timed.
    hooks = knobs.runtime.launch_enter_hook
    chained = by_triton and hasattr(hooks, "add")  # a profiler may have put a function of its own there
    if chained:
        hooks.add(begin)
    try:
        result = launch()
    finally:
        if chained:
            hooks.remove(begin)
    end.record()
    late = start.query()  # type: ignore[no-untyped-call]
    end.synchronize()
    elapsed = start.elapsed_time(end) * 1e3
    return result, None if late and elapsed > _SLOWEST_HOST_US else elapsed
