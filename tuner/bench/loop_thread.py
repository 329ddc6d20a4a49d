"""An event loop in a thread of its own, which talks to workers while the caller's thread runs the sampler."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

# A card would otherwise wait up to 5 ms for each trial while the sampler holds the interpreter lock.
_SWITCH_INTERVAL_S = 0.0002


class LoopThread:
    """Python switches threads more often for as long as any of these is open."""

    _lock = threading.Lock()
    _earlier_intervals: ClassVar[list[float]] = []  # one for each open loop; the first is the caller's own

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda *_: None)  # a failure reaches its caller, if that still waits
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        with self._lock:
            self._earlier_intervals.append(sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_INTERVAL_S)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Cancels whatever still runs."""
        with self._lock:
            # Python rounds down to whole microseconds, so the exact value could come back one less.
            sys.setswitchinterval(self._earlier_intervals.pop() + 1e-7)
        self.submit(_cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_all() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
