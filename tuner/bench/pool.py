"""The worker processes for one card, and the thread that sends them work."""

import asyncio
import copy
from collections.abc import Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from tuner.bench.cards import Card, usable_cores
from tuner.bench.compile_queue import CompileQueue
from tuner.bench.loop_thread import LoopThread
from tuner.bench.workers.client import ForkServer, Worker, WorkerDied
from tuner.core.errors import TunerError

T = TypeVar("T")

_MAX_COMPILERS = 64
_COMPILER_NICENESS = 10  # the measuring process and the sampler get the cores first


def default_timeout(card: Card) -> float:
    """Seconds for one run of one config."""
    return 60.0 if card.index is None else 10.0


def spare_cores(cards: int) -> int:
    """For compiling: one is left for the sampler, and one for each measuring process."""
    return min(max(1, usable_cores() - 1 - cards), _MAX_COMPILERS)


class WorkerPool:
    def __init__(
        self,
        card: Card,
        timeout_s: float | None = None,
        seed: int = 0,
        cores: int | None = None,
        folder: Path | None = None,
    ) -> None:
        """`cores` is the number of compiling processes. The workers run in `folder`, by default this one."""
        self.card = card
        self.on_card = card.index is not None
        self.timeout_s = timeout_s or default_timeout(card)
        self._seed, self._folder = seed, folder or Path.cwd()
        self._forkserver = ForkServer.acquire(interpret=not self.on_card)
        self._workers: list[Worker] = []
        self._describer = self._add_worker("tuner.bench.workers.describer:Describer", card)
        self._planner, *self.compilers = (
            self._add_worker("tuner.bench.workers.compiler:Compiler", card, niceness)
            for niceness in [0] + [_COMPILER_NICENESS] * (cores or spare_cores(1))
        )
        self.builds = CompileQueue(self._planner, self.compilers)
        self._loop = LoopThread()
        self._start_measurer()

    def beside(self, card: Card) -> Self:
        """A pool for another card of this kind. It shares this one's compilers, and closes with it."""
        other = copy.copy(self)
        other.card = card
        other._start_measurer()
        return other

    def _add_worker(self, role: str, *args: Any) -> Worker:
        self._workers.append(Worker(self._forkserver, self._folder, role, *args))
        return self._workers[-1]

    def _start_measurer(self) -> None:
        self.measurer = self._add_worker("tuner.bench.workers.measurer:Measurer", self.card, self.timeout_s, self._seed)
        self.started = self.submit(self.examine())

    async def examine(self) -> str | None:
        """What is wrong with the card's timings. Raises if the card cannot be used at all."""
        try:
            return await self.measurer.call("start")  # type: ignore[no-any-return]
        except WorkerDied as death:
            raise TunerError(f"cannot measure on {self.card.gpu.name}: {death}") from None

    async def warm_up(self, target: str) -> None:
        """Has all workers load the target at once. Its imports may take seconds, and each would wait for the last."""
        workers = self._planner, *self.compilers, self.measurer
        await asyncio.gather(*(worker.call("warm_up", target) for worker in workers), return_exceptions=True)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._loop.submit(work)

    def ask(self, question: str, target: str, *args: Any) -> Any:
        """Calls a method of the Describer, and waits."""
        try:
            return self.submit(self._describer.call(question, target, *args)).result()
        except WorkerDied as death:
            raise TunerError(f"cannot load {target}: {death}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.close()
        self._forkserver.release()
        for worker in self._workers:
            worker.close()
