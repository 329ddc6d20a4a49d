"""The processes of one command on one card, and the thread that feeds them."""

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from tuner.bench.builds import Builds
from tuner.bench.cards import Card
from tuner.bench.head_start import HeadStart
from tuner.bench.workers import Nursery, Worker, WorkerDied
from tuner.core.errors import TunerError

T = TypeVar("T")

_MAX_COMPILERS = 64
_COMPILER_NICENESS = 10  # feeding the card comes first


def default_timeout(card: Card) -> float:
    """Seconds for one run of one config."""
    return 60.0 if card.index is None else 10.0


class Workshop:
    def __init__(
        self, card: Card, timeout_s: float | None = None, seed: int = 0, early: HeadStart | None = None
    ) -> None:
        self.card = card
        self.on_card = card.index is not None
        self.timeout_s = timeout_s or default_timeout(card)
        self._nursery = (early and early.take(not self.on_card)) or Nursery(interpret=not self.on_card)
        self.measurer = Worker(self._nursery, "tuner.bench.measurer:Measurer", card, self.timeout_s, seed)
        self._describer = Worker(self._nursery, "tuner.bench.describer:Describer", card)
        # Two cores are left for the sampler and the measuring process.
        count = min(max(1, len(os.sched_getaffinity(0)) - 2), _MAX_COMPILERS)
        self._planner, *self.compilers = (
            Worker(self._nursery, "tuner.bench.compiler:Compiler", card, niceness)
            for niceness in [0] + [_COMPILER_NICENESS] * count
        )
        self.builds = Builds(self._planner, self.compilers)
        # The card would otherwise wait up to 5 ms for each trial while the sampler holds the interpreter lock.
        sys.setswitchinterval(0.0002)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda *_: None)  # a failure reaches its caller; one with none is moot
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.started = self.submit(self._start())

    async def _start(self) -> str | None:
        try:
            return await self.measurer.call("start")  # type: ignore[no-any-return]
        except WorkerDied as death:
            raise TunerError(f"cannot measure on {self.card.gpu.name}: {death}") from None

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def ask(self, question: str, target: str, *args: Any) -> Any:
        """Calls a method of the Describer, and waits."""
        try:
            return self.submit(self._describer.call(question, target, *args)).result()
        except WorkerDied as death:
            raise TunerError(f"cannot load {target}: {death}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.submit(_cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._nursery.close()
        for worker in (self.measurer, self._describer, self._planner, *self.compilers):
            worker.close()


async def _cancel_all() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
