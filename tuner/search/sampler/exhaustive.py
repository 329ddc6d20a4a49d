"""Every config of every task."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial

from tuner.bench.interface import Capacity, Problem
from tuner.core.errors import TunerError
from tuner.core.measurement import Trial
from tuner.core.task import Config, Key, Task, key_of
from tuner.search.sampler.scheduler import Quota, Scheduler, SearchSampler, SearchSpace

MAX_CONFIGS = 200_000  # per task: over an hour of compiling on 16 cores


class ExhaustiveSampler(SearchSampler):
    """Proposes the configs in the order of its scheduler."""

    def _make_scheduler(self, problems: Sequence[Problem]) -> Scheduler:
        return ExhaustiveScheduler(problems, self._rng)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: SearchSpace) -> Config:
        return dict(self._attached[study][0].current) if search_space else {}


class ExhaustiveScheduler(Scheduler):
    """Compiles a config through one task, and once that is done runs it on all the others."""

    def __init__(self, problems: Sequence[Problem], rng: np.random.Generator) -> None:
        super().__init__(problems, rng)
        self._left: dict[Key, dict[Task, None]] = {}  # the tasks that have yet to start each config
        for problem in problems:
            rows, complete = problem.domain.candidates(MAX_CONFIGS, rng)
            if not complete:
                raise TunerError(
                    f"{problem.task} has too many configs to try them all (the limit is {MAX_CONFIGS:,}); "
                    "narrow the space, or use --trials or --time"
                )
            for row in rows:
                self._left.setdefault(key_of(problem.domain.decode(row)), {})[problem.task] = None
        # Shuffled, so that a search that is cut short leaves a fair sample, and slow compiles do not come together.
        keys = list(self._left)
        self._uncompiled = deque(keys[i] for i in rng.permutation(len(keys)))
        self._compiled: deque[Key] = deque()
        self._in_flight: dict[tuple[Task, Key], None] = {}
        self.current: Key = ()

    def may_start(self, task: Task, config: Config) -> bool:
        return task in self._left.get(key_of(config), ())

    def start(self, task: Task, config: Config) -> None:
        self._left.get(key_of(config), {}).pop(task, None)
        self._in_flight[task, key_of(config)] = None

    def finish(self, trial: Trial) -> None:
        key = key_of(trial.config)
        self._left.get(key, {}).pop(trial.task, None)
        if (trial.task, key) in self._in_flight:
            del self._in_flight[trial.task, key]
            self._compiled.append(key)

    def schedule(self, quota: Quota, capacity: Capacity) -> Iterator[Task]:
        allowed = {task: capacity.trials if count is None else count for task, count in quota.items()}
        batch: list[Task] = []
        # A closed task may never report, and the others must not wait for it.
        for task, key in [started for started in self._in_flight if started[0] not in quota]:
            del self._in_flight[task, key]
            self._compiled.append(key)

        def tasks_for(key: Key, most: int) -> list[Task]:
            tasks = list(islice((task for task in self._left.get(key, ()) if allowed.get(task, 0) > 0), most))
            allowed.update({task: allowed[task] - 1 for task in tasks})
            batch.extend(tasks)
            self.current = key
            return tasks

        # Half of the capacity at most goes to compiles while compiled configs wait, so that neither side starves.
        compiles = min(capacity.new_configs, capacity.trials // 2 if self._compiled else capacity.trials)
        while self._uncompiled and len(batch) < compiles and any(allowed.values()):
            yield from tasks_for(self._uncompiled.popleft(), 1)
        while self._compiled and (space := capacity.trials - len(batch)) > 0:
            yield from (tasks := tasks_for(self._compiled[0], space))
            if len(tasks) < space:
                self._compiled.popleft()
        while self._uncompiled and not self._in_flight and capacity.trials > 0 and any(allowed.values()):
            yield from tasks_for(self._uncompiled.popleft(), 1)

    def settled(self, task: Task) -> bool:
        return False
