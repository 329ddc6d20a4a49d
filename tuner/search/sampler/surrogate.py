"""The surrogate's scheduler: which task goes next, and which of its forecast configs may start now."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import Capacity, Problem
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task, key_of
from tuner.search.sampler.compiles import Compiles, Values
from tuner.search.sampler.gp.encoding import Columns, Floats
from tuner.search.sampler.gp.model import CostTrend, Model
from tuner.search.sampler.scheduler import Quota, Scheduler, loss_of
from tuner.search.sampler.task_queue import TaskQueue

_LOSS_SCALE = 0.15  # of log latency; 0.05 and 0.5 replay about as well
_IDLE_FITS = 4  # in one call; with trials in flight it is one, so that compile slots are refilled promptly
_COMPILED_ROWS = 300
_SLOWEST_CHECK = 3.0  # times the usual compile; a task does not wait for a slower one
_FAILED_ELSEWHERE = 0.02  # multiplies the expected gain of a config that has only ever failed
# Multiples of the model's uncertainty. Simulated on five matmul shapes, 1.4 reaches 0.995 of the optimum, 1.0 0.986.
_TRIALS_LEFT, _EXPLORATION = (0, 15, 50, 100), (0.5, 1.0, 1.0, 1.4)
# A compiled config is tried if it promises this share of what the best config does. A quota makes trials scarce.
_FREE_SHARE, _QUOTA_SHARE = 0.05, 0.5


class SurrogateScheduler(Scheduler):
    def __init__(
        self, problems: Sequence[Problem], rng: np.random.Generator, loss_scale: float | None = _LOSS_SCALE
    ) -> None:
        super().__init__(problems, rng)
        self.model = Model(problems, rng, loss_scale)
        self._compiles = Compiles(self.model.encoding.names)
        self._cost = CostTrend(self.model.encoding.columns)
        self._compile_times: list[tuple[Columns, float]] = []
        self._cost_due = 8
        self._open = list(self.queues)
        self._values: dict[Task, list[Values]] = {}  # of each forecast's configs
        self._results = self._in_flight = self._fits_left = self._compile_slots = 0
        # For the task whose study is being asked: a config that it must try, or the gains of its forecast's configs.
        self._candidates: Config | Floats = {}

    def choose(self, task: Task) -> Config:
        """The best of the scheduled task's candidates."""
        if isinstance(self._candidates, dict):
            return self._candidates
        queue = self.queues[task]
        config = queue.draw(int(self._candidates.argmax()))
        if not self._compiles.states([self._compiles.values(config)])[0][0]:
            queue.compiles += 1
            self._compile_slots -= 1
        return config

    def may_start(self, task: Task, config: Config) -> bool:
        """Its own candidates obey the rules, and evaluating those again would cost as much as asking the study."""
        queue, key = self.queues[task], key_of(config)
        known = config == self._candidates if isinstance(self._candidates, dict) else config in queue.configs
        return key not in queue.losses and key not in queue.in_flight if known else super().may_start(task, config)

    def recall(self, trial: Trial) -> None:
        self.model.observe(trial.task, trial.config, loss_of(trial.measurement.latency_us))
        super().recall(trial)

    def start(self, task: Task, config: Config) -> None:
        super().start(task, config)
        self._compiles.start(config)
        self._in_flight += 1

    def finish(self, trial: Trial) -> None:
        queue, key = self.queues[trial.task], key_of(trial.config)
        if key in queue.in_flight and self._compiles.finish(trial) and trial.measurement.compile_s is not None:
            self._learn_cost(queue, trial.config, trial.measurement.compile_s)
        if key not in queue.losses:
            self._results += 1
            self._compiles.learn(trial)
        super().finish(trial)

    def _learn_cost(self, queue: TaskQueue, config: Config, seconds: float) -> None:
        if (row := queue.domain.encode(config)) is not None:
            self._compile_times.append((self.model.encoding.of_rows(queue.domain, row[None])[0], seconds))
        if len(self._compile_times) >= self._cost_due:
            self._cost_due += self._cost_due // 4
            self._cost.fit(*map(np.array, zip(*self._compile_times, strict=True)))

    def schedule(self, quota: Quota, capacity: Capacity) -> Iterator[Task]:
        self._set_open(quota)
        self._compile_slots, left, size = capacity.new_configs, dict(quota), capacity.trials
        ample = not self._in_flight and capacity.new_configs >= capacity.trials
        self._fits_left = _IDLE_FITS if not self._in_flight else 1
        # The tasks take turns, so that each learns from the others. They share the compiles evenly, or else the trials.
        queues = [self.queues[task] for task, count in quota.items() if count != 0]
        queues.sort(key=lambda queue: queue.compiles if left[queue.task] is None else queue.started)
        while queues and size > 0:
            queue = queues.pop(0)
            count = left[queue.task]
            if self._find_candidates(queue, count, ample):
                yield queue.task
                size -= 1
                left[queue.task] = None if count is None else count - 1
                if count != 1:
                    queues.append(queue)

    def _set_open(self, quota: Quota) -> None:
        """The loop drops the trials of a task that it closes, and never tells of them."""
        for task in self._open:
            if task not in quota:
                for config in self.queues[task].in_flight.values():
                    self._compiles.abandon(config)
        self._open = list(quota)
        self._in_flight = sum(len(self.queues[task].in_flight) for task in quota)

    def _find_candidates(self, queue: TaskQueue, left: int | None, ample: bool) -> bool:
        """Returns whether the task has a config that may start now. With `ample` capacity, any may be compiled."""
        may_compile = self._compile_slots > 0 or not self._in_flight
        if queue.exhausted or queue.full(left):
            return False
        if queue.last_checks or (queue.last_checks is not None and queue.checking):
            return self._find_check(queue.last_checks, may_compile)
        stale = queue.stale(self._results, len(self.queues), sparing=not ample and left is None)
        if stale and (self._fits_left > 0 or ample or not self._in_flight):
            self._fits_left -= 1
            self._refresh(queue, ample)
        if queue.forecast is None or not queue.configs or (queue.needs_compile and not may_compile):
            return False
        # What the last trials teach is never used, so there is less exploration as a quota runs out.
        exploration = _EXPLORATION[-1] if left is None else float(np.interp(left, _TRIALS_LEFT, _EXPLORATION))
        gains = queue.forecast.gains(exploration)
        gains[self._compiles.never_ran(self._values[queue.task])] *= _FAILED_ELSEWHERE
        if not ample and self._in_flight:
            compiled, compiling = self._compiles.states(self._values[queue.task])
            new = ~compiled & ~compiling & may_compile
            gains = self._startable(gains, queue.forecast.x, compiled, new, unlimited=left is None)
        self._candidates = gains
        queue.needs_compile |= not gains.any()
        return bool(gains.any())

    def _startable(
        self, gains: Floats, x: Columns, compiled: NDArray[np.bool_], new: NDArray[np.bool_], unlimited: bool
    ) -> Floats:
        """The gains of the configs that may start now, and 0 for the others. `new` ones may take a compile slot."""
        if unlimited and gains[new].any():  # the slot must not go unused; the GPU has time for compiled ones too
            return np.where(new, gains / np.sqrt(self._cost.relative(x)), 0)
        promising = gains >= gains.max() * (_FREE_SHARE if unlimited else _QUOTA_SHARE)
        return np.where(new | (compiled & promising), gains, 0)

    def _refresh(self, queue: TaskQueue, ample: bool) -> None:
        compiled = queue.rows_of(self._compiles.working if not ample else [])
        if len(compiled) > _COMPILED_ROWS:
            compiled = self._rng.choice(compiled, _COMPILED_ROWS, replace=False)
        favoured = np.concatenate([compiled, self._compiles.vary(queue.domain, compiled, self._rng)])
        forecast = self.model.forecast(queue.task, queue.pool, list(queue.in_flight.values()), favoured)
        queue.renew(forecast, self._results)
        self._values[queue.task] = list(map(self._compiles.values, queue.configs))

    def schedule_now(self, task: Task) -> None:
        """For a caller that asks when it likes, and compiles nothing. Once every config was tried, any may repeat."""
        queue = self.queues[task]
        self._refresh(queue, ample=True)
        if queue.forecast is not None and queue.configs:
            self._candidates = queue.forecast.gains(1.0)
        else:
            self._candidates = queue.domain.decode(queue.domain.candidates(1, self._rng)[0][0])

    def settled(self, task: Task) -> bool:
        queue = self.queues[task]
        if not queue.converged(self._results, len(self.queues)):
            queue.last_checks = None
            return False
        if not queue.last_checks and not queue.checking:
            queue.last_checks = self._last_checks(queue)
        return not queue.last_checks and not queue.checking

    def _last_checks(self, queue: TaskQueue) -> list[Config]:
        """The other tasks' best configs, and those beside this one's, whatever the model predicts for them.

        Where it has settled on a wrong optimum, the right one is nearly always among these.
        """
        leaders = (queue.domain.encode(other.leader) for other in self.queues.values() if other.leader)
        rows = [row[None] for row in leaders if row is not None]
        if queue.leader and (own := queue.domain.encode(queue.leader)) is not None:
            rows.append(queue.pool.beside(own))
        if not rows:
            return []
        untried = queue.pool.untried(np.concatenate(rows))
        costs = self._cost.relative(self.model.encoding.of_rows(queue.domain, untried))
        return [queue.domain.decode(row) for row in untried[costs < _SLOWEST_CHECK]]

    def _find_check(self, checks: Sequence[Config], may_compile: bool) -> bool:
        free = np.logical_or(*self._compiles.states(list(map(self._compiles.values, checks))))
        for place in np.flatnonzero(free | may_compile)[:1]:
            self._candidates = checks[place]
            self._compile_slots -= not free[place]
            return True
        return False
