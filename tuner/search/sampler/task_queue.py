"""One task as a scheduler sees it: what it has tried, what it has in flight, and its current forecast."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tuner.bench.interface import Problem
from tuner.core.domain import Rows
from tuner.core.task import Config, Key, key_of
from tuner.search.sampler.gp.model import Forecast
from tuner.search.sampler.pool import Pool

# The stopping rule. docs/sampler.md has what it reaches in simulation.
_GAIN = 0.01  # less is noise
_MIN_TRIALS = 50
_MIN_SEARCH, _SHARING = 140, 0.7  # trials of all tasks together: this many, times their number to this power
_PATIENCE, _MAX_PATIENCE = 20, 40  # trials without a gain: the first if no config promises _MIN_PROMISE
_MIN_PROMISE = 0.002
# With this many configs this close to its best, a task has met a limit of the card, and needs only this many trials.
_PLATEAU, _CLOSE, _PLATEAU_TRIALS = 8, 0.03, 40

_MAX_IN_FLIGHT = 32
_DRAWS_PER_FIT = 12


class TaskQueue:
    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.task, self.domain, self._rng = problem.task, problem.domain, rng
        self.in_flight: dict[Key, Config] = {}
        self.losses: dict[Key, float] = {}
        self.since_gain = 0  # trials
        self.leader: Config | None = None
        self.exhausted = False
        self.forecast: Forecast | None = None
        self.configs: list[Config] = []  # those of the forecast
        self.needs_compile = False  # the forecast holds no compiled config that is worth a trial
        self.compiles = 0
        self.last_checks: list[Config] | None = None  # to start before it may stop; None until it would
        self.checking: set[Key] = set()  # those of them in flight
        self._at_last_gain = self._promise = math.inf
        self._draws = self._results_at_fit = self._all_results_at_fit = 0
        self._fastest = [math.inf] * _PLATEAU  # the least losses, in order
        self._untaken: list[Config] = []
        self._rows: list[Rows] = []
        self._rows_seen = 0

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.domain, self._rng)

    @property
    def pool(self) -> Pool:
        """Listing a domain takes a while, so it waits for the task's first turn."""
        while self._untaken:
            self._pool.take(self._untaken.pop())
        return self._pool

    @property
    def started(self) -> int:
        return len(self.losses) + len(self.in_flight)

    def start(self, config: Config) -> None:
        self.in_flight[key_of(config)] = config
        self._take(config)
        if self.last_checks and config in self.last_checks:
            self.last_checks.remove(config)
            self.checking.add(key_of(config))

    def finish(self, config: Config, loss: float) -> None:
        key = key_of(config)
        if key in self.losses:  # the finals rejected it, so the task starts again from its best other config
            self.losses[key] = loss
            self._fastest = sorted([*self.losses.values(), *[math.inf] * _PLATEAU])[:_PLATEAU]
            best = min(self.losses, key=self.losses.__getitem__)
            self.leader = dict(best) if self.losses[best] < math.inf else None
            self._at_last_gain, self.since_gain = self._fastest[0], 0
            self.forecast = self.last_checks = None
            return
        if self.in_flight.pop(key, None) is None:
            self._take(config)
        self.losses[key] = loss
        self.checking.discard(key)
        if loss < self._fastest[0]:
            self.leader, self.last_checks = config, None
        self._fastest = sorted([*self._fastest, loss])[:_PLATEAU]
        self.since_gain += 1
        if loss < self._at_last_gain - _GAIN:
            self._at_last_gain, self.since_gain = loss, 0

    def _take(self, config: Config) -> None:
        self._untaken.append(config)
        if self.forecast is not None and config in self.configs:
            self.forecast.weight[self.configs.index(config)] = 0

    def rows_of(self, configs: Sequence[Config]) -> Rows:
        """The domain's rows for a list of configs that only ever grows."""
        self._rows += [row for row in map(self.domain.encode, configs[self._rows_seen :]) if row is not None]
        self._rows_seen = max(self._rows_seen, len(configs))
        return np.array(self._rows, np.int32).reshape(len(self._rows), len(self.domain.values))

    def renew(self, forecast: Forecast, all_results: int) -> None:
        self.forecast, self.configs = forecast, [self.domain.decode(row) for row in forecast.rows]
        self.exhausted, self.needs_compile = not self.configs, False
        self._draws, self._results_at_fit, self._all_results_at_fit = 0, len(self.losses), all_results
        self._promise = float(forecast.gains(1.0).max(initial=0))

    def draw(self, place: int) -> Config:
        assert self.forecast is not None
        self.forecast.draw(place)
        self._draws += 1
        return self.configs[place]

    def stale(self, all_results: int, tasks: int, sparing: bool) -> bool:
        """Whether to fit again: at first after each result, and later after a share of them.

        `sparing` is for a bench that would wait: a fit for each result of 23 shapes takes longer than their compiles.
        """
        results = len(self.losses)
        return (
            self.forecast is None
            or results - self._results_at_fit > results // 60 + (tasks // 5 if sparing else 0)
            or all_results - self._all_results_at_fit > 3 * tasks + all_results // 20
            or self._draws >= _DRAWS_PER_FIT
            or not self.forecast.weight.any()
        )

    def full(self, left: int | None) -> bool:
        """Whether to wait for results, so that a quota is not spent before anything is learned."""
        return len(self.in_flight) >= (_MAX_IN_FLIGHT if left is None else max(2, left // 4))

    def converged(self, all_results: int, tasks: int) -> bool:
        if self.exhausted:
            return not self.in_flight
        if tasks > 1 and len(self.losses) >= _PLATEAU_TRIALS and self._fastest[-1] < self._fastest[0] + _CLOSE:
            return self.since_gain >= _PATIENCE
        enough = len(self.losses) >= _MIN_TRIALS and all_results >= _MIN_SEARCH * tasks**_SHARING
        return enough and self.since_gain >= (_PATIENCE if self._promise < _MIN_PROMISE else _MAX_PATIENCE)
