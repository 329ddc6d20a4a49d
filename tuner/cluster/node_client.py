"""The search's side of a node: sends it calls, reads its replies, and tracks its free capacity."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tuner.bench.cards import Card
from tuner.bench.device_group import Usage
from tuner.bench.interface import Capacity
from tuner.cluster.node import Node
from tuner.cluster.protocol import Call, NodeLost, Report
from tuner.core.errors import summary

_SILENCE_S = 60.0  # a node reports every second
_CLOSING_S = 5.0


class NodeClient:
    def __init__(self, host: str, node: Node, interval_s: Callable[[], float]) -> None:
        self.host, self._node, self._interval_s = host, node, interval_s
        self.cards: list[Card] = []
        self.usage: Usage | None = None
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # gives the reason
        # Free capacity for trials on each card, and for compiles on the node, less the trials in transit.
        self.free_trials: list[int] = []
        self.free_builds = 0
        self._numbers = itertools.count(1)
        self._received = 0
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._in_transit: dict[int, tuple[int, bool]] = {}  # by number: the card, and whether it will compile
        self._calls: list[Call] = []
        self._cancelled: list[int] = []
        self._unsent = asyncio.Event()
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in (self._send, self._read_report)]

    def capacity(self) -> Capacity:
        trials = sum(max(0, free) for free in self.free_trials)
        return Capacity(trials, max(0, min(trials, self.free_builds)))

    @property
    def unanswered(self) -> int:
        return len(self._replies)

    async def call(self, card: int | None, method: str, *args: Any, compiles: bool = False) -> Any:
        if self.lost.done():
            raise NodeLost(self.lost.result())
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        if method == "trial" and card is not None:
            self._in_transit[number] = card, compiles
            self.free_trials[card] -= 1
            self.free_builds -= compiles
        self._calls.append(Call(number, card, method, args))
        self._unsent.set()
        try:
            result = await reply
        except asyncio.CancelledError:
            self._cancelled.append(number)
            self._unsent.set()
            raise
        finally:
            del self._replies[number]
        if isinstance(result, Exception):
            raise result
        return result

    async def _repeat(self, step: Callable[[], Any]) -> None:
        try:
            while True:
                await step()
        except Exception as error:
            gone = isinstance(error, OSError | RuntimeError)  # Dask's message would name only its internals
            silence = "it stopped answering" if self._received else "this machine cannot reach it"
            self.mark_lost(silence if gone else summary(error))

    async def _send(self) -> None:
        await self._unsent.wait()
        self._unsent.clear()
        calls, cancelled, self._calls, self._cancelled = self._calls, self._cancelled, [], []
        await self._node.receive(calls, cancelled)

    async def _read_report(self) -> None:
        async with asyncio.timeout(_SILENCE_S):
            report: Report = await self._node.report(self._interval_s())
        if report.received < self._received:
            raise ConnectionResetError  # the worker came back at its old address, and Dask made it a new node
        self._received, self.usage = report.received, report.usage
        self._in_transit = {number: trial for number, trial in self._in_transit.items() if number > report.received}
        free = [capacity.trials for capacity in report.capacities]
        for card, _ in self._in_transit.values():
            free[card] -= 1
        builds = min((capacity.new_configs for capacity in report.capacities), default=0)
        self.free_trials, self.free_builds = free, builds - sum(compiles for _, compiles in self._in_transit.values())
        for number, result in report.replies:
            if isinstance(result, NodeLost):
                self.mark_lost(str(result))
            elif (reply := self._replies.get(number)) and not reply.done():
                reply.set_result(result)

    def mark_lost(self, reason: str) -> None:
        """Fails every unanswered call. No reply is taken after this, so none counts twice."""
        if self.lost.done():
            return
        self.lost.set_result(reason)
        for task in self._tasks:
            task.cancel()
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(NodeLost(reason))

    async def close(self) -> None:
        self.mark_lost("the search is over")
        with suppress(Exception):  # a node that cannot be told closes when Dask drops it
            async with asyncio.timeout(_CLOSING_S):
                await self._node.close()
