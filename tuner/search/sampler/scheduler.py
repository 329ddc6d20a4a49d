"""What Optuna leaves to the caller of many studies: which to ask next, how many at once, and when to stop."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial

from tuner.bench.interface import Capacity, Problem
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task
from tuner.search.sampler.task_queue import TaskQueue

Quota = Mapping[Task, int | None]  # the open tasks, and how many more trials each may start
SearchSpace = dict[str, BaseDistribution]

_PATIENCE = 100  # trials in a row that gain under 1%
_NEAREST_OF = 2000


def loss_of(latency_us: float | None) -> float:
    """What samplers minimise. A failure has no latency."""
    return math.inf if latency_us is None else math.log(max(latency_us, 1e-3))


class Scheduler:
    """Asks the studies in turn. This serves any sampler; ours have subclasses that know what is compiled."""

    def __init__(self, problems: Sequence[Problem], rng: np.random.Generator) -> None:
        self._rng = rng
        self.queues = {problem.task: TaskQueue(problem, rng) for problem in problems}

    def schedule(self, quota: Quota, capacity: Capacity) -> Iterator[Task]:
        """The tasks whose studies to ask, most urgent first. Each trial is started before the next task is taken.

        It may yield nothing while it waits for trials in flight. With none in flight, nothing means that these tasks
        have no config left.
        """
        idle = not any(self.queues[task].in_flight for task in quota)
        size = min(capacity.trials, max(capacity.new_configs, idle))  # any proposal may need a compile
        left = {self.queues[task]: size if count is None else count for task, count in quota.items()}
        while size > 0 and left:
            queue = min(left, key=lambda queue: queue.started)
            if queue.exhausted or not left[queue] or not len(queue.pool.sample(1)):
                del left[queue]
                continue
            before = queue.started
            yield queue.task
            left[queue] -= 1
            size -= queue.started - before

    def may_start(self, task: Task, config: Config) -> bool:
        """Whether a proposal obeys the rules, and is new."""
        queue = self.queues[task]
        return (row := queue.domain.encode(config)) is not None and len(queue.pool.untried(row[None])) > 0

    def nearest(self, task: Task, config: Config) -> Config:
        """An untried config that differs from this one in few parameters."""
        queue = self.queues[task]
        rows, row = queue.pool.sample(_NEAREST_OF), queue.domain.encode(config)
        return queue.domain.decode(rows[0 if row is None else np.argmin((rows != row).sum(axis=1))])

    def recall(self, trial: Trial) -> None:
        """A trial from the store. Its task may be none of this search's."""
        if trial.task in self.queues:
            self.finish(trial)

    def start(self, task: Task, config: Config) -> None:
        self.queues[task].start(config)

    def finish(self, trial: Trial) -> None:
        """A config's verdict. A second one, from the finals, replaces the first."""
        self.queues[trial.task].finish(trial.config, loss_of(trial.measurement.latency_us))

    def settled(self, task: Task) -> bool:
        """Whether more trials have stopped paying. A search with no budget of its own then closes the task."""
        return self.queues[task].since_gain >= _PATIENCE

    def settling(self, task: Task) -> bool:
        """Whether the task is in its last few trials."""
        return self.queues[task].last_checks is not None


class SearchSampler(BaseSampler):
    """A sampler that knows the tasks behind a search's studies, and so brings its own scheduler."""

    def __init__(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)
        self._random = RandomSampler(seed)
        self._attached: dict[Study, tuple[Any, Task, SearchSpace]] = {}  # with its search's scheduler

    @abstractmethod
    def _make_scheduler(self, problems: Sequence[Problem]) -> Scheduler: ...

    def attach(self, studies: Mapping[Study, Problem], spaces: Mapping[Task, SearchSpace]) -> Scheduler:
        scheduler = self._make_scheduler(list(studies.values()))
        self._attached.update({study: (scheduler, p.task, spaces[p.task]) for study, p in studies.items()})
        return scheduler

    def detach(self, study: Study) -> None:
        del self._attached[study]

    def reseed_rng(self) -> None:
        self._rng = np.random.default_rng()
        self._random.reseed_rng()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> SearchSpace:
        return self._attached[study][2] if study in self._attached else {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        return self._random.sample_independent(study, trial, param_name, param_distribution)
