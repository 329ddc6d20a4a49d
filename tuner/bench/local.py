"""A bench on this machine's card, or on Triton's interpreter."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from tuner.backends.binary import Binary
from tuner.bench.description import Description
from tuner.bench.interface import Bench, Capacity, Race, Unmeasurable
from tuner.bench.pool import WorkerPool
from tuner.bench.workers.client import WorkerDied
from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.core.measurement import GATE_VERSION, Measurement, Trial
from tuner.core.space import serves
from tuner.core.task import Config, Shape, Task
from tuner.gate.neighbours import neighbours

# Enough to keep the card busy while the sampler thinks: a trial takes 4 to 7 ms.
_CARD_QUEUE = 48
_ROUNDS, _SUSTAINED_ROUNDS = 8, 2  # one sustained timing is already the mean of a tenth of a second
_SPARE_BUILDS = 2  # queued beyond one per compiler, so that none idles between proposals
_GATE_CASES = 20  # one full gate of a looping reference took as long as building this many of its cases


def still_holds(trial: Trial, description: Description, gpu: Gpu, timeout_s: float) -> bool:
    """Whether a stored verdict would be the same under today's gate, rules and deadline."""
    if not trial.measurement.ok and trial.measurement.gate_version < GATE_VERSION:
        return False
    limit_s, neighbour = trial.measurement.limit_s, trial.measurement.neighbour
    if neighbour and not serves(description.space, trial.config, trial.task.dtype, gpu, neighbour):
        return False
    return limit_s is None or limit_s >= timeout_s


