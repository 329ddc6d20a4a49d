"""A bench on many cards of one kind."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.bench.description import Description
from tuner.bench.device_group import DeviceGroup, Usage
from tuner.bench.interface import Bench, Capacity, Race, Unmeasurable
from tuner.bench.local import still_holds
from tuner.bench.problems import Workload
from tuner.cluster.calibration import Calibration
from tuner.cluster.node_client import NodeClient
from tuner.cluster.node_group import WAIT_STEP_S, NodeGroup
from tuner.cluster.placement import Device, Placement
from tuner.cluster.protocol import NodeLost
from tuner.cluster.quarantine import KilledNode, Quarantine
from tuner.core.measurement import Measurement, Trial
from tuner.core.stats import average
from tuner.core.task import Config, Task
from tuner.workload.plan import Job


class ClusterDeviceGroup(DeviceGroup):
    def __init__(self, group: NodeGroup) -> None:
        self._group, self.gpu = group, group.gpu

    def load(self, job: Job) -> Workload:
        return self._group.submit(self._group.load(job)).result()

    def bench(self, description: Description) -> Bench:
        self._group.submit(self._group.begin(description)).result()
        return ClusterBench(self._group, description)

    def usage(self) -> Usage:
        return self._group.usage()


class ClusterBench(Bench):
    def __init__(self, group: NodeGroup, description: Description) -> None:
        self._group, self._description = group, description
        self.timing, self.goal, self.rounds = description.origin.timing, description.origin.goal, group.rounds
        self._placement, self._quarantine = Placement(), Quarantine(group)
        self._calibration = Calibration(self._time_on)
        self._unplaced: set[object] = set()
        self._first_inputs: dict[Task, tuple[NodeClient, asyncio.Task[Any]]] = {}

    def capacity(self) -> Capacity:
        self._group.raise_if_failed()  # with nothing in flight, no future would tell the search
        unplaced, capacities = len(self._unplaced), [node.capacity() for node in self._usable()]
        trials, builds = sum(each.trials for each in capacities), sum(each.new_configs for each in capacities)
        return Capacity(max(0, trials - unplaced), max(0, builds - unplaced))

    def trusts(self, trial: Trial) -> bool:
        return super().trusts(trial) and still_holds(trial, self._description, self._group.gpu, self._group.timeout_s)

    def trial(self, task: Task, config: Config) -> Future[Measurement]:
        token = object()
        self._unplaced.add(token)
        future = self._group.submit(self._trial(task, config, token))
        future.add_done_callback(lambda _: self._unplaced.discard(token))
        return future

    def race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Future[Race]:
        return self._group.submit(self._race(task, configs, rounds, baseline))

    def check(self, task: Task, config: Config) -> Future[Measurement]:
        return self._group.submit(self._check(task, config))

    def anticipate(self, task: Task, config: Config) -> None:
        async def compile_for_finals() -> None:
            with suppress(NodeLost):
                await (await self._finals_device(task)).node.call(None, "anticipate", task, config)

        self._group.submit(compile_for_finals())

    def _usable(self) -> list[NodeClient]:
        return [node for node in self._group.ready if node is not self._quarantine.isolated]

    async def _trial(self, task: Task, config: Config, token: object) -> Measurement:
        try:
            await self._quarantine.admit(task, config)
            device, compiles = await self._place(task, config)
            self._unplaced.discard(token)
            device, answer = await self._run(device, "trial", task, config, compiles=compiles)
        except KilledNode as death:
            return _crashed(death)
        measurement: Measurement = answer
        self._placement.learn(task, config, device, measurement.binary, measurement.latency_us)
        if measurement.latency_us is None:
            return measurement
        latency_us = await self._calibration.convert(task, config, device, measurement.latency_us)
        return replace(measurement, latency_us=latency_us)

    async def _place(self, task: Task, config: Config) -> tuple[Device, bool]:
        """A task's inputs are built on one node before any other gets its trials, since they might kill them all."""
        nodes = await self._group.wait_for(self._usable)
        if task in self._first_inputs:
            first, building = self._first_inputs[task]
            if not building.done() and nodes != [first]:
                await asyncio.wait([building])
                await self._quarantine.admit(task, config)
                nodes = await self._group.wait_for(self._usable)
        device, compiles = self._placement.for_trial(task, config, nodes)
        if task not in self._first_inputs:
            self._first_inputs[task] = device.node, asyncio.create_task(self._run(device, "prepare", task))
        return device, compiles

    async def _race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Race:
        try:
            device, race = await self._run(await self._finals_device(task), "race", task, configs, rounds, baseline)
        except KilledNode as death:
            raise Unmeasurable(f"while its finalists raced, {death}") from None
        self._placement.keep_finals_on(task, device)
        return replace(race, card=str(device))  # type: ignore[no-any-return]

    async def _check(self, task: Task, config: Config) -> Measurement:
        try:
            return (await self._run(await self._finals_device(task), "check", task, config))[1]  # type: ignore[no-any-return]
        except KilledNode as death:
            return _crashed(death)

    async def _finals_device(self, task: Task) -> Device:
        while True:
            device = self._placement.for_finals(task, await self._group.wait_for(self._usable))
            if device.node is not self._quarantine.isolated:
                return device
            await asyncio.sleep(WAIT_STEP_S)

    async def _run(
        self, device: Device, method: str, task: Task, *args: Any, compiles: bool = False
    ) -> tuple[Device, Any]:
        """The answer, and the card that gave it: another one, if that card's node was lost."""
        with suppress(NodeLost):
            return device, await device.node.call(device.card, method, task, *args, compiles=compiles)
        return await self._quarantine.run(method, task, *args)

    async def _time_on(self, device: Device, task: Task, config: Config) -> float | None:
        while device.node is self._quarantine.isolated and not device.node.lost.done():
            await asyncio.sleep(WAIT_STEP_S)
        with suppress(NodeLost, Unmeasurable):
            race: Race = await device.node.call(device.card, "race", task, [config], self.rounds, False)
            if race.samples[0] and not race.warning:
                return average(race.samples[0], self.goal.timing)
        return None


def _crashed(death: KilledNode) -> Measurement:
    # Doubtful, so the next search tries it again: two workers may also be taken away one after the other.
    return Measurement("crashed", f"while it ran, {death}", doubtful=True)
