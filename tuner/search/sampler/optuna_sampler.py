"""`SurrogateSampler`: the default sampler of a search, which also serves any other Optuna study."""

import math
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.search_space import intersection_search_space
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner import _compat
from tuner.bench.interface import Problem
from tuner.core.domain import RuleDomain
from tuner.core.space import Space
from tuner.core.task import Config, Task, Value
from tuner.search.sampler.scheduler import Scheduler, SearchSampler, SearchSpace, loss_of
from tuner.search.sampler.slow_compile import SlowCompileScheduler
from tuner.search.sampler.surrogate import SurrogateScheduler

_GRID = 1025  # points that stand for a range with more values
_TASK = Task("", "", "", {})
_LOCK = threading.Lock()  # not on the sampler, which must stay picklable

_compat.accept_old_sampler_pickles()


class SurrogateSampler(SearchSampler):
    """Samples by expected improvement under a Gaussian process. It takes one objective.

    In a search, one model serves the studies of all tasks. In any other study, a range counts as at most 1,025 points,
    and parameters that only some trials have are drawn at random.

    Example:
        >>> study = optuna.create_study(sampler=SurrogateSampler(seed=0))
        >>> study.optimize(lambda trial: (trial.suggest_float("x", -5, 5) - 1) ** 2, n_trials=30)
    """

    _own: "_StudyTask | None" = None  # the last study that was no search's

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_compat.sampler_state(state))

    def _make_scheduler(self, problems: Sequence[Problem]) -> Scheduler:
        return SlowCompileScheduler(problems, self._rng)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> SearchSpace:
        if study in self._attached:
            return super().infer_relative_search_space(study, trial)
        self._raise_error_if_multi_objective(study)
        space = intersection_search_space(study.get_trials(deepcopy=False))
        return {name: distribution for name, distribution in space.items() if not distribution.single()}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: SearchSpace) -> Config:
        if study in self._attached:
            scheduler, task, _ = self._attached[study]
            return dict(scheduler.choose(task))
        if not search_space:
            return {}
        with _LOCK:
            trials = study.get_trials(deepcopy=False)
            if self._own is None or self._own.space != search_space or not self._own.is_of(study, trials):
                self._own = _StudyTask(study, search_space, self._rng)
            self._own.read(trials)
            self._own.scheduler.schedule_now(_TASK)
            return self._own.start(trial.number, self._own.scheduler.choose(_TASK))

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if study in self._attached and state != TrialState.PRUNED:
            scheduler, task, _ = self._attached[study]
            scheduler.model.observe(task, trial.params, loss_of(values[0] if values else None))


class _StudyTask:
    """Any study as a search of one task, whose configs are the points of a grid over the study's search space."""

    def __init__(self, study: Study, space: Mapping[str, BaseDistribution], rng: np.random.Generator) -> None:
        self._name, self._direction, self.space = study.study_name, study.direction, dict(space)
        self._grid = {name: _grid(distribution) for name, distribution in space.items()}
        self.scheduler = SurrogateScheduler([Problem(_TASK, RuleDomain(Space(self._grid), {}))], rng, loss_scale=None)
        self._sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        self._started: dict[int, Config] = {}  # by trial number
        self._finished: dict[int, datetime | None] = {}  # when each trial that the model holds ended

    def is_of(self, study: Study, trials: Sequence[FrozenTrial]) -> bool:
        """Whether the model holds only this study's trials. A study that was deleted and made again has its name."""
        ended = {trial.number: trial.datetime_complete for trial in trials}
        same = (study.study_name, study.direction) == (self._name, self._direction)
        return same and self._finished.items() <= ended.items()

    def start(self, number: int, point: Config) -> Config:
        """Returns the point as the study's parameters."""
        self._started[number] = point
        return {name: self.space[name].to_external_repr(float(value or 0)) for name, value in point.items()}

    def read(self, trials: Sequence[FrozenTrial]) -> None:
        """Takes in the trials that are new, since other processes and `add_trial` make them too."""
        queue = self.scheduler.queues[_TASK]
        queue.in_flight.clear()
        for trial in trials:
            if trial.number in self._finished or not (point := self._point(trial) or self._started.get(trial.number)):
                continue
            if not trial.state.is_finished():
                queue.start(point)
                continue
            self._finished[trial.number] = trial.datetime_complete
            # A failed or pruned trial marks a place to avoid.
            complete = trial.state == TrialState.COMPLETE and math.isfinite(trial.value or 0)
            self.scheduler.model.observe(_TASK, point, self._sign * (trial.value or 0) if complete else math.inf)
            queue.pool.take(point)

    def _point(self, trial: FrozenTrial) -> Config | None:
        """The trial's nearest grid point, if it has all of the parameters."""
        point: Config = {}
        for name, distribution in self.space.items():
            if trial.distributions.get(name) != distribution:
                return None
            inner, listed = distribution.to_internal_repr(trial.params[name]), self._grid[name]
            categorical = isinstance(distribution, CategoricalDistribution)
            point[name] = listed[int(inner if categorical else np.abs(np.array(listed) - inner).argmin())]
        return point


def _grid(distribution: BaseDistribution) -> tuple[Value, ...]:
    if isinstance(distribution, CategoricalDistribution):
        return tuple(map(str, range(len(distribution.choices))))  # as text, so that the model assumes no order
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    points = (np.geomspace if distribution.log else np.linspace)(low, high, _GRID)
    if step is not None:
        points = low + step * np.round((points - low) / step)
    return tuple(map(distribution.to_external_repr, np.unique(np.clip(points, low, high)).tolist()))
