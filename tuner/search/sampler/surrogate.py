"""Our strategy: decides which task tries what next, from the model's forecasts and what is compiled."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tuner.bench.interface import Problem, Room
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task, key_of
from tuner.search.sampler.compiles import Compiles
from tuner.search.sampler.lane import Lane
from tuner.search.sampler.model import Model
from tuner.search.sampler.trends import CostTrend
from tuner.search.strategy import Strategy

_KNEE = 0.15  # of log latency
_FITS_PER_ASK = 4
_COMPILED_ROWS = 300
_FAILED_ELSEWHERE = 0.02
_LAST_BOLDNESS = 0.5
_BOLDNESS = 1.0
_FAIR_SHARE = 0.1
_QUOTA_SHARE = 0.5


class Surrogate(Strategy):
    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._model = Model(problems, self._rng, _KNEE)
        self._compiles = Compiles(self._model.encoding.names)
        self._cost = CostTrend(self._model.encoding.columns)
        self._compile_times: list[tuple[np.ndarray, float]] = []
        self._cost_due = 8
        self._lanes = {problem.task: Lane(problem, self._rng) for problem in problems}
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
        if key_of(trial.config) in lane.in_flight:  # a stored trial's binary may be gone from the cache
            self._in_flight -= 1
            self._results += 1
            if self._compiles.finish(trial) and trial.measurement.compile_s is not None:
                self._learn_cost(lane, trial.config, trial.measurement.compile_s)
        lane.finish(trial.config, loss)

    def _learn_cost(self, lane: Lane, config: Config, seconds: float) -> None:
        if (row := lane.domain.encode(config)) is not None:
            self._compile_times.append((self._model.encoding.of_rows(lane.domain, row[None])[0], seconds))
        if len(self._compile_times) >= self._cost_due:
            self._cost_due += self._cost_due // 4
            self._cost.fit(*map(np.array, zip(*self._compile_times, strict=True)))

    def ask(self, quota: Mapping[Task, int | None], room: Room) -> list[tuple[Task, Config]]:
        batch: list[tuple[Task, Config]] = []
        compiles, left = room.new_configs, dict(quota)
        self._fits_left = _FITS_PER_ASK
        # The tasks take turns, least served first, so that each learns from the others as it goes.
        lanes = [self._lanes[task] for task, count in quota.items() if count != 0]
        lanes.sort(key=lambda lane: lane.turn(left[lane.task] is None))
        while lanes and len(batch) < room.trials:
            lane = lanes.pop(0)
            count = left[lane.task]
            if choice := self._choose(
                lane, count, compiles > 0 or not self._in_flight, room.new_configs >= room.trials
            ):
                config, compiled = choice
                self.expect(lane.task, config)
                batch.append((lane.task, config))
                compiles -= not compiled
                left[lane.task] = None if count is None else count - 1
                if count != 1:
                    lanes.append(lane)
        return batch

    def _choose(self, lane: Lane, left: int | None, may_compile: bool, ample: bool) -> tuple[Config, bool] | None:
        """The task's next config, and whether it is compiled. With `ample` room, compiling is no constraint."""
        if lane.exhausted or lane.crowded(left):
            return None
        if lane.stale(self._results, len(self._lanes)) and (self._fits_left > 0 or not self._in_flight):
            self._fits_left -= 1
            self._refresh(lane, ample)
        if lane.forecast is None or not lane.forecast.worth.any():
            return None
        if not may_compile and lane.passed:
            return None
        # A last trial that only teaches is wasted, so the bets get safer as a quota runs out.
        boldness = 1.0 if left is None else _LAST_BOLDNESS + (1 - _LAST_BOLDNESS) * min(1, left / 15)
        gains = lane.forecast.gains(_BOLDNESS * boldness)
        gains[self._compiles.never_ran(lane.configs)] *= _FAILED_ELSEWHERE
        compiled, compiling = self._compiles.states(lane.configs)
        if not ample and self._in_flight:
            fair = gains.max() * (_FAIR_SHARE if left is None else _QUOTA_SHARE)
            if left is None:
                gains = np.where(compiled, gains, gains / np.sqrt(self._cost.relative(lane.forecast.x)))
            # A free slot goes to a compile, since the GPU has time for compiled configs as well.
            usable = ~compiled & ~compiling if may_compile and left is None else ~compiling & (compiled | may_compile)
            if not gains[usable].any():
                usable = compiled
            gains = gains * (usable & (~compiled | (gains >= fair)))
        if not gains.any():
            lane.passed = True
            return None
        place = int(gains.argmax())
        lane.draw(place)
        return lane.configs[place], bool(compiled[place])

    def _refresh(self, lane: Lane, ample: bool) -> None:
        compiled = lane.rows_of(self._compiles.working if not ample else [])
        if len(compiled) > _COMPILED_ROWS:
            compiled = self._rng.choice(compiled, _COMPILED_ROWS, replace=False)
        favoured = np.concatenate([compiled, self._compiles.vary(lane.domain, compiled, self._rng)])
        lane.renew(self._model.forecast(lane.task, lane.pool, list(lane.in_flight.values()), favoured), self._results)

    def settled(self, task: Task) -> bool:
        return self._lanes[task].settled()
