"""Finding out whether a piece of work killed its worker, at the cost of one more worker at most."""

import asyncio
from collections import Counter
from collections.abc import Hashable
from typing import Any

from tuner.bench.interface import Unmeasurable
from tuner.cluster.link import Link
from tuner.cluster.node_group import GLANCE_S, NodeGroup
from tuner.cluster.placement import Seat
from tuner.cluster.protocol import NodeLost
from tuner.core.task import Config, Task, key_of


class Killed(Exception):
    """A worker was lost while it ran nothing else."""


class Quarantine:
    """Work that was on a lost node runs again one piece at a time, on a node that is given nothing else meanwhile."""

    def __init__(self, team: NodeGroup) -> None:
        self._team = team
        self._turn = asyncio.Lock()
        self._prepared: set[tuple[Seat, Task]] = set()
        self._suspects: Counter[Hashable] = Counter()  # configs' keys; None for other work
        self._deadly: dict[Hashable, str] = {}  # tasks, and configs' keys
        self.ward: Link | None = None

    async def admit(self, task: Task, config: Config) -> None:
        """Waits while the config is suspected on any shape, and raises if it or the task has been found deadly."""
        key = key_of(config)
        while self._suspects[key]:
            await asyncio.sleep(GLANCE_S)
        self._check(task, key)

    async def run(self, method: str, task: Task, *args: Any) -> tuple[Seat, Any]:
        key = key_of(args[0]) if method in ("trial", "check") else None
        self._suspects[key] += 1
        try:
            await self._team.confirm()
            async with self._turn:
                self._check(task, key)
                seat = await self._empty_seat()
                # The inputs come first, or each of the task's configs would be blamed for them, and cost a worker.
                if (seat, task) not in self._prepared:
                    await self._alone(seat, task, "prepare", task)
                    self._prepared.add((seat, task))
                return seat, await self._alone(seat, key, method, task, *args)
        finally:
            self._suspects[key] -= 1
            if not self._suspects.total():
                self.ward = None

    def _check(self, task: Task, key: Hashable) -> None:
        if task in self._deadly:
            raise Unmeasurable(f"while its inputs and reference were built, {self._deadly[task]}")
        if key in self._deadly:
            raise Killed(self._deadly[key])

    async def _empty_seat(self) -> Seat:
        while self.ward is None or self.ward.lost.done() or self.ward.orders:
            if self.ward is None or self.ward.lost.done():
                self.ward = min(await self._team.some(lambda: self._team.ready), key=lambda link: link.orders)
            else:
                await asyncio.sleep(GLANCE_S)
        return Seat(self.ward, 0)

    async def _alone(self, seat: Seat, suspect: Hashable, method: str, task: Task, *args: Any) -> Any:
        try:
            return await seat.link.call(seat.card, method, task, *args)
        except NodeLost as loss:
            await self._team.confirm()
            verdict = f"two workers were lost, the second while it ran nothing else ({loss})"
        if suspect is not None:
            self._deadly[suspect] = verdict
        self._check(task, suspect)
        raise Killed(verdict)
