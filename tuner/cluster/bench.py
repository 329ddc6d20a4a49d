"""A bench on many cards of one kind."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

from tuner.bench.device_group import DeviceGroup, Usage
from tuner.bench.interface import Bench, Capacity, Race, Unmeasurable
from tuner.bench.local import still_holds
from tuner.bench.problems import Description, Workload
from tuner.cluster.calibration import Calibration
from tuner.cluster.link import Link
from tuner.cluster.node_group import GLANCE_S, NodeGroup
from tuner.cluster.placement import Placement, Seat
from tuner.cluster.protocol import NodeLost
from tuner.cluster.quarantine import Killed, Quarantine
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Config, Task
from tuner.workload.plan import Job


class ClusterDeviceGroup(DeviceGroup):
    def __init__(self, team: NodeGroup) -> None:
        self._team, self.gpu = team, team.gpu

    def load(self, job: Job) -> Workload:
        return self._team.submit(self._team.load(job)).result()

    def bench(self, description: Description) -> Bench:
        self._team.submit(self._team.begin(description)).result()
        return ClusterBench(self._team, description)

    def usage(self) -> Usage:
        return self._team.usage()


class ClusterBench(Bench):
    def __init__(self, team: NodeGroup, description: Description) -> None:
        self._team, self._description = team, description
        self.timing, self.rounds = description.origin.timing, team.rounds
        self._placement, self._quarantine = Placement(), Quarantine(team)
        self._yardstick = Calibration(self._time_on)
        self._unplaced: set[object] = set()
        self._scouts: dict[Task, tuple[Link, asyncio.Task[Any]]] = {}

    def capacity(self) -> Capacity:
        self._team.check()  # with nothing in flight, no future would tell the search
        unplaced, rooms = len(self._unplaced), [link.capacity() for link in self._usable()]
        trials, builds = sum(room.trials for room in rooms), sum(room.new_configs for room in rooms)
        return Capacity(max(0, trials - unplaced), max(0, builds - unplaced))

    def trusts(self, trial: Trial) -> bool:
        return super().trusts(trial) and still_holds(trial, self._description, self._team.gpu, self._team.timeout_s)

    def trial(self, task: Task, config: Config) -> Future[Measurement]:
        ticket = object()
        self._unplaced.add(ticket)
        future = self._team.submit(self._trial(task, config, ticket))
        future.add_done_callback(lambda _: self._unplaced.discard(ticket))
        return future

    def race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Future[Race]:
        return self._team.submit(self._race(task, configs, rounds, baseline))

    def check(self, task: Task, config: Config) -> Future[Measurement]:
        return self._team.submit(self._check(task, config))

    def anticipate(self, task: Task, config: Config) -> None:
        async def compile_at_home() -> None:
            with suppress(NodeLost):
                await (await self._home(task)).link.call(None, "anticipate", task, config)

        self._team.submit(compile_at_home())

    def _usable(self) -> list[Link]:
        return [link for link in self._team.ready if link is not self._quarantine.ward]

    async def _trial(self, task: Task, config: Config, ticket: object) -> Measurement:
        try:
            await self._quarantine.admit(task, config)
            seat, compiles = await self._place(task, config)
            self._unplaced.discard(ticket)
            seat, answer = await self._run(seat, "trial", task, config, compiles=compiles)
        except Killed as death:
            return _blamed(death)
        measurement: Measurement = answer
        self._placement.learn(task, config, seat, measurement.binary, measurement.latency_us)
        if measurement.latency_us is None:
            return measurement
        latency_us = await self._yardstick.convert(task, config, seat, measurement.latency_us)
        return replace(measurement, latency_us=latency_us)

    async def _place(self, task: Task, config: Config) -> tuple[Seat, bool]:
        """A task's inputs are built on one node before any other gets its trials, since they might kill them all."""
        links = await self._team.some(self._usable)
        if task in self._scouts:
            first, scouting = self._scouts[task]
            if not scouting.done() and links != [first]:
                await asyncio.wait([scouting])
                await self._quarantine.admit(task, config)
                links = await self._team.some(self._usable)
        seat, compiles = self._placement.for_trial(task, config, links)
        if task not in self._scouts:
            self._scouts[task] = seat.link, asyncio.create_task(self._run(seat, "prepare", task))
        return seat, compiles

    async def _race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Race:
        try:
            seat, race = await self._run(await self._home(task), "race", task, configs, rounds, baseline)
        except Killed as death:
            raise Unmeasurable(f"while its finalists raced, {death}") from None
        self._placement.settle(task, seat)
        return replace(race, card=str(seat))  # type: ignore[no-any-return]

    async def _check(self, task: Task, config: Config) -> Measurement:
        try:
            return (await self._run(await self._home(task), "check", task, config))[1]  # type: ignore[no-any-return]
        except Killed as death:
            return _blamed(death)

    async def _home(self, task: Task) -> Seat:
        while True:
            seat = self._placement.for_finals(task, await self._team.some(self._usable))
            if seat.link is not self._quarantine.ward:
                return seat
            await asyncio.sleep(GLANCE_S)

    async def _run(self, seat: Seat, method: str, task: Task, *args: Any, compiles: bool = False) -> tuple[Seat, Any]:
        """The answer, and the card that gave it: another one, if that card's node was lost."""
        with suppress(NodeLost):
            return seat, await seat.link.call(seat.card, method, task, *args, compiles=compiles)
        return await self._quarantine.run(method, task, *args)

    async def _time_on(self, seat: Seat, task: Task, config: Config) -> float | None:
        while seat.link is self._quarantine.ward and not seat.link.lost.done():
            await asyncio.sleep(GLANCE_S)
        with suppress(NodeLost, Unmeasurable):
            race: Race = await seat.link.call(seat.card, "race", task, [config], self.rounds, False)
            if race.samples[0] and not race.warning:
                return median(race.samples[0])
        return None


def _blamed(death: Killed) -> Measurement:
    # Doubtful, so the next search tries it again: two workers may also be taken away one after the other.
    return Measurement("crashed", f"while it ran, {death}", doubtful=True)
