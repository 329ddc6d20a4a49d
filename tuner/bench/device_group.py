"""All the cards of one kind that a command measures on."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tuner.bench.description import Description
from tuner.bench.interface import Bench
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import Workload, load_workload
from tuner.bench.workers.client import WorkerDied
from tuner.core.gpu import Gpu
from tuner.workload.plan import Job


@dataclass(frozen=True)
class Usage:
    """Where the time went, summed over cards and cores."""

    cards: int
    cores: int
    binaries: int
    busy_s: Counter[str]  # by the workers' methods

    @classmethod
    def of(cls, pools: Sequence[WorkerPool]) -> "Usage":
        """Of pools that share their compilers."""
        workers = [*(pool.measurer for pool in pools), *pools[0].compilers]
        busy_s = sum((Counter(worker.busy_s.copy()) for worker in workers), Counter[str]())
        return cls(len(pools), len(pools[0].compilers), len(pools[0].builds), busy_s)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Limits:
    """What bounds the search of a program's many small kernels."""

    kernels: int  # at once
    memory_bytes: float = math.inf
    gbps: float | None = None  # of a large copy


class DeviceGroup(ABC):
    gpu: Gpu
    at_once = 1  # benches that may be in use together

    @abstractmethod
    def load(self, job: Job) -> Workload: ...

    @abstractmethod
    def bench(self, description: Description) -> Bench:
        """A bench for that template."""

    @abstractmethod
    def usage(self) -> Usage: ...

    def limits(self) -> Limits:
        return Limits(self.at_once)


class LocalDeviceGroup(DeviceGroup):
    """One card of this machine."""

    at_once = 3  # a search leaves the compilers idle as it starts and ends, and a small space never fills them

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self.gpu = pool, pool.card.gpu

    def load(self, job: Job) -> Workload:
        return load_workload(self._pool, job)

    def bench(self, description: Description) -> Bench:
        return LocalBench(self._pool, description)

    def usage(self) -> Usage:
        return Usage.of([self._pool])

    def limits(self) -> Limits:
        """Each search keeps about two compilers busy, counting the time of its start and its finals."""
        pool, ceilings = self._pool, dict[str, float]()
        if not pool.on_card:
            return super().limits()
        pool.started.result()
        with suppress(WorkerDied):
            ceilings = pool.submit(pool.measurer.call("ceilings")).result()
        return Limits(max(self.at_once, len(pool.compilers) // 2), pool.card.memory_bytes, ceilings.get("gbps"))
