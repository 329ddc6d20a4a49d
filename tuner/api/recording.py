"""Runs the search of one kernel, and stores what it finds: trials in the journal, and winners in MLflow."""

import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Self

from tuner.api.observer import Observer
from tuner.api.pin_writer import PinWriter
from tuner.bench.description import Description
from tuner.bench.device_group import DeviceGroup
from tuner.bench.problems import Workload
from tuner.core import settings
from tuner.core.gpu import Gpu
from tuner.core.measurement import Trial
from tuner.core.result import Origin, Result
from tuner.core.task import Config, Task, key_of
from tuner.search.journal import Journal, stands_in
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.registry import check_sampler
from tuner.search.task_state import TaskState
from tuner.tracking.recorder import Recorder

if TYPE_CHECKING:
    from optuna import Study
    from optuna.samplers import BaseSampler

_RANGES_SHARE = 0.72  # of the time of a search that has only ranges
_LAST_FINALS_SHARE = 0.1  # of that, for the shapes at which a range's config beats their own winner


class Recording:
    """The searches of one command or call. Those that run side by side share it, each from its own thread."""

    def __init__(
        self, sampler: "str | BaseSampler", seed: int, observer: Observer, max_configs: int | None = None
    ) -> None:
        check_sampler(sampler)
        self._sampler, self._seed, self._observer = sampler, seed, observer
        self._max_configs = max_configs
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
        self, group: DeviceGroup, workload: Workload, budget: Budget, first: Sequence[Config] = ()
    ) -> tuple[list[Result], dict[Task, "Study"]]:
        """The results of the workload's problems and ranges, and a study for each task, refused ones included."""
        from tuner.search.studies import Studies, create_study

        description, problems = workload.description, workload.problems
        refused = {task: create_study(task) for task in workload.refused}
        if not problems:
            return [], refused
        with self._lock:
            stored = self._journal.recall(description.origin, {problem.task for problem in problems})
        studies = Studies(problems, self._sampler, self._seed)
        bench, listener = group.bench(description), _Listener(self, description, group.gpu)
        search = Search(bench, problems, studies, _before_ranges(budget, workload), listener, first)
        search.recall(stored)
        if description.captured:
            listener.pins = PinWriter(description, search.states(), self.warn)
        found, tried = list[Result](), list[Trial]()

        def cover_ranges() -> list[Trial]:
            from tuner.search.ranges.sweep import search_ranges

            stop = budget.deadline and budget.deadline - _LAST_FINALS_SHARE * (budget.deadline - time.monotonic())
            within = self._stored(description.origin, lambda task: any(each.holds(task) for each in workload.ranges))
            given = search.states(), within, stored, stop, self._max_configs, self._seed
            found[:], tried[:] = search_ranges(bench, workload.ranges, *given, listener)
            return tried

        results = search.run(cover_ranges if workload.ranges else None, budget.deadline)
        if listener.pins:
            for trial in listener.pins.add_evidence(bench, results, partial(self._stored, description.origin)):
                listener.trial(trial)
        self._observer.tried(list({(t.task, key_of(t.config)): t for t in [*tried, *search.trials()]}.values()))
        return results + found, refused | studies.by_task

    def _stored(self, origin: Origin, is_wanted: Callable[[Task], bool]) -> list[Trial]:
        with self._lock:
            return [each for other, each in self._journal.read(origin.template, is_wanted) if stands_in(other, origin)]

    def note(self, text: str) -> None:
        self._observer.note(text)

    def warn(self, text: str) -> None:
        self._observer.warn(text)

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
            shown = [state for own in self._states.values() for state in own]
            self._observer.progress(shown, self.new_trials + sum(state.reused for state in shown))


def _import_samplers() -> None:
    """Undoes what the libraries do on import: threadpoolctl sets a variable, and SciPy adds warning filters."""
    before = set(os.environ)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # Optuna's own progress bar, which is never shown
        for name in "studies", "sampler.optuna_sampler":
            import_module(f"tuner.search.{name}")
    for name in os.environ.keys() - before:
        del os.environ[name]


def _before_ranges(budget: Budget, workload: Workload) -> Budget:
    """The budget of the shapes that are searched in full, which leaves time for the ranges."""
    if budget.deadline is None or not workload.ranges:
        return budget
    now, within = time.monotonic(), {key_of(shape) for problem in workload.ranges for shape in problem.shapes}
    share = sum(key_of(problem.task.shape) in within for problem in workload.problems) / len(workload.problems)
    return replace(budget, deadline=now + (1 - _RANGES_SHARE * share) * (budget.deadline - now))


@dataclass
class _Listener(Listener):
    recording: Recording
    description: Description
    gpu: Gpu
    pins: PinWriter | None = None

    def trial(self, trial: Trial) -> None:
        self.recording.add(self.description, trial)

    def result(self, result: Result) -> None:
        origin = self.description.origin
        self.recording.record(origin, result.for_goal(origin.goal))
        if self.pins:
            self.pins.save(result)

    def note(self, text: str) -> None:
        self.recording.note(text)

    def tick(self, states: Sequence[TaskState]) -> None:
        self.recording.show((self.gpu, self.description.target), states)
