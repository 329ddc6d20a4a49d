"""The surrogate's mode for compiles that take many seconds: few binaries, each tried wherever it can run."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tuner.bench.interface import Capacity, Problem
from tuner.core.binaries import BinaryKey
from tuner.core.domain import Rows
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task
from tuner.search.sampler.scheduler import Quota
from tuner.search.sampler.surrogate import SurrogateScheduler
from tuner.search.sampler.task_queue import TaskQueue

_SLOW_S = 15.0  # of the median compile; up to this, trying few configs and stopping early ends sooner
# With no budget, no compile starts that would end later than this, once there are enough binaries to choose from.
_HORIZON_S, _MIN_BINARIES = 280.0, 14
_OVERDUE = 1.25  # times the median compile; the finals do not wait for a slower one
_OPTIONS = 64  # of one binary on one task; more are sampled
_SAMPLE = 500  # of a task's untried configs, among which the next binaries are chosen
_MIN_SHARE = 0.3  # of a binary's expected gain for a task that still counts once another was chosen for that task

_Choice = tuple[Task, Config]


class SlowCompileScheduler(SurrogateScheduler):
    """The same as its base class while compiles are quick, and under a quota of trials."""

    def __init__(self, problems: Sequence[Problem], rng: np.random.Generator) -> None:
        super().__init__(problems, rng)
        self._began = self._last_compile = time.monotonic()
        self._probed: set[str] = set()
        self._free: dict[Task, list[Config]] = {}  # untried, and needing no compile; a missing task is out of date
        self._listed: dict[tuple[Task, str, tuple[str, ...]], Rows] = {}  # by binary and compile-time parameters
        self._all_started = self._closing = False

    def finish(self, trial: Trial) -> None:
        known = self._compiles
        before = len(known.first), len(known.first_passed), known.keys.compile_time
        super().finish(trial)
        if before != (len(known.first), len(known.first_passed), known.keys.compile_time):
            self._free.clear()
            self._all_started = False

    def schedule(self, quota: Quota, capacity: Capacity) -> Iterator[Task]:
        if self._compiles.median_s < _SLOW_S or any(left is not None for left in quota.values()):
            yield from super().schedule(quota, capacity)
            return
        self._set_open(quota)
        queues, size = [self.queues[task] for task in quota], 0
        if capacity.new_configs and not (self._closing or self._all_started):
            wanted = min(capacity.new_configs, capacity.trials)
            for task, config in islice(self._new_binaries(queues), wanted):
                self._chosen, size, self._last_compile = config, size + 1, time.monotonic()
                yield task
            self._all_started = size < wanted
            self._free.clear()  # a probe may have been among them
        for queue in queues:
            free = self._free_for(queue)
            while free and size < capacity.trials:
                self._chosen, size = free.pop(), size + 1
                yield queue.task

    def settled(self, task: Task) -> bool:
        now, usual_s = time.monotonic(), self._compiles.median_s
        if usual_s < _SLOW_S:
            return super().settled(task)
        self._closing = now + usual_s > self._began + _HORIZON_S and len(self._compiles.first) >= _MIN_BINARIES
        if not (self._closing or self._all_started) or self._free_for(self.queues[task]):
            return False
        # Another task's binary may yet serve this one.
        awaited = self._awaited()
        if awaited and self._closing and now > self._last_compile + _OVERDUE * usual_s:
            return not awaited & self._built()
        return not awaited

    def _awaited(self) -> set[BinaryKey]:
        """The binaries of the trials in flight."""
        return {self._compiles.binary_of(task, c) for task in self._open for c in self.queues[task].in_flight.values()}

    def _built(self) -> set[BinaryKey]:
        return {self._compiles.binary_of(trial.task, trial.config) for trial in self._compiles.first.values()}

    def _free_for(self, queue: TaskQueue) -> list[Config]:
        """Every working binary, with every run-time option."""
        if queue.task not in self._free:
            rows = [np.empty((0, len(queue.domain.values)), np.int32)]
            for binary, trial in self._compiles.first_passed.items():
                if (key := (queue.task, binary, tuple(self._compiles.keys.compile_time))) not in self._listed:
                    self._listed[key] = self._options(queue, trial)
                rows.append(self._listed[key])
            self._free[queue.task] = list(map(queue.domain.decode, queue.pool.untried(np.concatenate(rows))))
        return self._free[queue.task]

    def _options(self, queue: TaskQueue, trial: Trial) -> Rows:
        """The task's configs that run that trial's binary."""
        same = self._compiles.binary_of(queue.task, trial.config) == self._compiles.binary_of(trial.task, trial.config)
        if not same or (row := queue.domain.encode(trial.config)) is None:
            return np.empty((0, len(queue.domain.values)), np.int32)
        rows = row[None]
        for place, (name, listed) in enumerate(queue.domain.values.items()):
            if name not in self._compiles.keys.compile_time:
                rows = np.repeat(rows, len(listed), axis=0)
                rows[:, place] = np.arange(len(rows)) % len(listed)
                rows = rows[self._rng.permutation(len(rows))[: _OPTIONS**2]]
        return rows[queue.domain.allows(rows)][:_OPTIONS]

    def _new_binaries(self, queues: Sequence[TaskQueue]) -> Iterator[_Choice]:
        """A trial for each binary that is neither built nor under way, most wanted first."""
        taken = self._built() | self._awaited()
        for choice in self._probes(taken):
            taken.add(self._compiles.binary_of(*choice))
            yield choice
        gains = {queue.task: self._gains(queue, taken) for queue in queues}
        served: defaultdict[Task, float] = defaultdict(float)  # what the binaries chosen so far promise each task
        while any(gains.values()):
            totals: Counter[BinaryKey] = Counter()
            for task, own in gains.items():
                totals.update({b: max(gain - served[task], _MIN_SHARE * gain) for b, (gain, _) in own.items()})
            ((binary, _),) = totals.most_common(1)
            wanting = {task: own.pop(binary) for task, own in gains.items() if binary in own}
            for task, (gain, _) in wanting.items():
                served[task] = max(served[task], gain)
            task = max(wanting, key=lambda task: wanting[task][0])
            yield task, wanting[task][1]

    def _probes(self, taken: set[BinaryKey]) -> Iterator[_Choice]:
        """A working config with one parameter changed shows whether that needs a compile. Each is probed once."""
        for trial in self._compiles.first_passed.values():
            queue = self.queues[trial.task]
            if trial.task not in self._open or (row := queue.domain.encode(trial.config)) is None:
                continue
            for config in map(queue.domain.decode, queue.pool.untried(queue.pool.around(row[None]))):
                changed = {name for name in config if config[name] != trial.config[name]} - self._probed
                if changed and self._compiles.binary_of(trial.task, config) not in taken:
                    self._probed |= changed
                    yield trial.task, config

    def _gains(self, queue: TaskQueue, taken: set[BinaryKey]) -> dict[BinaryKey, tuple[float, Config]]:
        """What each new binary is expected to save this task, and with which config."""
        task, decode = queue.task, queue.domain.decode
        rows = {self._compiles.binary_of(task, decode(row)): row for row in queue.pool.sample(_SAMPLE)}
        if not (new := [row for binary, row in rows.items() if binary not in taken]):
            return {}
        forecast = self.model.forecast(task, queue.pool, list(queue.in_flight.values()), np.array(new))
        gains = forecast.gains(1.0) / self._cost.relative(forecast.x)
        ranked = ((float(gains[place]), decode(forecast.rows[place])) for place in np.argsort(gains))
        best = {self._compiles.binary_of(task, config): (gain, config) for gain, config in ranked}
        return {binary: found for binary, found in best.items() if binary not in taken}
