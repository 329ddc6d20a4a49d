"""One task as a scheduler sees it: what it has tried, what it has in flight, and its current forecast."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tuner.bench.interface import Problem
from tuner.core.domain import Rows
from tuner.core.task import Config, Key, key_of
from tuner.search.sampler.gp.encoding import Floats, Indices
from tuner.search.sampler.gp.model import Forecast
from tuner.search.sampler.pool import Pool

# The stopping rule. docs/sampler.md has what it reaches in simulation.
_GAIN = 0.01  # less is noise
_MIN_TRIALS = 20
_MIN_SEARCH, _SHARING = 140, 0.5  # trials of all tasks together: this many, times their number to this power
_MIN_PATIENCE, _MAX_PATIENCE = 3, 100  # trials without a gain: the first if no config promises _MIN_PROMISE
# The promise is the expected improvement with the model's uncertainty times _DOUBT. After 40 simulated trials a matmul
# shape, 1% of those that promised under 0.004 were more than 3% behind, and a fifth of those that promised over 0.007.
_MIN_PROMISE, _DOUBT = 0.0035, 2.0
# With most of its configs this close to its best, a task has met a limit of the card, and needs only this many trials.
_CLOSE, _PLATEAU_TRIALS, _PLATEAU_PATIENCE = 0.03, 40, 20

_EXPLORATION = 1.2  # times the model's uncertainty, with no quota
_SPARING = 8  # with no quota, a fit waits for one more result for each this many tasks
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
        # For each of them: what it promises with no quota, its binary's number, and its relative compile time.
        self.gains: Floats = np.empty(0)
        self.binaries: Indices = np.empty(0, np.intp)
        self.costs: Floats = np.empty(0)
        self.last_checks: list[Config] | None = None  # to start before it may stop; None until it would
        self.checking: set[Key] = set()  # those of them in flight
        self._best = self._at_last_gain = self._promise = math.inf
        self._draws = self._results_at_fit = self._all_results_at_fit = 0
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
            best = min(self.losses, key=self.losses.__getitem__)
            self.leader = dict(best) if self.losses[best] < math.inf else None
            self._best = self._at_last_gain = self.losses[best]
            self.since_gain = 0
            self.forecast = self.last_checks = None
            self.gains[:] = 0
            return
        if self.in_flight.pop(key, None) is None:
            self._take(config)
        self.losses[key] = loss
        self.checking.discard(key)
        if loss < self._best:
            self.leader, self._best = config, loss
        self.since_gain += 1
        if loss < self._at_last_gain - _GAIN:
            self._at_last_gain, self.since_gain, self.last_checks = loss, 0, None

    def _take(self, config: Config) -> None:
        self._untaken.append(config)
        if self.forecast is not None and config in self.configs:
            place = self.configs.index(config)
            self.forecast.weight[place] = self.gains[place] = 0

    def rows_of(self, configs: Sequence[Config]) -> Rows:
        """The domain's rows for a list of configs that only ever grows."""
        self._rows += [row for row in map(self.domain.encode, configs[self._rows_seen :]) if row is not None]
        self._rows_seen = max(self._rows_seen, len(configs))
        return np.array(self._rows, np.int32).reshape(len(self._rows), len(self.domain.values))

    def renew(self, forecast: Forecast, configs: list[Config], all_results: int) -> None:
        self.forecast, self.configs = forecast, configs
        self.exhausted, self.gains = not configs, forecast.gains(_EXPLORATION)
        self._draws, self._results_at_fit, self._all_results_at_fit = 0, len(self.losses), all_results
        self._promise = float(forecast.gains(_DOUBT).max(initial=0))

    def draw(self, place: int) -> Config:
        assert self.forecast is not None
        self.forecast.draw(place)
        self._draws += 1
        self.gains = self.forecast.gains(_EXPLORATION) * (self._draws < _DRAWS_PER_FIT)
        return self.configs[place]

    def staleness(self, all_results: int, tasks: int, sparing: bool) -> float:
        """1 or more when it is time to fit again: at first after each result, and later after a share of them.

        `sparing` is for a bench that would wait: a fit for each result of 23 shapes takes longer than their compiles.
        """
        results = len(self.losses)
        if self.forecast is None or not self.gains.any():
            return math.inf
        own = (results - self._results_at_fit) / (1 + results // 60 + (tasks // _SPARING if sparing else 0))
        return max(own, (all_results - self._all_results_at_fit) / (1 + 3 * tasks + all_results // 20))

    def full(self, left: int | None) -> bool:
        """Whether to wait for results, so that a quota is not spent before anything is learned."""
        return len(self.in_flight) >= (_MAX_IN_FLIGHT if left is None else max(2, left // 4))

    def converged(self, all_results: int, tasks: int) -> bool:
        if self.exhausted:
            return not self.in_flight
        if tasks > 1 and self.since_gain >= _PLATEAU_PATIENCE and self._on_plateau():
            return True
        if len(self.losses) < _MIN_TRIALS or all_results < _MIN_SEARCH * tasks**_SHARING:
            return False
        return self.since_gain >= (_MIN_PATIENCE if self._promise < _MIN_PROMISE else _MAX_PATIENCE)

    def _on_plateau(self) -> bool:
        count = len(self.losses)
        return count >= _PLATEAU_TRIALS and 2 * sum(loss < self._best + _CLOSE for loss in self.losses.values()) > count
