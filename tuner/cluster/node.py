"""Runs where the cards are: one search's pools on one machine, for one kind of card."""

import asyncio
import errno
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from tuner.bench.cards import Card, find_cards, interpreter_card
from tuner.bench.device_group import Usage
from tuner.bench.interface import Capacity, Race, Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool, spare_cores
from tuner.bench.problems import Description, Workload, load_workload
from tuner.cluster.protocol import Delivery, NodeLost, Order, Report, Setup
from tuner.cluster.upload import Unpacked
from tuner.core.errors import TunerError, summary
from tuner.core.measurement import Measurement
from tuner.core.task import Config, Task
from tuner.workload.plan import Job

_LONGEST_WAIT_S = 1.0  # for news; an empty report shows that the node is alive


class Node:
    """A Dask actor, or a plain object where the cards are this machine's. Its coroutines never block."""

    pool: Callable[..., WorkerPool] = WorkerPool

    @classmethod
    async def survey(cls, interpret: bool) -> list[Card]:
        return [interpreter_card()] if interpret else await asyncio.to_thread(find_cards)

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._pools: list[WorkerPool] = []
        self._benches: list[LocalBench] = []
        self._running: dict[int, Future[Any]] = {}
        self._answers: deque[tuple[int, Any]] = deque()
        self._accepted = 0
        self._reported: tuple[int, list[Capacity]] = (0, [])
        self._clerk = ThreadPoolExecutor(1)  # for the node's own methods, which block
        self._stack = ExitStack()
        # Dask drops an actor when its client has gone, even if that was killed. Any thread may be the last to hold it.
        weakref.finalize(self, threading.Thread(target=self._stack.close, daemon=True).start).atexit = False

    async def deliver(self, delivery: Delivery) -> None:
        for order in delivery.orders:
            if order.card is None:
                future = self._clerk.submit(getattr(self, order.method), *order.args)
            else:
                future = getattr(self._benches[order.card], order.method)(*order.args)
            self._running[order.number], self._accepted = future, order.number
            future.add_done_callback(partial(self._finished, order))
        for number in delivery.cancelled:
            if unwanted := self._running.get(number):
                unwanted.cancel()

    async def collect(self, linger_s: float) -> Report:
        """Waits for answers or for a change of room, looking every `linger_s`."""
        give_up = time.monotonic() + _LONGEST_WAIT_S
        while True:
            await asyncio.sleep(linger_s)
            count = len(self._answers)  # first, so that the rooms are no older than the answers
            state = self._accepted, [bench.capacity() for bench in self._benches]
            if count or state != self._reported or time.monotonic() > give_up:
                break
        self._reported, answers = state, [self._answers.popleft() for _ in range(count)]
        return Report(answers, *state, Usage.of(self._pools) if self._pools else None)

    async def close(self) -> None:
        await asyncio.to_thread(self._stack.close)
        self._clerk.submit(self._stack.close)  # `open` may have been under way

    def open(self) -> tuple[list[Card], list[str]]:
        """The cards that are ready, and what is wrong with the others."""
        # Dask's nanny sets this for its own memory's sake, and compilers would inherit it.
        os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
        setup = self._setup
        cards = [card for card in setup.cards if self._claim(card)]
        faults = [
            f"card {card.index} is in use by another search or worker" for card in setup.cards if card not in cards
        ]
        if not cards:
            return [], faults
        self._files = Unpacked(setup.parcel)
        self._stack.callback(self._files.close)
        cores = max(1, (setup.jobs or spare_cores(setup.cards_on_host)) * len(setup.cards) // setup.cards_on_host)
        first = self.pool(cards[0], setup.timeout_s, setup.seed, cores=cores, folder=self._files.folder)
        self._stack.enter_context(first)
        for pool in [first, *map(first.beside, cards[1:])]:
            if error := pool.started.exception():
                faults.append(f"card {pool.card.index or 0}: {error}")
            else:
                self._pools.append(pool)
        return [pool.card for pool in self._pools], faults

    def _claim(self, card: Card) -> bool:
        """One measuring process to a card. An abstract socket's name is a lock that all users share, and none leak."""
        if card.index is None:
            return True
        try:
            self._stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0tuner-{card.uuid}")
        except OSError as error:
            return error.errno != errno.EADDRINUSE
        return True

    def load(self, job: Job) -> Workload:
        workload = load_workload(self._pools[0], replace(job, target=self._files.here(job.target)))
        return replace(workload, description=self._at_home(workload.description))

    def begin(self, target: str) -> tuple[Description, int]:
        """Turns the benches to this template. Returns how it reads here, and the benches' `rounds`."""
        description = self._pools[0].ask("describe", self._files.here(target))
        self._benches = [LocalBench(pool, description) for pool in self._pools]
        return self._at_home(description), self._benches[0].rounds

    def anticipate(self, task: Task, config: Config) -> None:
        self._benches[0].anticipate(task, config)  # the cards share their binaries

    def _at_home(self, description: Description) -> Description:
        origin = replace(description.origin, file=self._files.at_home(description.origin.file))
        return replace(description, target=self._files.at_home(description.target), origin=origin)

    def _finished(self, order: Order, future: Future[Any]) -> None:
        del self._running[order.number]
        if future.cancelled():
            return
        answer = future.exception() or future.result()
        if isinstance(answer, TunerError) and order.method in ("load", "begin"):
            answer = TunerError(self._files.at_home(str(answer)))
        elif isinstance(answer, Exception) and not isinstance(answer, Unmeasurable):
            answer = NodeLost(str(answer) if isinstance(answer, TunerError) else summary(answer))
        if order.card is None or not _may_be_the_cards_fault(answer):
            self._answers.append((order.number, answer))
            return

        def examined(examination: Future[Any]) -> None:
            fault = None if examination.cancelled() else examination.exception()
            self._answers.append((order.number, NodeLost(str(fault)) if fault else answer))

        # A card that has fallen off its bus would otherwise fail every config that it is given.
        pool = self._pools[order.card]
        pool.submit(pool.examine()).add_done_callback(examined)


def _may_be_the_cards_fault(answer: object) -> bool:
    verdicts: Sequence[object] = list(answer.failures.values()) if isinstance(answer, Race) else [answer]
    died = any(isinstance(verdict, Measurement) and verdict.status in ("crashed", "timeout") for verdict in verdicts)
    return died or isinstance(answer, Unmeasurable)
