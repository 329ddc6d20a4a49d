"""Our strategy: decides which task tries what next, from the model's forecasts and what is compiled."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import Capacity, Problem
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task, key_of
from tuner.search.sampler.compiles import Compiles
from tuner.search.sampler.covariance import Floats
from tuner.search.sampler.encoding import Columns
from tuner.search.sampler.lane import Lane
from tuner.search.sampler.model import Model
from tuner.search.sampler.trends import CostTrend
from tuner.search.strategy import Strategy

_KNEE = 0.15  # of log latency; 0.05 and 0.5 replay about as well
_IDLE_FITS = 4  # in one call; with trials in flight it is one, so that compile slots are refilled promptly
_COMPILED_ROWS = 300
_DEAREST_CHECK = 3.0  # times the usual compile; a task does not wait for a slower one
_FAILED_ELSEWHERE = 0.02  # what is left of the hope for a config that has only ever failed
# Multiples of the model's uncertainty. Simulated on five matmul shapes, 1.4 reaches 0.995 of the optimum, 1.0 0.986.
_TRIALS_LEFT, _BOLDNESS = (0, 15, 50, 100), (0.5, 1.0, 1.0, 1.4)
# A compiled config is tried if it promises this share of what the best config does. A quota makes trials dear.
_FREE_SHARE, _QUOTA_SHARE = 0.05, 0.5


class Surrogate(Strategy):
    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._model = Model(problems, self._rng, _KNEE)
        self._compiles = Compiles(self._model.encoding.names)
        self._cost = CostTrend(self._model.encoding.columns)
        self._compile_times: list[tuple[Columns, float]] = []
        self._cost_due = 8
        self._lanes = {problem.task: Lane(problem, self._rng) for problem in problems}
        self._open = list(self._lanes)
        self._results = self._in_flight = self._fits_left = 0

    def expect(self, task: Task, config: Config) -> None:
        self._lanes[task].start(config)
        self._compiles.start(config)
        self._in_flight += 1

    def tell(self, trial: Trial) -> None:
        latency, lane = trial.measurement.latency_us, self._lanes.get(trial.task)
        loss = math.log(max(latency, 1e-3)) if trial.measurement.ok and latency is not None else math.inf
        self._model.observe(trial.task, trial.config, loss)
        if lane is None:
            return
        self._results += 1
        ran_here = key_of(trial.config) in lane.in_flight  # a stored trial's binary may be gone from the cache
        if ran_here and self._compiles.finish(trial) and trial.measurement.compile_s is not None:
            self._learn_cost(lane, trial.config, trial.measurement.compile_s)
        lane.finish(trial.config, loss)

    def _learn_cost(self, lane: Lane, config: Config, seconds: float) -> None:
        if (row := lane.domain.encode(config)) is not None:
            self._compile_times.append((self._model.encoding.of_rows(lane.domain, row[None])[0], seconds))
        if len(self._compile_times) >= self._cost_due:
            self._cost_due += self._cost_due // 4
            self._cost.fit(*map(np.array, zip(*self._compile_times, strict=True)))

    def ask(self, quota: Mapping[Task, int | None], room: Capacity) -> list[tuple[Task, Config]]:
        batch: list[tuple[Task, Config]] = []
        self._follow(quota)
        compiles, left = room.new_configs, dict(quota)
        ample = not self._in_flight and room.new_configs >= room.trials
        self._fits_left = _IDLE_FITS if not self._in_flight else 1
        # The tasks take turns, least served first, so that each learns from the others as it goes.
        lanes = [self._lanes[task] for task, count in quota.items() if count != 0]
        lanes.sort(key=lambda lane: lane.turn(left[lane.task] is None))
        while lanes and len(batch) < room.trials:
            lane = lanes.pop(0)
            count = left[lane.task]
            if choice := self._choose(lane, count, compiles > 0 or not self._in_flight, ample):
                config, compiled = choice
                self.expect(lane.task, config)
                batch.append((lane.task, config))
                compiles -= not compiled
                left[lane.task] = None if count is None else count - 1
                if count != 1:
                    lanes.append(lane)
        return batch

    def _follow(self, quota: Mapping[Task, int | None]) -> None:
        """The loop drops the trials of a task that it closes, and never tells of them."""
        for task in self._open:
            if task not in quota:
                for config in self._lanes[task].in_flight.values():
                    self._compiles.abandon(config)
        self._open = list(quota)
        self._in_flight = sum(len(self._lanes[task].in_flight) for task in quota)

    def _choose(self, lane: Lane, left: int | None, may_compile: bool, ample: bool) -> tuple[Config, bool] | None:
        """The task's next config, and whether it is compiled. With `ample` room, compiling is no constraint."""
        if lane.exhausted or lane.crowded(left):
            return None
        if lane.last_checks or (lane.last_checks is not None and lane.checking):
            return self._next_check(lane, may_compile)
        stale = lane.stale(self._results, len(self._lanes), thrifty=not ample and left is None)
        if stale and (self._fits_left > 0 or ample or not self._in_flight):
            self._fits_left -= 1
            self._refresh(lane, ample)
        if lane.forecast is None or not lane.configs or (lane.passed and not may_compile):
            return None
        # A last trial that only teaches is wasted, so the bets get safer as a quota runs out.
        gains = lane.forecast.gains(_BOLDNESS[-1] if left is None else float(np.interp(left, _TRIALS_LEFT, _BOLDNESS)))
        gains[self._compiles.never_ran(lane.configs)] *= _FAILED_ELSEWHERE
        compiled, compiling = self._compiles.states(lane.configs)
        if not ample and self._in_flight:
            new = ~compiled & ~compiling & may_compile
            gains = self._within_means(gains, lane.forecast.x, compiled, new, unlimited=left is None)
        if not gains.any():
            lane.passed = True
            return None
        place = int(gains.argmax())
        lane.draw(place, bool(compiled[place]))
        return lane.configs[place], bool(compiled[place])

    def _within_means(
        self, gains: Floats, x: Columns, compiled: NDArray[np.bool_], new: NDArray[np.bool_], unlimited: bool
    ) -> Floats:
        """The gains of the configs that may start now, and 0 for the others. `new` ones may take a compile slot."""
        if unlimited and gains[new].any():  # the slot must not go unused; the GPU has time for compiled ones too
            return np.where(new, gains / np.sqrt(self._cost.relative(x)), 0)
        worthy = gains >= gains.max() * (_FREE_SHARE if unlimited else _QUOTA_SHARE)
        return np.where(new | (compiled & worthy), gains, 0)

    def _refresh(self, lane: Lane, ample: bool) -> None:
        compiled = lane.rows_of(self._compiles.working if not ample else [])
        if len(compiled) > _COMPILED_ROWS:
            compiled = self._rng.choice(compiled, _COMPILED_ROWS, replace=False)
        favoured = np.concatenate([compiled, self._compiles.vary(lane.domain, compiled, self._rng)])
        lane.renew(self._model.forecast(lane.task, lane.pool, list(lane.in_flight.values()), favoured), self._results)

    def settled(self, task: Task) -> bool:
        lane = self._lanes[task]
        if not lane.settled(self._results, len(self._lanes)):
            lane.last_checks = None
            return False
        if not lane.last_checks and not lane.checking:
            lane.last_checks = self._last_checks(lane)
        return not lane.last_checks and not lane.checking

    def settling(self, task: Task) -> bool:
        return self._lanes[task].last_checks is not None

    def _last_checks(self, lane: Lane) -> list[Config]:
        """Whatever the model thinks of them: the other tasks' leaders, and the configs beside this one's.

        Where it has settled on a wrong optimum, the right one is nearly always among these.
        """
        leaders = (lane.domain.encode(other.leader) for other in self._lanes.values() if other.leader)
        rows = [row[None] for row in leaders if row is not None]
        if lane.leader and (own := lane.domain.encode(lane.leader)) is not None:
            rows.append(lane.pool.beside(own))
        if not rows:
            return []
        untried = lane.pool.untried(np.concatenate(rows))
        costs = self._cost.relative(self._model.encoding.of_rows(lane.domain, untried))
        return [lane.domain.decode(row) for row in untried[costs < _DEAREST_CHECK]]

    def _next_check(self, lane: Lane, may_compile: bool) -> tuple[Config, bool] | None:
        assert lane.last_checks is not None
        compiled, compiling = self._compiles.states(lane.last_checks)
        ready = np.flatnonzero(compiled | compiling | may_compile)
        if not len(ready):
            return None
        config = lane.last_checks.pop(ready[0])
        lane.checking.add(key_of(config))
        return config, bool((compiled | compiling)[ready[0]])
