"""Wires one `tuner search` together: workers, journal, search, MLflow and the terminal."""

import shlex
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from tuner.bench.local import LocalBench
from tuner.bench.problems import Workload, load_workload
from tuner.bench.workshop import Workshop
from tuner.cli.console import note, warn
from tuner.cli.progress import Progress
from tuner.cli.rejections import note_rejections
from tuner.cli.table import print_results
from tuner.core import settings
from tuner.core.measurement import Trial
from tuner.core.result import Result
from tuner.search.journal import Journal, comparable
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.registry import check_sampler, make_strategy
from tuner.search.tally import Tally
from tuner.tracking.recorder import Recorder
from tuner.workload.plan import Job
from tuner.workload.targets import builtin_kernels

# The interpreter's timings say nothing of a card, so with no budget a short search is all that is useful.
_INTERPRETER_TRIALS = 16
_RECORDING_S = 0.05  # of a time budget, kept back for each MLflow run


class Tuning(Listener):
    def __init__(self, shop: Workshop, sampler: str, seed: int, started: float) -> None:
        check_sampler(sampler)
        self._shop, self._sampler, self._seed, self._started = shop, sampler, seed, started
        self._id = uuid.uuid4().hex[:12]
        self._recorder = Recorder(settings.store_dir())
        import_module("tuner.search.sampler.surrogate")  # now, while the workers are still importing torch
        self._first_trial_at: float | None = None
        self._new_trials = 0

    def run(self, jobs: Sequence[Job], budget: Budget, as_json: bool) -> bool:
        """Whether every shape has a winner."""
        if not self._shop.on_card:
            budget = Budget(_INTERPRETER_TRIALS) if budget == Budget() else budget
        try:
            self._journal = Journal(settings.store_dir())
            workloads = [load_workload(self._shop, job) for job in jobs]
            if not self._shop.on_card:
                note("Running on Triton's interpreter: results are checked, but these are not GPU timings.", "yellow")
            results: list[Result] = []
            for number, workload in enumerate(workloads):
                results += self._search(workload, _share(budget, workloads[number:]))
        finally:
            if undelivered := self._recorder.close():
                warn(undelivered)
        print_results(results, as_json)
        self._note_times()
        for workload in workloads:
            if any(result.status == "ok" and result.task in workload.tasks for result in results):
                target, name = workload.description.target, workload.description.name
                shown = name if builtin_kernels().get(name) == target else target.removeprefix(f"{Path.cwd()}/")
                note(f"Next: tuner export {shlex.quote(shown)}", "bold")
        return all(result.status == "ok" for result in results)

    def _search(self, workload: Workload, budget: Budget) -> list[Result]:
        description = self._description = workload.description
        origin, count = description.origin, len(workload.tasks)
        note(f"Tuning {description.name} on {self._shop.card.gpu.name}: {count} shape{'s' * (count != 1)}")
        for text in workload.notes:
            warn(text)
        results = {task: Result(task, "failed", reason=reason) for task, reason in workload.refused.items()}
        if workload.problems:
            strategy = make_strategy(self._sampler, workload.problems, self._seed)
            search = Search(LocalBench(self._shop, description), workload.problems, strategy, budget, self)
            stored = [(comparable(o) == comparable(origin), o, t) for o, t in self._journal.read(origin.template)]
            search.recall(
                [trial for same, _, trial in stored if same],
                [trial for same, other, trial in stored if not same and other.timing == origin.timing],
            )
            with Progress(description.name, self._started) as self._progress:
                results |= {result.task: result for result in search.run()}
            note_rejections(search.trials())
        return [results[task] for task in workload.tasks]

    def trial(self, trial: Trial) -> None:
        self._first_trial_at = self._first_trial_at or time.monotonic()
        self._new_trials += 1
        self._journal.add(self._description.origin, trial, self._description.space.values)

    def result(self, result: Result) -> None:
        self._recorder.record(self._description.origin, result, self._id)

    def tick(self, tallies: Sequence[Tally]) -> None:
        self._progress.tick(tallies)

    def _note_times(self) -> None:
        shop, busy = self._shop, self._shop.measurer.busy_s
        first = f", the first after {self._first_trial_at - self._started:.1f} s" if self._first_trial_at else ""
        note(f"Took {time.monotonic() - self._started:.1f} s: {self._new_trials:,} new trials{first}.")
        parts = {"inputs": "prepare", "trials": "trial", "finals": "race", "full gate": "check"}
        spent = ", ".join(f"{label} {busy[method]:.1f} s" for label, method in parts.items())
        note(f"  {'card' if shop.on_card else 'interpreter'}: {spent}", "dim")
        if shop.on_card:
            each = sum(compiler.busy_s["build"] for compiler in shop.compilers) / len(shop.compilers)
            note(
                f"  compiling: {len(shop.builds):,} binaries, {each:.1f} s on each of {len(shop.compilers)} cores",
                "dim",
            )


def _share(budget: Budget, remaining: Sequence[Workload]) -> Budget:
    """The first workload's part of the time that is left, by its number of shapes."""
    if budget.deadline is None:
        return budget
    now, shapes = time.monotonic(), len(remaining[0].tasks)
    share = shapes / sum(len(workload.tasks) for workload in remaining)
    return replace(budget, deadline=now + share * (budget.deadline - now) - _RECORDING_S * shapes)
