"""Optuna's own samplers as a strategy: one study for each task."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tuner.bench.interface import Capacity, Problem
from tuner.core.domain import Domain, Rows
from tuner.core.measurement import Trial
from tuner.core.task import Config, Key, Task, key_of
from tuner.search.sampler.encoding import as_number
from tuner.search.sampler.pool import Pool
from tuner.search.strategy import Strategy

_NEAREST_OF = 2000
_DRAWS = 4  # then the nearest config left stands in, since a sampler that has converged repeats itself for ever
_PATIENCE = 100  # trials in a row that gain under 1%


class _TaskStudy:
    """Optuna sees each parameter as a position in its list: ordered for numbers, categorical for the rest."""

    def __init__(self, domain: Domain, sampler: optuna.samplers.BaseSampler, rng: np.random.Generator) -> None:
        self._study = optuna.create_study(sampler=sampler)
        self._pool = Pool(domain, rng)
        self._orders: list[list[int]] = [order.tolist() for order in self._pool.orders]
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(range(len(listed)))
            if None in map(as_number, listed)
            else IntDistribution(0, len(listed) - 1)
            for name, listed in domain.values.items()
        }
        self.running: dict[Key, optuna.Trial | None] = {}
        self._best = math.inf
        self.since_gain = 0

    def ask(self) -> Config | None:
        left = self._pool.sample(_NEAREST_OF)
        if not len(left):
            return None
        for draw in range(_DRAWS):
            trial = self._study.ask(self._distributions)
            chosen = zip(self._orders, self._distributions, strict=True)
            row: Rows = np.array([order[trial.params[name]] for order, name in chosen], np.int32)
            if len(self._pool.untried(row[None])):
                break
            if draw < _DRAWS - 1:
                self._study.tell(trial, state=TrialState.FAIL)
        else:
            row = left[np.argmin((left != row).sum(axis=1))]
        config = self._pool.domain.decode(row)
        self.start(config, trial)
        return config

    def start(self, config: Config, trial: optuna.Trial | None = None) -> None:
        self._pool.take(config)
        self.running[key_of(config)] = trial

    def tell(self, config: Config, latency: float) -> None:
        self._pool.take(config)
        self.since_gain = 0 if latency < 0.99 * self._best else self.since_gain + 1
        self._best = min(self._best, latency)
        if (trial := self.running.pop(key_of(config), None)) is not None:
            self._study.tell(trial, latency)
        elif (row := self._pool.domain.encode(config)) is not None:
            places = zip(self._distributions, self._orders, row.tolist(), strict=True)
            params = {name: order.index(place) for name, order, place in places}
            self._study.add_trial(optuna.create_trial(params=params, distributions=self._distributions, value=latency))


class Studies(Strategy):
    def __init__(self, sampler_class: str, problems: Sequence[Problem], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)  # else a line for every trial
        rng = np.random.default_rng(seed)
        sampler = getattr(optuna.samplers, sampler_class)
        self._studies = {p.task: _TaskStudy(p.domain, sampler(seed=int(rng.integers(2**31))), rng) for p in problems}
        self._turns = deque(self._studies)

    def expect(self, task: Task, config: Config) -> None:
        self._studies[task].start(config)

    def tell(self, trial: Trial) -> None:
        if trial.task in self._studies:
            self._studies[trial.task].tell(trial.config, trial.measurement.latency_us or math.inf)

    def ask(self, quota: Mapping[Task, int | None], room: Capacity) -> list[tuple[Task, Config]]:
        # These samplers know nothing of what is compiled, so any proposal may need a compile.
        idle = not any(study.running for study in self._studies.values())
        size = min(room.trials, max(room.new_configs, idle))
        allowed = {task: size if count is None else count for task, count in quota.items()}
        batch: list[tuple[Task, Config]] = []
        passed = 0
        while len(batch) < size and passed < len(self._turns):
            task = self._turns[0]
            self._turns.rotate(-1)
            passed += 1
            if allowed.get(task, 0) > 0 and (config := self._studies[task].ask()) is not None:
                batch.append((task, config))
                allowed[task] -= 1
                passed = 0
        return batch

    def settled(self, task: Task) -> bool:
        return self._studies[task].since_gain >= _PATIENCE
