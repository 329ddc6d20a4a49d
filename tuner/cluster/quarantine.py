"""Finding out whether a piece of work killed its worker, at the cost of one more worker at most."""

import asyncio
from typing import Any

from tuner.bench.interface import Unmeasurable
from tuner.cluster.link import Link
from tuner.cluster.orders import NodeLost
from tuner.cluster.placement import Seat
from tuner.cluster.team import GLANCE_S, Team
from tuner.core.task import Task


class Killed(Exception):
    """A worker was lost while it ran nothing else."""


class Quarantine:
    """Work that was on a lost node runs again one piece at a time, on a node that is given nothing else meanwhile."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._prepared: set[tuple[Seat, Task]] = set()
        self._deadly: dict[Task, Unmeasurable] = {}
        self.ward: Link | None = None

    def check(self, task: Task) -> None:
        if task in self._deadly:
            raise self._deadly[task]

    async def run(self, method: str, task: Task, *args: Any) -> tuple[Seat, Any]:
        await self._team.confirm()
        self._waiting += 1
        try:
            async with self._turn:
                self.check(task)
                seat = await self._empty_seat()
                # The inputs come first, or each of the task's configs would be blamed for them, and cost a worker.
                if (seat, task) not in self._prepared:
                    try:
                        await self._alone(seat, "prepare", task)
                    except Killed as death:
                        self._deadly[task] = Unmeasurable(f"while its inputs and reference were built, {death}")
                        raise self._deadly[task] from None
                    self._prepared.add((seat, task))
                return seat, await self._alone(seat, method, task, *args)
        finally:
            self._waiting -= 1
            if not self._waiting:
                self.ward = None

    async def _empty_seat(self) -> Seat:
        while self.ward is None or self.ward.lost.done() or self.ward.orders:
            if self.ward is None or self.ward.lost.done():
                self.ward = min(await self._team.some(lambda: self._team.ready), key=lambda link: link.orders)
            else:
                await asyncio.sleep(GLANCE_S)
        return Seat(self.ward, 0)

    async def _alone(self, seat: Seat, method: str, *args: Any) -> Any:
        try:
            return await seat.link.call(seat.card, method, *args)
        except NodeLost as loss:
            await self._team.confirm()
            raise Killed(f"two workers were lost, the second while it ran nothing else ({loss})") from None
