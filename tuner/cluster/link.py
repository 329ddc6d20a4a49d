"""One node, seen from the search: orders out, answers in, and how much room it has."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tuner.bench.cards import Card
from tuner.bench.device_group import Usage
from tuner.bench.interface import Capacity
from tuner.cluster.node import Node
from tuner.cluster.protocol import Delivery, NodeLost, Order, Report
from tuner.core.errors import summary

_SILENCE_S = 60.0  # a node reports every second
_CLOSING_S = 5.0


class Link:
    def __init__(self, host: str, node: Node, linger_s: Callable[[], float]) -> None:
        self.host, self._node, self._linger_s = host, node, linger_s
        self.cards: list[Card] = []
        self.usage: Usage | None = None
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # gives the reason
        # Trials that each card has room for, and compiles that the node has, less what it has yet to hear of.
        self.free_trials: list[int] = []
        self.free_builds = 0
        self._numbers = itertools.count(1)
        self._accepted = 0
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._unheard: dict[int, tuple[int, bool]] = {}
        self._outbox = Delivery([], [])
        self._posted = asyncio.Event()
        self._pumps = [asyncio.create_task(self._pump(step)) for step in (self._deliver, self._collect)]

    def capacity(self) -> Capacity:
        trials = sum(max(0, free) for free in self.free_trials)
        return Capacity(trials, max(0, min(trials, self.free_builds)))

    @property
    def orders(self) -> int:
        """How many are unanswered."""
        return len(self._replies)

    async def call(self, card: int | None, method: str, *args: Any, compiles: bool = False) -> Any:
        if self.lost.done():
            raise NodeLost(self.lost.result())
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        if method == "trial" and card is not None:
            self._unheard[number] = card, compiles
            self.free_trials[card] -= 1
            self.free_builds -= compiles
        self._outbox.orders.append(Order(number, card, method, args))
        self._posted.set()
        try:
            answer = await reply
        except asyncio.CancelledError:
            self._outbox.cancelled.append(number)
            self._posted.set()
            raise
        finally:
            del self._replies[number]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _pump(self, step: Callable[[], Any]) -> None:
        try:
            while True:
                await step()
        except Exception as error:
            gone = isinstance(error, OSError | RuntimeError)  # Dask's words for it name only its own parts
            silence = "it stopped answering" if self._accepted else "this machine cannot reach it"
            self.lose(silence if gone else summary(error))

    async def _deliver(self) -> None:
        await self._posted.wait()
        self._posted.clear()
        delivery, self._outbox = self._outbox, Delivery([], [])
        await self._node.deliver(delivery)

    async def _collect(self) -> None:
        async with asyncio.timeout(_SILENCE_S):
            report: Report = await self._node.collect(self._linger_s())
        if report.accepted < self._accepted:
            raise ConnectionResetError  # the worker came back at its old address, and Dask made it a new node
        self._accepted, self.usage = report.accepted, report.usage
        self._unheard = {number: trial for number, trial in self._unheard.items() if number > report.accepted}
        free = [room.trials for room in report.rooms]
        for card, _ in self._unheard.values():
            free[card] -= 1
        builds = min((room.new_configs for room in report.rooms), default=0)
        self.free_trials, self.free_builds = free, builds - sum(compiles for _, compiles in self._unheard.values())
        for number, answer in report.answers:
            if isinstance(answer, NodeLost):
                self.lose(str(answer))
            elif (reply := self._replies.get(number)) and not reply.done():
                reply.set_result(answer)

    def lose(self, reason: str) -> None:
        """Fails every unanswered order. No answer is taken after this, so none counts twice."""
        if self.lost.done():
            return
        self.lost.set_result(reason)
        for pump in self._pumps:
            pump.cancel()
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(NodeLost(reason))

    async def close(self) -> None:
        self.lose("the search is over")
        with suppress(Exception):  # a node that cannot be told closes when Dask drops it
            async with asyncio.timeout(_CLOSING_S):
                await self._node.close()
