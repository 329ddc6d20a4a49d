"""Shares the cards and the time budget among the kernels of one search."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from tuner.api.capture_queue import CaptureQueue
from tuner.api.observer import Observer
from tuner.api.pin_writer import make_way_for_pins
from tuner.api.recording import Recording
from tuner.bench.description import Description
from tuner.bench.device_group import DeviceGroup, Usage
from tuner.bench.problems import Workload
from tuner.core.errors import TunerError
from tuner.core.goal import USUAL_GOAL, Goal
from tuner.core.gpu import Gpu
from tuner.core.result import Result
from tuner.core.task import Config, Task
from tuner.core.text import short_name
from tuner.search.loop import Budget
from tuner.workload.plan import Job

if TYPE_CHECKING:
    from optuna import Study
    from optuna.samplers import BaseSampler

# The interpreter's timings say nothing of a card, so with no budget a short search is all that is useful.
_INTERPRETER_TRIALS = 16
_RECORDING_S = 0.05  # of a time budget, kept back for each MLflow run


@dataclass
class KernelOutcome:
    """What the search of one template found on one kind of card."""

    description: Description
    results: list[Result] = field(default_factory=list)  # in the order asked for
    ranges: list[Result] = field(default_factory=list)
    studies: Mapping[Task, "Study"] = field(default_factory=dict)
    skipped: bool = False  # its turn never came


@dataclass(frozen=True)
class SearchOutcome:
    kernels: list[KernelOutcome]
    usage: dict[Gpu, Usage]
    new_trials: int
    first_trial_at: float | None  # on the monotonic clock
    error: TunerError | None  # what stopped the kernels that have no results

    @property
    def results(self) -> list[Result]:
        return [result for kernel in self.kernels for result in kernel.results]

    @property
    def ranges(self) -> list[Result]:
        return [result for kernel in self.kernels for result in kernel.ranges]


_Queue = list[tuple[Workload, KernelOutcome]]


def run_jobs(
    jobs: Mapping[DeviceGroup, Sequence[Job]],
    budget: Budget,
    sampler: "str | BaseSampler",
    seed: int,
    observer: Observer,
    max_configs: int | None = None,
    goal: Goal = USUAL_GOAL,
    may_skip: bool = False,
) -> SearchOutcome:
    """Searches each group's jobs on its cards. A kernel that raises does not discard the results of the others."""
    interpreted = not all(group.gpu.capability for group in jobs)
    if interpreted and budget == Budget():
        budget = Budget(_INTERPRETER_TRIALS)
    # A search with a limit may end before it finds anything as fast as what calls get today.
    is_limited = bool(budget.trials or budget.deadline)
    jobs = {group: [replace(job, goal=goal, from_in_use=is_limited) for job in own] for group, own in jobs.items()}
    error = None
    with Recording(sampler, seed, observer, max_configs) as recording:
        workloads = {group: _load(group, own, observer) for group, own in jobs.items()}
        loaded = {group: [(w, KernelOutcome(w.description)) for w in workloads[group] if w.tasks] for group in jobs}
        if max_configs and not any(workload.ranges for own in workloads.values() for workload in own):
            raise TunerError("a search's --max-configs is for ranges; for single shapes, give it to tuner export")
        if interpreted:
            observer.note("Running on Triton's interpreter: results are checked, but these are not GPU timings.")
            if goal.timing != "cold":
                observer.warn(
                    f"--timing {goal.timing} has no effect on the interpreter, which has only the host's clock"
                )
        for group, queue in loaded.items():
            captured = (workload.description.origin for workload, _ in queue if workload.description.captured)
            make_way_for_pins(captured, group.gpu.name, observer.warn)
        try:
            _Scheduler(recording, budget, observer, may_skip).run(loaded)
        except TunerError as raised:
            error = raised
    kernels = [outcome for own in loaded.values() for _, outcome in own]
    usage = {} if error else {group.gpu: group.usage() for group in jobs}
    return SearchOutcome(kernels, usage, recording.new_trials, recording.first_trial_at, error)


def _load(group: DeviceGroup, jobs: Sequence[Job], observer: Observer) -> list[Workload]:
    """The jobs' workloads, and then those of the templates that their backward passes call."""
    workloads = [group.load(replace(job, with_backward=True)) for job in jobs]
    for caller, job in [(workload.description.name, job) for workload in workloads for job in workload.backward]:
        try:
            called = group.load(job)
        except TunerError as error:
            observer.warn(f"a template that the backward pass of {caller} calls is not tuned: {error}")
            continue
        template = called.description.origin.template
        known = {task for each in workloads if each.description.origin.template == template for task in each.tasks}
        called.tasks = [task for task in called.tasks if task not in known]
        called.problems = [problem for problem in called.problems if problem.task not in known]
        workloads.append(called)
    return workloads


