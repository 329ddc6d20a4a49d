"""The Optuna studies of a search, one for each task. Every trial is asked of one and told to it."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Self

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution
from optuna.samplers import BaseSampler, GridSampler
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import TrialState

from tuner.bench.interface import Capacity, Problem
from tuner.core.errors import TunerError, summary
from tuner.core.measurement import Trial
from tuner.core.task import Config, Key, Task, key_of
from tuner.search.journal import attributes_of
from tuner.search.sampler.registry import make_sampler
from tuner.search.sampler.scheduler import Quota, Scheduler, SearchSampler, SearchSpace

_DRAWS = 4  # then the nearest untried config runs, since a sampler that has converged repeats itself for ever
_LOCK = threading.RLock()  # searches that run side by side may share a sampler


class _Storage(InMemoryStorage):
    """The finals may fail a trial that was complete, so the best one is looked up each time, and not cached."""

    get_best_trial = BaseStorage.get_best_trial


class _SharedChoices(CategoricalDistribution):
    """One object for all trials. Optuna would spend a third of an ask and a tell on comparing and copying it."""

    def __eq__(self, other: object) -> bool:
        return other is self or super().__eq__(other)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    __hash__ = CategoricalDistribution.__hash__


def _search_space(problem: Problem, kind: type[CategoricalDistribution]) -> SearchSpace:
    """Each parameter is a choice among its listed values and the default's."""
    values = dict(problem.domain.values)
    for name, value in (problem.default or {}).items():
        values[name] = tuple(dict.fromkeys([*values.get(name, ()), value]))
    return {name: kind(listed) for name, listed in values.items()}


def create_study(task: Task, sampler: BaseSampler | None = None, storage: BaseStorage | None = None) -> optuna.Study:
    """An empty study in memory, made without the line that Optuna logs for each."""
    logger, only_warnings = logging.getLogger(InMemoryStorage.__module__), lambda line: line.levelno > logging.INFO
    with _LOCK:
        logger.addFilter(only_warnings)
        try:
            return optuna.create_study(storage=storage, sampler=sampler, study_name=f"{task} on {task.gpu}")
        finally:
            logger.removeFilter(only_warnings)