class LocalBench(Bench):
    def __init__(self, pool: WorkerPool, description: Description, gradients: bool = False) -> None:
        """With `gradients`, the full gate also checks a backward pass that searches leave out."""
        self._pool, self._description, self._target = pool, description, description.target
        self._gradients = gradients or description.has_backward
        self._builds = pool.builds
        self.timing, self.goal = description.origin.timing, description.origin.goal
        self.rounds = (_SUSTAINED_ROUNDS if self.timing == "sustained" else _ROUNDS) if pool.on_card else 1
        self._trials: set[Future[Measurement]] = set()
        self._unplanned = self._builds.unplanned
        self._compiling = 0  # trials that wait for a binary
        self._prepared: dict[Task, asyncio.Task[None]] = {}
        self._case_s: dict[Task, float] = {}  # to build one case; 0 unless the reference is slow
        self._longest_check_s = 0.0
        self._baseline_errors: dict[Task, str] = {}  # where it crashed or hung a race, and is not run again

    def capacity(self) -> Capacity:
        if not self._pool.on_card:
            return Capacity(max(0, 2 - len(self._trials)), 2)
        # A trial that is not planned yet may need a compile.
        builds = max(0, self._builds.workers + _SPARE_BUILDS - self._builds.running - len(self._unplanned))
        queued = len(self._trials) - self._compiling
        # Compiles take long enough that they should start even while the card has a queue.
        return Capacity(max(_CARD_QUEUE - queued, builds if queued < 4 * _CARD_QUEUE else 0), builds)

    def trusts(self, trial: Trial) -> bool:
        return super().trusts(trial) and still_holds(
            trial, self._description, self._pool.card.gpu, self._pool.timeout_s
        )

    def _allowed(self, task: Task, config: Config, shape: Shape) -> bool:
        return serves(self._description.space, config, task.dtype, self._pool.card.gpu, shape)

    def trial(self, task: Task, config: Config) -> Future[Measurement]:
        token = object()
        self._unplanned.add(token)
        future = self._pool.submit(self._trial(task, config, token))
        self._trials.add(future)
        future.add_done_callback(self._trials.discard)
        future.add_done_callback(lambda _: self._unplanned.discard(token))
        return future

    def race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Future[Race]:
        return self._pool.submit(self._race(task, configs, rounds, baseline))

    def check(self, task: Task, config: Config) -> Future[Measurement]:
        return self._pool.submit(self._check(task, config))

    def prepare(self, task: Task) -> Future[None]:
        """Builds the task's inputs and reference, as its first trial would."""

        async def wait() -> None:
            await self._prepare(task)

        return self._pool.submit(wait())

    def check_seconds(self) -> float:
        # The first case also pays for loading libraries, so a second one, or a gate that has run, corrects it.
        if not self._case_s or len(self._case_s) < min(len(self._prepared), 2):
            return 0.0
        each = _GATE_CASES * statistics.median_low(self._case_s.values())
        return len(self._prepared) * min(each, self._longest_check_s or each)

    def anticipate(self, task: Task, config: Config) -> None:
        self._pool.submit(self._build_for_check(task, config))

    async def _trial(self, task: Task, config: Config, token: object) -> Measurement:
        # A capture's reference is the default config, which is its first trial. Until a compiler has built that, the
        # measuring process would compile it too, and the card would wait.
        built = asyncio.Event()
        prepared = self._prepare(task, built if self._description.captured else None)
        try:
            names, binaries = await self._build_for_trial(task, config, token)
        finally:
            built.set()
        await prepared
        measurement = _compile_failure(binaries) or await self._measure("trial", task, config, names, self.goal)
        if not binaries:
            return measurement
        return replace(
            measurement,
            binary="+".join(names),
            compile_s=round(sum(binary.seconds for binary in binaries), 3),
            shared_bytes=max(binary.shared_bytes or 0 for binary in binaries),
            registers=_most(measurement.registers, *(binary.registers for binary in binaries)),
            spills=_most(measurement.spills, *(binary.spills for binary in binaries)),
        )

    async def _build_for_trial(self, task: Task, config: Config, token: object) -> tuple[tuple[str, ...], list[Binary]]:
        names = await self._plan(task, config)
        self._unplanned.discard(token)
        self._compiling += 1
        try:
            return names, await self._builds.build(self._target, task, config, names)
        finally:
            self._compiling -= 1

    async def _race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Race:
        await asyncio.gather(self._prepare(task), *(self._build(task, config) for config in configs))
        failures: dict[int, Measurement] = {}
        unexplained = 0  # races that failed although each of their configs runs alone
        while True:
            entrants = [i for i in range(len(configs)) if i not in failures]
            error = self._baseline_errors.get(task) if baseline else None
            running = [configs[i] for i in entrants]
            race = await self._measure("race", task, running, rounds, baseline and not error, self.goal)
            if isinstance(race, Race):
                timed = dict(zip(entrants, race.samples, strict=True))
                samples = [timed.get(i, []) for i in range(len(configs))]
                return replace(race, samples=samples, failures=failures, baseline_error=error or race.baseline_error)
            for i in entrants:  # only running each alone shows whose fault it was
                alone = await self._measure("race", task, [configs[i]], 4 * rounds, False, self.goal)
                if isinstance(alone, Measurement):
                    failures[i] = alone
            if failures.keys().isdisjoint(entrants):
                unexplained += 1
                if unexplained == 3:
                    raise Unmeasurable(f"the finalists fail when they run in turn, though not alone: {race.reason}")
                if baseline and (unexplained == 2 or race.status == "timeout"):  # a hang takes too long to repeat
                    self._baseline_errors.setdefault(task, f"the baseline failed: {race.reason}")

    async def _check(self, task: Task, config: Config) -> Measurement:
        binaries, near = await self._build_for_check(task, config)
        await self._prepare(task)
        start, arguments = time.monotonic(), (task, config, near, self.goal, self._gradients)
        verdict = _compile_failure(binaries) or await self._measure("check", *arguments)
        self._longest_check_s = max(self._longest_check_s, time.monotonic() - start)
        # The backward pass or its configs may be at fault. No hash covers those, so a later search must check again.
        return replace(verdict, doubtful=True) if self._description.has_backward and not verdict.ok else verdict

    async def _build_for_check(self, task: Task, config: Config) -> tuple[list[Binary], list[Shape]]:
        """The config's own binaries, and the neighbouring shapes, whose binaries are compiled too."""
        settable = self._description.settable
        fixed = {*self._description.exact, *(() if settable is None else task.shape.keys() - settable)}
        near = neighbours(task.shape, fixed, partial(self._allowed, task, config))
        builds = (self._build(replace(task, shape=shape), config) for shape in (task.shape, *near))
        binaries, *_ = await asyncio.gather(*builds)
        return binaries, near

    async def _plan(self, task: Task, config: Config) -> tuple[str, ...]:
        return await self._builds.plan(self._target, task, config) if self._pool.on_card else ()

    async def _build(self, task: Task, config: Config) -> list[Binary]:
        return await self._builds.build(self._target, task, config, await self._plan(task, config))

    def _prepare(self, task: Task, after: asyncio.Event | None = None) -> asyncio.Future[None]:
        async def prepare() -> None:
            await asyncio.shield(asyncio.wrap_future(self._pool.started))
            if after:
                await after.wait()
            try:
                self._case_s[task] = await self._pool.measurer.call("prepare", self._target, task)
            except WorkerDied as death:
                raise Unmeasurable(f"while its inputs and reference were built, {death}") from None
            except TunerError as error:
                # A kernel that cannot be replayed is no mistake of the user's, and must not stop the others.
                raise Unmeasurable(str(error), mistake=not self._description.captured) from None

        if task not in self._prepared:
            self._prepared[task] = asyncio.create_task(prepare())
        return asyncio.shield(self._prepared[task])

    async def _measure(self, method: str, task: Task, *args: Any) -> Any:
        try:
            reply = await self._pool.measurer.call(method, self._target, task, *args)
        except WorkerDied as death:
            limit = self._pool.timeout_s
            late = Measurement("timeout", f"it ran for more than {limit:g} s (--timeout)", limit_s=limit)
            reply = late if death.timed_out else Measurement("crashed", str(death), doubtful=death.killed)
        return replace(reply, gate_version=GATE_VERSION) if isinstance(reply, Measurement) else reply


def _most(*counts: int | None) -> int | None:
    return max((count for count in counts if count is not None), default=None)


def _compile_failure(binaries: Sequence[Binary]) -> Measurement | None:
    failed = next((binary for binary in binaries if binary.status != "ok"), None)
    if failed is None:
        return None
    return Measurement(failed.status, failed.reason, doubtful=failed.doubtful, gate_version=GATE_VERSION)
