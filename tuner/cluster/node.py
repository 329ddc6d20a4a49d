"""A node: the worker pools of one search on one machine, for one kind of card. It runs where the cards are."""

import asyncio
import errno
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tuner.bench.cards import Card, find_cards, interpreter_card
from tuner.bench.description import Description
from tuner.bench.device_group import Usage
from tuner.bench.interface import Capacity, Race, Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool, spare_cores
from tuner.bench.problems import Workload, load_workload
from tuner.cluster.protocol import Call, NodeLost, Report, Setup
from tuner.cluster.upload import UnpackedUpload
from tuner.core.errors import TunerError, summary
from tuner.core.goal import Goal
from tuner.core.measurement import Measurement
from tuner.core.task import Config, Task
from tuner.workload.plan import Job

_LONGEST_WAIT_S = 1.0  # for a report; an empty one shows that the node is alive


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
        self._replies: deque[tuple[int, Any]] = deque()
        self._received = 0
        self._reported: tuple[int, list[Capacity]] = (0, [])
        self._executor = ThreadPoolExecutor(1)  # for the node's own methods, which block
        self._stack = ExitStack()
        # Dask drops an actor when its client has gone, even if that was killed. Any thread may be the last to hold it.
        weakref.finalize(self, threading.Thread(target=self._stack.close, daemon=True).start).atexit = False

    async def receive(self, calls: Sequence[Call], cancelled: Sequence[int]) -> None:
        for call in calls:
            if call.card is None:
                future = self._executor.submit(getattr(self, call.method), *call.args)
            else:
                future = getattr(self._benches[call.card], call.method)(*call.args)
            self._running[call.number], self._received = future, call.number
            future.add_done_callback(partial(self._finished, call))
        for number in cancelled:
            if pending := self._running.get(number):
                pending.cancel()

    async def report(self, interval_s: float) -> Report:
        """Waits for replies or for a change of capacity, checking every `interval_s`."""
        give_up = time.monotonic() + _LONGEST_WAIT_S
        while True:
            await asyncio.sleep(interval_s)
            count = len(self._replies)  # first, so that the capacities are no older than the replies
            state = self._received, [bench.capacity() for bench in self._benches]
            if count or state != self._reported or time.monotonic() > give_up:
                break
        self._reported, replies = state, [self._replies.popleft() for _ in range(count)]
        return Report(replies, *state, Usage.of(self._pools) if self._pools else None)

    async def close(self) -> None:
        await asyncio.to_thread(self._stack.close)
        with suppress(RuntimeError):  # it is closed already
            self._executor.submit(self._stack.close)  # `open` may have been under way
        self._executor.shutdown(wait=False)

    def open(self) -> tuple[list[Card], list[str]]:
        """The cards that are ready, and what is wrong with the others."""
        setup = self._setup
        cards = [card for card in setup.cards if self._claim(card)]
        faults = [
            f"card {card.index} is in use by another search or worker" for card in setup.cards if card not in cards
        ]
        if not cards:
            return [], faults
        self._files = UnpackedUpload(setup.upload)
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
        """Locks the card against other searches, by a socket name, which all users see and no crash can leak."""
        if card.index is None:
            return True
        try:
            self._stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0tuner-{card.uuid}")
        except OSError as error:
            return error.errno != errno.EADDRINUSE
        return True

    def load(self, job: Job) -> Workload:
        workload = load_workload(self._pools[0], replace(job, target=self._files.on_node(job.target)))
        backward = [replace(called, target=self._files.on_sender(called.target)) for called in workload.backward]
        return replace(workload, description=self._on_sender(workload.description), backward=backward)

    def begin(self, target: str, goal: Goal) -> tuple[Description, int]:
        """Makes benches for this template. Returns its description on this node, and the benches' `rounds`."""
        description = self._pools[0].ask("describe", self._files.on_node(target), True, goal)
        self._benches = [LocalBench(pool, description) for pool in self._pools]
        return self._on_sender(description), self._benches[0].rounds

    def anticipate(self, task: Task, config: Config) -> None:
        self._benches[0].anticipate(task, config)  # the cards share their binaries

    def _on_sender(self, description: Description) -> Description:
        origin = replace(description.origin, file=self._files.on_sender(description.origin.file))
        return replace(description, target=self._files.on_sender(description.target), origin=origin)

    def _finished(self, call: Call, future: Future[Any]) -> None:
        del self._running[call.number]
        if future.cancelled():
            return
        reply = future.exception() or future.result()
        if isinstance(reply, TunerError) and call.method in ("load", "begin"):
            reply = TunerError(self._files.on_sender(str(reply)))
        elif isinstance(reply, Exception) and not isinstance(reply, Unmeasurable):
            reply = NodeLost(str(reply) if isinstance(reply, TunerError) else summary(reply))
        if call.card is None or not _may_be_the_cards_fault(reply):
            self._replies.append((call.number, reply))
            return

        def examined(examination: Future[Any]) -> None:
            fault = None if examination.cancelled() else examination.exception()
            self._replies.append((call.number, NodeLost(str(fault)) if fault else reply))

        # A card that has fallen off its bus would otherwise fail every config that it is given.
        pool = self._pools[call.card]
        pool.submit(pool.examine()).add_done_callback(examined)


def _may_be_the_cards_fault(reply: object) -> bool:
    verdicts: Sequence[object] = list(reply.failures.values()) if isinstance(reply, Race) else [reply]
    died = any(isinstance(verdict, Measurement) and verdict.status in ("crashed", "timeout") for verdict in verdicts)
    return died or isinstance(reply, Unmeasurable)
