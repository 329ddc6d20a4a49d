"""Our model as a sampler for any Optuna study."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.search_space import intersection_search_space
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner.bench.interface import Problem
from tuner.core.domain import RuleDomain
from tuner.core.space import Space
from tuner.core.task import Config, Task, Value
from tuner.search.sampler.model import Model
from tuner.search.sampler.pool import Pool

_GRID = 1025  # points that stand for a range with more values
_TASK = Task("", "", "", {})
_LOCK = threading.Lock()  # not on the sampler, which must stay picklable


def _grid(distribution: BaseDistribution) -> tuple[Value, ...]:
    if isinstance(distribution, CategoricalDistribution):
        return tuple(map(str, range(len(distribution.choices))))  # as text, so that the model assumes no order
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    points = (np.geomspace if distribution.log else np.linspace)(low, high, _GRID)
    if step is not None:
        points = low + step * np.round((points - low) / step)
    return tuple(map(distribution.to_external_repr, np.unique(np.clip(points, low, high)).tolist()))


class _Fit:
    """The model of one study, for as long as its search space stays the same."""

    def __init__(self, study: Study, space: Mapping[str, BaseDistribution], rng: np.random.Generator) -> None:
        self.study_name, self.space, self._rng = study.study_name, dict(space), rng
        self._domain = RuleDomain(Space({name: _grid(distribution) for name, distribution in space.items()}), {})
        self._model, self._pool = Model([Problem(_TASK, self._domain)], rng, knee=None), Pool(self._domain, rng)
        self._sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        self._seen: set[int] = set()
        self._proposed: dict[int, Config] = {}

    def _config(self, trial: FrozenTrial) -> Config | None:
        """The trial's nearest grid point, if it has all of the parameters."""
        config: Config = {}
        for name, distribution in self.space.items():
            if trial.distributions.get(name) != distribution:
                return None
            inner, listed = distribution.to_internal_repr(trial.params[name]), self._domain.values[name]
            categorical = isinstance(distribution, CategoricalDistribution)
            config[name] = listed[int(inner if categorical else np.abs(np.array(listed) - inner).argmin())]
        return config

    def propose(self, number: int, trials: Sequence[FrozenTrial]) -> dict[str, Any]:
        """Once every grid point has been tried, any of them."""
        in_flight = []
        for trial in trials:
            if trial.number in self._seen or not (config := self._config(trial) or self._proposed.get(trial.number)):
                continue
            self._pool.take(config)
            if not trial.state.is_finished():
                in_flight.append(config)
                continue
            self._seen.add(trial.number)
            # A failed or pruned trial marks a place to avoid.
            complete = trial.state == TrialState.COMPLETE
            loss = self._sign * trial.value if complete and trial.value is not None else math.inf
            self._model.observe(_TASK, config, loss if math.isfinite(loss) else math.inf)
        forecast = self._model.forecast(_TASK, self._pool, in_flight, self._pool.sample(0))
        if len(forecast.rows):
            row = forecast.rows[forecast.gains(1.0).argmax()]
        else:
            row = self._domain.candidates(1, self._rng)[0][0]
        self._proposed[number] = config = self._domain.decode(row)
        return {name: self.space[name].to_external_repr(float(value or 0)) for name, value in config.items()}


class SurrogateSampler(BaseSampler):
    """For one objective. Parameters that only some trials have are drawn at random."""

    def __init__(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)
        self._random = RandomSampler(seed)
        self._fit: _Fit | None = None

    def reseed_rng(self) -> None:
        self._rng = np.random.default_rng()
        self._random.reseed_rng()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        self._raise_error_if_multi_objective(study)
        space = intersection_search_space(study.get_trials(deepcopy=False))
        return {name: distribution for name, distribution in space.items() if not distribution.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with _LOCK:
            if self._fit is None or (self._fit.study_name, self._fit.space) != (study.study_name, search_space):
                self._fit = _Fit(study, search_space, self._rng)
            return self._fit.propose(trial.number, study.get_trials(deepcopy=False))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        return self._random.sample_independent(study, trial, param_name, param_distribution)
