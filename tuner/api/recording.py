"""Runs the search of one kernel, and stores what it finds: trials in the journal, and winners in MLflow."""

import os
import threading
import time
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Self

from tuner.api.observer import Observer
from tuner.bench.description import Description
from tuner.bench.device_group import DeviceGroup
from tuner.bench.problems import Workload
from tuner.capture.pin.files import save_pin
from tuner.core import settings
from tuner.core.gpu import Gpu
from tuner.core.measurement import Trial
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.search.journal import Journal
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.registry import check_sampler
from tuner.search.task_state import TaskState
from tuner.tracking.recorder import Recorder

if TYPE_CHECKING:
    from optuna import Study
    from optuna.samplers import BaseSampler


class Recording:
    """The searches of one command or call. Those that run side by side share it, each from its own thread."""

    def __init__(self, sampler: "str | BaseSampler", seed: int, observer: Observer) -> None:
        check_sampler(sampler)
        self._sampler, self._seed, self._observer = sampler, seed, observer
        self._id = uuid.uuid4().hex[:12]
        self._recorder = Recorder(settings.store_dir())
        self._lock = threading.Lock()
        self._stopped = False
        self._states: dict[tuple[Gpu, str], Sequence[TaskState]] = {}
        self.first_trial_at: float | None = None
        self.new_trials = 0

    def __enter__(self) -> Self:
        try:
            _import_samplers()  # now, while the workers are still importing torch
            self._journal = Journal(settings.store_dir())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if undelivered := self._recorder.close():
            self._observer.warn(undelivered)

    def search(
        self, group: DeviceGroup, workload: Workload, budget: Budget
    ) -> tuple[list[Result], dict[Task, "Study"]]:
        """The results of the workload's problems, and a study for each of its tasks, refused ones included."""
        from tuner.search.studies import Studies, create_study

        description, problems = workload.description, workload.problems
        refused = {task: create_study(task) for task in workload.refused}
        if not problems:
            return [], refused
        with self._lock:
            stored = self._journal.recall(description.origin, {problem.task for problem in problems})
        studies = Studies(problems, self._sampler, self._seed)
        search = Search(group.bench(description), problems, studies, budget, _Listener(self, description, group.gpu))
        search.recall(stored)
        results = search.run()
        self._observer.tried(search.trials())
        return results, refused | studies.by_task

    def stop(self) -> None:
        """Passes Ctrl-C on to searches in other threads."""
        self._stopped = True

    def add(self, description: Description, trial: Trial) -> None:
        with self._lock:
            self.first_trial_at = self.first_trial_at or time.monotonic()
            self.new_trials += 1
            self._journal.add(description.origin, trial, description.space.values)

    def record(self, origin: Origin, result: Result) -> None:
        with self._lock:
            self._recorder.record(origin, result, self._id)

    def show(self, search: tuple[Gpu, str], states: Sequence[TaskState]) -> None:
        if self._stopped:
            raise KeyboardInterrupt
        with self._lock:
            self._states[search] = states
            self._observer.progress([state for own in self._states.values() for state in own])


def _import_samplers() -> None:
    """Undoes what the libraries do on import: threadpoolctl sets a variable, and SciPy adds warning filters."""
    before = set(os.environ)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # Optuna's own progress bar, which is never shown
        for name in "studies", "sampler.optuna_sampler":
            import_module(f"tuner.search.{name}")
    for name in os.environ.keys() - before:
        del os.environ[name]


@dataclass
class _Listener(Listener):
    recording: Recording
    description: Description
    gpu: Gpu

    def trial(self, trial: Trial) -> None:
        self.recording.add(self.description, trial)

    def result(self, result: Result) -> None:
        self.recording.record(self.description.origin, result)
        if self.description.captured:
            save_pin(self.description.origin, result)

    def tick(self, states: Sequence[TaskState]) -> None:
        self.recording.show((self.gpu, self.description.target), states)