class Studies:
    """A trial that passed is COMPLETE, with its latency in microseconds, and one that did not is FAIL.

    A proposal that never ran is PRUNED: it broke a rule, was a repeat, or was still waiting when its task closed.
    The studies are in memory, since asking and telling on a journal costs more than a trial on the card.
    """

    def __init__(self, problems: Sequence[Problem], sampler: str | BaseSampler = "surrogate", seed: int = 0) -> None:
        self._sampler, storage = make_sampler(sampler, seed), _Storage()
        self.by_task = {problem.task: create_study(problem.task, self._sampler, storage) for problem in problems}
        self._problems = {problem.task: problem for problem in problems}
        # Another sampler may make distributions of its own, and Optuna refuses to mix two classes.
        kind = _SharedChoices if isinstance(self._sampler, SearchSampler) else CategoricalDistribution
        self._spaces = {problem.task: _search_space(problem, kind) for problem in problems}
        self._running: dict[tuple[Task, Key], optuna.Trial] = {}
        if isinstance(self._sampler, SearchSampler):
            self.scheduler = self._sampler.attach({self.by_task[p.task]: p for p in problems}, self._spaces)
        else:
            self.scheduler = Scheduler(problems, np.random.default_rng(seed % 2**32))

    def recall(self, trial: Trial) -> None:
        """Adds a stored trial. One of a task that is not in this search only teaches our own sampler."""
        self.scheduler.recall(trial)
        if trial.task in self.by_task:
            stored = optuna.create_trial(
                state=TrialState.COMPLETE if trial.measurement.ok else TrialState.FAIL,
                value=trial.measurement.latency_us,
                params=trial.config,
                distributions=self._space(trial.task, trial.config),
                user_attrs=attributes_of(trial.measurement),
            )
            self.by_task[trial.task].add_trial(stored)

    def ask(self, quota: Quota, capacity: Capacity) -> list[tuple[Task, Config]]:
        """The next trials, most urgent first. None of them breaks a rule or repeats another."""
        asked = ((task, self._ask(task)) for task in self.scheduler.schedule(quota, capacity))
        return [(task, config) for task, config in asked if config is not None]

    def _ask(self, task: Task) -> Config | None:
        """None if the sampler has stopped the study."""
        space = {name: self._spaces[task][name] for name in self._problems[task].domain.values}
        # A grid may hold only part of the space, and stops its study at its end, so nothing is run in its place.
        grid, queue = self._sampler if isinstance(self._sampler, GridSampler) else None, self.scheduler.queues[task]
        for _ in count() if grid else range(_DRAWS):
            with self._sampling(task) as study:
                trial = study.ask(space)
                config = trial.params
                if self.scheduler.may_start(task, config):
                    self._start(task, config, trial)
                    return config
                trial.set_user_attr("reason", "it breaks a rule, or was tried before")
                study.tell(trial, state=TrialState.PRUNED)
            if queue.exhausted or (grid and grid.is_exhausted(study)):
                return None
        config = self.scheduler.nearest(task, config)
        self.enqueue(task, config)
        return config

    def enqueue(self, task: Task, config: Config) -> None:
        """Starts a trial of a given config, such as the default, unless one is running."""
        if (task, key_of(config)) not in self._running:
            with self._sampling(task) as study:
                study.enqueue_trial(config)
                self._start(task, config, study.ask(self._space(task, config)))

    def _start(self, task: Task, config: Config, trial: optuna.Trial) -> None:
        self._running[task, key_of(config)] = trial
        self.scheduler.start(task, config)

    def tell(self, trial: Trial) -> None:
        """The verdict on a running trial, or the finals' rejection of one that had passed."""
        found, running = trial.measurement, self._running.pop((trial.task, key_of(trial.config)), None)
        self.scheduler.finish(trial)
        with self._sampling(trial.task) as study:
            if running is not None:
                for name, value in attributes_of(found).items():
                    running.set_user_attr(name, value)
                study.tell(running, found.latency_us, TrialState.COMPLETE if found.ok else TrialState.FAIL)
                return
            # Optuna has no call that changes a finished trial, but this storage hands out the trials that it holds.
            for passed in study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
                if passed.params == trial.config:
                    # It has a value until the search ends, as a genetic sampler may have chosen it for a parent.
                    passed.state, passed.value, passed.user_attrs = TrialState.FAIL, math.inf, attributes_of(found)
                    self._sampler.after_trial(study, passed, TrialState.FAIL, None)

    def close(self) -> None:
        """Leaves ordinary studies, with no trial running."""
        for task, study in self.by_task.items():
            for distribution in self._spaces[task].values():
                distribution.__class__ = CategoricalDistribution
            if isinstance(self._sampler, SearchSampler):
                self._sampler.detach(study)
            for failed in study.get_trials(deepcopy=False, states=[TrialState.FAIL]):
                failed.values = None
        for (task, _), trial in self._running.items():
            with self._sampling(task) as study:
                trial.set_user_attr("reason", "its task closed before it ran")
                study.tell(trial, state=TrialState.PRUNED)
        with _LOCK:
            _forget_study(self._sampler)

    def _space(self, task: Task, config: Config) -> SearchSpace:
        return {name: distribution for name, distribution in self._spaces[task].items() if name in config}

    @contextmanager
    def _sampling(self, task: Task) -> Iterator[optuna.Study]:
        """Surrounds every call that reaches the sampler."""
        try:
            with _LOCK:
                _forget_study(self._sampler)
                yield self.by_task[task]
        except TunerError:
            raise
        except Exception as error:
            if not (isinstance(error, RuntimeError) and "Study.stop" in str(error)):  # refused outside `optimize`
                raise TunerError(f"the sampler {self._sampler} failed on {task}: {summary(error)}") from error
            self.scheduler.queues[task].exhausted = True


def _forget_study(sampler: BaseSampler) -> None:
    """Optuna's samplers cache the search space and the population of one study, and refuse a second. Clears those."""
    for name, held in getattr(sampler, "__dict__", {}).items():
        if isinstance(held, BaseSampler) and held is not sampler:
            _forget_study(held)
        elif name == "_cached_study_id":
            setattr(sampler, name, None)
        elif hasattr(held, "_study_id") and hasattr(held, "_include_pruned"):
            setattr(sampler, name, type(held)(held._include_pruned))
