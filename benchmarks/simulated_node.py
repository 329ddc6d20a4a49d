"""A cluster's node whose compilers and cards play a landscape back in real time. All above them is the real code."""

import asyncio
import json
import os
import random
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from tuner.backends.binary import Binary
from tuner.bench.cards import Card
from tuner.bench.description import Description
from tuner.bench.interface import Race
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import Workload
from tuner.bench.replay import ReplayBench
from tuner.cluster.node import Node
from tuner.cluster.protocol import Setup
from tuner.core.goal import Goal
from tuner.core.gpu import Gpu
from tuner.core.measurement import Measurement
from tuner.core.result import Origin
from tuner.core.space import Space
from tuner.core.task import Config, Task, text_of
from tuner.formats.landscape import read_landscape
from tuner.workload.plan import Job

VARIABLE = "SIMULATED_MACHINE"  # a `Machine` as JSON
_USUAL_COMPILE_S = 0.3  # where the landscape has none


@dataclass(frozen=True)
class Machine:
    landscape: str
    cards: list[tuple[str, float]]  # each one's name, and the factor on its latencies
    cores: int = 14
    noise: float = 0.03  # of one timing
    trial_s: float = 0.003  # the gate and the launches, besides the kernel's recorded time
    check_s: float = 0.1
    run_time: list[str] = field(default_factory=list)  # parameters that need no new binary


@cache
def replay_of(landscape: str) -> ReplayBench:
    return ReplayBench(read_landscape(Path(landscape)))


class Player:
    """Stands in for a worker process of any role. Each method gives its reply, and the seconds that it takes."""

    def __init__(self, machine: Machine, card: Card) -> None:
        self.machine, self.card, self._replay = machine, card, replay_of(machine.landscape)
        self.busy_s: defaultdict[str, float] = defaultdict(float)
        self._turn, self._free_at = asyncio.Lock(), 0.0

    async def call(self, method: str, *args: Any) -> Any:
        arrived = time.monotonic()
        async with self._turn:
            reply, seconds = getattr(self, method)(*args)
            self._free_at = max(self._free_at, arrived) + seconds  # a late wake-up costs the next call nothing
            await asyncio.sleep(self._free_at - time.monotonic())
        self.busy_s[method] += seconds
        return reply

    def close(self) -> None:
        pass

    def start(self) -> tuple[None, float]:
        return None, 0.0

    def describe(self, target: str, *_: object) -> tuple[Description, float]:
        origin = Origin(target, "", "replayed", "", self.card.gpu.arch, "replay", "none", "none", "none")
        return Description(target, target.partition(":")[2], origin, Space.parse({}), (), (), (), frozenset()), 0.0

    def prepare(self, target: str, task: Task) -> tuple[None, float]:
        return None, self.machine.check_s / 2

    def plan(self, target: str, task: Task, config: Config) -> tuple[tuple[str], float]:
        return (text_of({k: v for k, v in sorted(config.items()) if k not in self.machine.run_time}),), 0.0

    def build(self, target: str, task: Task, config: Config, names: Sequence[str]) -> tuple[dict[str, Binary], float]:
        seconds = self._replay.trial(task, config).result().compile_s or _USUAL_COMPILE_S
        return dict.fromkeys(names, Binary("ok", None, seconds)), seconds

    def trial(
        self, target: str, task: Task, config: Config, names: Sequence[str], goal: Goal
    ) -> tuple[Measurement, float]:
        found, timings = self._replay.trial(task, config).result(), self._timings(task, config, 1)
        return replace(found, latency_us=median(timings) if timings else None), self.machine.trial_s + 2e-6 * sum(
            timings
        )

    def race(
        self, target: str, task: Task, configs: Sequence[Config], rounds: int, baseline: bool, goal: Goal
    ) -> tuple[Race | Measurement, float]:
        samples = [self._timings(task, config, rounds) for config in configs]
        if [] in samples:
            return self._replay.trial(task, configs[samples.index([])]).result(), 0.0
        return Race(samples), sum(1e-6 * us + self.machine.trial_s / 10 for own in samples for us in own)

    def check(self, target: str, task: Task, config: Config, *_: object) -> tuple[Measurement, float]:
        return replace(self._replay.check(task, config).result(), latency_us=None), self.machine.check_s

    def _timings(self, task: Task, config: Config, count: int) -> list[float]:
        latency_us, (_, factor) = (
            self._replay.trial(task, config).result().latency_us,
            self.machine.cards[self.card.index],
        )
        return [latency_us * factor * random.lognormvariate(0, self.machine.noise) for _ in range(count) if latency_us]


class SimulatedPool(WorkerPool):
    """Its workers are players, so it starts no process."""

    _patching = threading.Lock()  # several nodes may open at once in one process

    def __init__(self, node: "type[SimulatedNode]", card: Card, *args: Any, **_: Any) -> None:
        self._node = node
        with self._patching, patch("tuner.bench.pool.ForkServer"):
            super().__init__(card, *args, cores=node.machine().cores)

    def _add_worker(self, role: str, card: Card, *args: Any) -> Player:
        return self._node.player(self._node.machine(), card)


class SimulatedNode(Node):
    """Its targets are `replay:KERNEL`."""

    player = Player

    @classmethod
    def machine(cls) -> Machine:
        return Machine(**json.loads(os.environ[VARIABLE]))

    @classmethod
    async def survey(cls, interpret: bool) -> list[Card]:
        await asyncio.to_thread(replay_of, cls.machine().landscape)
        names = [name for name, _ in cls.machine().cards]
        return [Card(Gpu(name, 90, 132, 2**17), 2**36, i, uuid.uuid4().hex) for i, name in enumerate(names)]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.pool = partial(SimulatedPool, type(self))

    def load(self, job: Job) -> Workload:
        description, gpu = self._pools[0].ask("describe", job.target), self._pools[0].card.gpu
        wanted, problems = (description.name, gpu.name), replay_of(self.machine().landscape).problems
        problems = [problem for problem in problems if (problem.task.kernel, problem.task.gpu) == wanted]
        return Workload(description, [problem.task for problem in problems], problems)
