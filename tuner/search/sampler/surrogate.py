"""The surrogate's scheduler: which task goes next, and which of its forecast configs may start now."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tuner.bench.interface import Capacity, Problem
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task, key_of
from tuner.search.sampler.allocation import Candidates
from tuner.search.sampler.compiles import Compiles
from tuner.search.sampler.gp.encoding import Columns
from tuner.search.sampler.gp.model import CostTrend, Model
from tuner.search.sampler.scheduler import Quota, Scheduler, loss_of
from tuner.search.sampler.task_queue import TaskQueue

_LOSS_SCALE = (
    0.1  # of log latency; after 7 simulated seconds, 23 matmul shapes are 1.3% behind at 0.15 and 1.8% at 0.35
)
_IDLE_FITS = 4  # in one call; with trials in flight it is one, so that compile slots are refilled promptly
_COMPILED_ROWS = 300
_SLOWEST_CHECK = 3.0  # times the usual compile; a task does not wait for a slower one
_FAILED_ELSEWHERE = 0.02  # multiplies the expected gain of a config that has only ever failed
# Multiples of the model's uncertainty, by the trials that a quota has left.
_TRIALS_LEFT, _EXPLORATION = (0, 15, 50, 100), (0.5, 1.0, 1.0, 1.4)
# A compiled config is tried if it promises this share of what the latest compiles did. After 7 simulated seconds, 23
# matmul shapes are 1.1% behind at 0.1 and 1.3% at 0.3. A quota makes trials scarce, and the share is then of what the
# task's best config promises.
_FREE_SHARE, _QUOTA_SHARE = 0.1, 0.5
_SMOOTHING = 0.3  # the weight of the newest compile in that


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
        self._results = self._in_flight = self._fits_left = self._compile_slots = 0
        self._compile_gain = 0.0  # what the latest compiles promised
        self._chosen: Config = {}  # for the task whose study is being asked

    def choose(self, task: Task) -> Config:
        return self._chosen

    def may_start(self, task: Task, config: Config) -> bool:
        """Its own choice obeys the rules, and evaluating those again would cost as much as asking the study."""
        queue, key = self.queues[task], key_of(config)
        if config != self._chosen:
            return super().may_start(task, config)
        return key not in queue.losses and key not in queue.in_flight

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
            if self._compiles.learn(trial):
                for each in self.queues.values():
                    each.binaries = self._compiles.numbers(list(map(self._compiles.values, each.configs)))
        super().finish(trial)

    def _learn_cost(self, queue: TaskQueue, config: Config, seconds: float) -> None:
        if (row := queue.domain.encode(config)) is not None:
            self._compile_times.append((self.model.encoding.of_rows(queue.task, queue.domain, row[None])[0], seconds))
        if len(self._compile_times) >= self._cost_due:
            self._cost_due += self._cost_due // 4
            self._cost.fit(*map(np.array, zip(*self._compile_times, strict=True)))

    def schedule(self, quota: Quota, capacity: Capacity) -> Iterator[Task]:
        self._set_open(quota)
        self._compile_slots, self._fits_left = capacity.new_configs, 1 if self._in_flight else _IDLE_FITS
        ample = not self._in_flight and capacity.new_configs >= capacity.trials
        if ample or any(left is not None for left in quota.values()):
            return self._take_turns(quota, capacity.trials, ample)
        return islice(self._by_gain([self.queues[task] for task in quota]), capacity.trials)

    def _set_open(self, quota: Quota) -> None:
        """The loop drops the trials of a task that it closes, and never tells of them."""
        for task in self._open:
            if task not in quota:
                for config in self.queues[task].in_flight.values():
                    self._compiles.abandon(config)
        self._open = list(quota)
        self._in_flight = sum(len(self.queues[task].in_flight) for task in quota)

    def _take_turns(self, quota: Quota, size: int, ample: bool) -> Iterator[Task]:
        """The tasks share the trials evenly, so that each learns from the others."""
        left = dict(quota)
        queues = [self.queues[task] for task, count in quota.items() if count != 0]
        queues.sort(key=lambda queue: queue.started)
        while queues and size > 0:
            queue = queues.pop(0)
            count = left[queue.task]
            if self._find_candidate(queue, count, ample):
                yield queue.task
                size -= 1
                left[queue.task] = None if count is None else count - 1
                if count != 1:
                    queues.append(queue)

    def _find_candidate(self, queue: TaskQueue, left: int | None, ample: bool) -> bool:
        """Returns whether the task has a config that may start now. With `ample` capacity, any may be compiled."""
        if queue.exhausted or queue.full(left):
            return False
        if queue.last_checks or queue.checking:
            return self._find_check(queue)
        stale = queue.staleness(self._results, len(self.queues), sparing=False) >= 1
        if stale and (self._fits_left > 0 or not self._in_flight or ample):
            self._fits_left -= 1
            self._refresh(queue, ample)
        if queue.forecast is None or not queue.configs:
            return False
        # What the last trials teach is never used, so there is less exploration as a quota runs out.
        exploration = _EXPLORATION[-1] if left is None else float(np.interp(left, _TRIALS_LEFT, _EXPLORATION))
        gains = queue.forecast.gains(exploration)
        if not ample and self._in_flight:
            compiled = self._compiles.compiled(queue.binaries)
            new = ~self._compiles.started(queue.binaries) & self._may_compile
            gains = np.where(new | (compiled & (gains >= gains.max() * _QUOTA_SHARE)), gains, 0)
        if gains.any():
            self._draw(queue, int(gains.argmax()))
        return bool(gains.any())

    @property
    def _may_compile(self) -> bool:
        return self._compile_slots > 0 or not self._in_flight

    def _draw(self, queue: TaskQueue, place: int) -> None:
        self._chosen = queue.draw(place)
        self._compile_slots -= not self._compiles.started(queue.binaries[place : place + 1])[0]

    def _by_gain(self, queues: Sequence[TaskQueue]) -> Iterator[Task]:
        """The last checks come first, then the compiles, and then the configs that need none."""
        for queue in queues:
            while self._find_check(queue):
                yield queue.task
        queues = [q for q in queues if not (q.exhausted or q.last_checks or q.checking or q.full(None))]
        self._refresh_stalest(queues)
        if not (queues := [queue for queue in queues if queue.forecast is not None and queue.configs]):
            return
        candidates = Candidates(queues, self._compiles)
        while self._may_compile:
            if (place := candidates.best_to_compile()) is None:
                self._compile_gain = 0.0
                break
            self._compile_gain += _SMOOTHING * (candidates.gains[place] - self._compile_gain)
            yield self._take(candidates, place)
        informed = self._results > 0  # until then the choices are random, and one task is enough for each
        while (place := candidates.best_compiled(_FREE_SHARE * self._compile_gain, informed)) is not None:
            yield self._take(candidates, place)

    def _take(self, candidates: Candidates, place: int) -> Task:
        queue, own_place = candidates.locate(place)
        self._draw(queue, own_place)
        candidates.update(place)
        return queue.task

    def _refresh_stalest(self, queues: Sequence[TaskQueue]) -> None:
        """With nothing in flight, it goes on until some task has a config to offer."""
        staleness = {queue: queue.staleness(self._results, len(self.queues), sparing=True) for queue in queues}
        for queue in sorted(queues, key=staleness.__getitem__, reverse=True):
            busy = self._in_flight or any(each.gains.any() for each in queues)
            if staleness[queue] < 1 or (self._fits_left <= 0 and busy):
                return
            self._fits_left -= 1
            self._refresh(queue, ample=False)

    def _refresh(self, queue: TaskQueue, ample: bool) -> None:
        compiled = queue.rows_of(self._compiles.working if not ample else [])
        if len(compiled) > _COMPILED_ROWS:
            compiled = self._rng.choice(compiled, _COMPILED_ROWS, replace=False)
        favoured = np.concatenate([compiled, self._compiles.vary(queue.domain, compiled, self._rng)])
        forecast = self.model.forecast(queue.task, queue.pool, list(queue.in_flight.values()), favoured)
        configs = [queue.domain.decode(row) for row in forecast.rows]
        values = list(map(self._compiles.values, configs))
        forecast.weight[self._compiles.never_ran(values)] *= _FAILED_ELSEWHERE
        queue.renew(forecast, configs, self._results)
        queue.binaries, queue.costs = self._compiles.numbers(values), self._cost.relative(forecast.x)

    def schedule_now(self, task: Task) -> None:
        """For a caller that asks when it likes, and compiles nothing. Once every config was tried, any may repeat."""
        queue = self.queues[task]
        self._refresh(queue, ample=True)
        if queue.forecast is not None and queue.configs:
            self._chosen = queue.draw(int(queue.forecast.gains(1.0).argmax()))
        else:
            self._chosen = queue.domain.decode(queue.domain.candidates(1, self._rng)[0][0])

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
        costs = self._cost.relative(self.model.encoding.of_rows(queue.task, queue.domain, untried))
        return [queue.domain.decode(row) for row in untried[costs < _SLOWEST_CHECK]]

    def _find_check(self, queue: TaskQueue) -> bool:
        if not (checks := queue.last_checks):
            return False
        free = self._compiles.started(self._compiles.numbers(list(map(self._compiles.values, checks))))
        for place in np.flatnonzero(free | self._may_compile)[:1]:
            self._chosen = checks[place]
            self._compile_slots -= not free[place]
            return True
        return False