@dataclass(frozen=True)
class _Scheduler:
    recording: Recording
    budget: Budget
    observer: Observer
    may_skip: bool

    def run(self, loaded: Mapping[DeviceGroup, _Queue]) -> None:
        """Each lane searches one kernel after another, and none waits for another lane."""
        lanes = [lane for group, kernels in loaded.items() for lane in self._lanes(group, kernels)]
        if len(lanes) == 1:
            return lanes[0](True)
        with ThreadPoolExecutor(len(lanes)) as threads:
            searches = [threads.submit(lane, False) for lane in lanes]
            try:
                wait(searches)
            finally:
                self.recording.stop()
        for finished in searches:
            finished.result()
        return None

    def _lanes(self, group: DeviceGroup, kernels: _Queue) -> list[Callable[[bool], None]]:
        """Each is told whether it is the only one."""
        if not kernels or not all(workload.description.captured for workload, _ in kernels):
            return [partial(self._run_queue, group, queue) for queue in _queues(kernels, group.at_once)]
        shared = CaptureQueue([workload for workload, _ in kernels], self.budget, group.limits(), self.may_skip)
        for _, outcome in kernels:
            outcome.skipped = True
        return [partial(self._run_captured, group, shared, kernels)] * shared.lanes

    def _run_queue(self, group: DeviceGroup, queue: _Queue, alone: bool) -> None:
        for number, (workload, outcome) in enumerate(queue):
            remaining = [queued for queued, _ in queue[number:]]
            with self._giving_up(group, remaining, alone):
                self._search(group, workload, outcome, _share(self.budget, remaining))

    def _run_captured(self, group: DeviceGroup, queue: CaptureQueue, kernels: _Queue, alone: bool) -> None:
        with closing(queue.lane()) as lane:
            for index, first, budget in lane:
                workload, outcome = kernels[index]
                outcome.skipped = False
                with self._giving_up(group, [workload], alone):
                    self._search(group, workload, outcome, budget, first)
                queue.learn(index, outcome.results)

    @contextmanager
    def _giving_up(self, group: DeviceGroup, workloads: Sequence[Workload], alone: bool) -> Iterator[None]:
        try:
            yield
        except TunerError as error:
            if not alone:  # the error is raised only when the other lanes end, which may take long
                names = ", ".join(dict.fromkeys(left.description.name for left in workloads))
                self.observer.warn(f"giving up {names} on {group.gpu.name}: {error}")
            raise

    def _search(
        self,
        group: DeviceGroup,
        workload: Workload,
        outcome: KernelOutcome,
        budget: Budget,
        first: Sequence[Config] = (),
    ) -> None:
        count, name = len(workload.tasks), short_name(workload.description.name)
        self.observer.note(f"Tuning {name} on {group.gpu.name}: {count} shape{'s' * (count != 1)}")
        for text in workload.notes:
            self.observer.warn(text)
        found, outcome.studies = self.recording.search(group, workload, budget, first)
        results = {task: Result(task, "failed", reason=reason) for task, reason in workload.refused.items()}
        results |= {result.task: result for result in found}
        goal = workload.description.origin.goal
        results = {task: result.for_goal(goal) for task, result in results.items()}
        outcome.results = [results[task] for task in workload.tasks]
        outcome.ranges = [results[problem.task] for problem in workload.ranges if problem.task in results]
        for text in () if goal.bitwise else disagreements(workload, found):
            self.observer.warn(text)
        if error := next((result.baseline_error for result in found if result.baseline_error), None):
            self.observer.warn(f"{workload.description.name} has no baseline: {error}")


def disagreements(workload: Workload, results: Sequence[Result]) -> Iterator[str]:
    """Warnings about a captured kernel. Its reference is only what the author's autotuner chose, and may be wrong."""
    authors = {problem.task: problem.first for problem in workload.problems if workload.description.first_are_authors}
    for result in results:
        rejected = [each for each in result.rejected if each.status == "wrong"]
        if count := sum(each.config in authors.get(result.task, ()) for each in rejected):
            yield (
                f"{result.task}: {count} of the author's configs give other results than the one that the program ran. "
                "Unless each block writes a part of its own, one side is wrong"
            )


def _queues(kernels: _Queue, count: int) -> list[_Queue]:
    """At most `count`, with about as many shapes in each. Workloads of one template share one, as they may overlap."""
    queues: list[_Queue] = [[] for _ in range(count)]
    by_template: dict[str, _Queue] = {}
    for workload, outcome in kernels:
        shortest = min(queues, key=lambda queue: sum(len(queued.tasks) for queued, _ in queue))
        by_template.setdefault(workload.description.origin.template, shortest).append((workload, outcome))
    return [queue for queue in queues if queue] or [[]]


def _share(budget: Budget, remaining: Sequence[Workload]) -> Budget:
    """The first workload's part of the time that is left, by its number of shapes."""
    if budget.deadline is None:
        return budget
    now, shapes = time.monotonic(), len(remaining[0].tasks)
    share = shapes / sum(len(workload.tasks) for workload in remaining)
    return replace(budget, deadline=now + share * (budget.deadline - now) - _RECORDING_S * shapes)
