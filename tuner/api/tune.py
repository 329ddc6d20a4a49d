"""Wires one `tuner search` together: the cards, the search, its records and the terminal."""

import shlex
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from tuner.api.recording import Ledger
from tuner.bench.device_group import DeviceGroup, LocalDeviceGroup
from tuner.bench.problems import Workload
from tuner.cli.render.console import note, warn
from tuner.cli.render.launches import note_disagreements
from tuner.cli.render.progress import Progress
from tuner.cli.render.rejections import note_rejections
from tuner.cli.render.table import print_results
from tuner.core.errors import TunerError
from tuner.core.result import Result
from tuner.search.loop import Budget, Search
from tuner.search.sampler.registry import check_sampler, make_strategy
from tuner.workload.plan import Job
from tuner.workload.targets import builtin_kernels

# The interpreter's timings say nothing of a card, so with no budget a short search is all that is useful.
_INTERPRETER_TRIALS = 16
_RECORDING_S = 0.05  # of a time budget, kept back for each MLflow run


class Tuning:
    def __init__(self, sampler: str, seed: int, started: float) -> None:
        check_sampler(sampler)
        self._sampler, self._seed, self._started = sampler, seed, started
        self._ledger = Ledger()
        self._results: dict[int, list[Result]] = {}  # by the id of a workload
        import_module("tuner.search.sampler.slow_compile")  # now, while the workers are still importing torch

    def run(self, jobs: Mapping[DeviceGroup, Sequence[Job]], budget: Budget, as_json: bool) -> bool:
        """Whether every shape has a winner on every kind of card."""
        interpreted = not all(group.gpu.capability for group in jobs)
        if interpreted and budget == Budget():
            budget = Budget(_INTERPRETER_TRIALS)
        with self._ledger:
            workloads = {group: [group.load(job) for job in own] for group, own in jobs.items()}
            if interpreted:
                note("Running on Triton's interpreter: results are checked, but these are not GPU timings.", "yellow")
            try:
                self._search_all(workloads, budget)
            except TunerError:
                if not as_json and (finished := self._results_of(workloads)):
                    print_results(finished, as_json)
                raise
        results = self._results_of(workloads)
        print_results(results, as_json)
        first = self._ledger.first_trial_at
        after = f", the first after {first - self._started:.1f} s" if first else ""
        note(f"Took {time.monotonic() - self._started:.1f} s: {self._ledger.new_trials:,} new trials{after}.")
        for group in jobs:
            _note_usage(group)
        won = {result.task for result in results if result.status == "ok"}
        exportable = [w.description for own in workloads.values() for w in own if won.intersection(w.tasks)]
        if any(description.captured for description in exportable):
            note("Next: tuner run -- COMMAND", "bold")
        for target, name in {each.target: each.name for each in exportable if not each.captured}.items():
            shown = name if builtin_kernels().get(name) == target else target.removeprefix(f"{Path.cwd()}/")
            note(f"Next: tuner export {shlex.quote(shown)}", "bold")
        return all(result.status == "ok" for result in results)

    def _results_of(self, workloads: Mapping[DeviceGroup, list[Workload]]) -> list[Result]:
        return [result for own in workloads.values() for each in own for result in self._results.get(id(each), [])]

    def _search_all(self, workloads: Mapping[DeviceGroup, list[Workload]], budget: Budget) -> None:
        """Each queue of kernels is worked through in turn, and no queue waits for another."""
        queues = [(group, queue) for group, own in workloads.items() for queue in _queues(own, group.at_once)]

        def search(group: DeviceGroup, queue: list[Workload], shared: Progress | None = None) -> None:
            for number, workload in enumerate(queue):
                try:
                    self._results[id(workload)] = self._search(group, workload, _share(budget, queue[number:]), shared)
                except TunerError as error:
                    if shared:  # the command fails only when the other queues end, which may take long
                        names = ", ".join(dict.fromkeys(left.description.name for left in queue[number:]))
                        warn(f"giving up {names} on {group.gpu.name}: {error}")
                    raise

        if len(queues) == 1:
            search(*queues[0])
        else:
            kernels = sum(map(len, workloads.values()))
            title = f"{len(workloads)} kinds of card" if len(workloads) > 1 else f"{kernels} kernels"
            with Progress(title, self._started) as shared, ThreadPoolExecutor(len(queues)) as threads:
                searches = [threads.submit(search, group, queue, shared) for group, queue in queues]
                try:
                    wait(searches)  # one queue's failure does not end the others' work
                finally:
                    self._ledger.stop()
            for finished in searches:
                finished.result()

    def _search(self, group: DeviceGroup, workload: Workload, budget: Budget, shared: Progress | None) -> list[Result]:
        description, count = workload.description, len(workload.tasks)
        note(f"Tuning {description.name} on {group.gpu.name}: {count} shape{'s' * (count != 1)}")
        for text in workload.notes:
            warn(text)
        results = {task: Result(task, "failed", reason=reason) for task, reason in workload.refused.items()}
        if workload.problems:
            strategy = make_strategy(self._sampler, workload.problems, self._seed)
            progress = shared or Progress(description.name, self._started)
            listener = self._ledger.listener(description, group.gpu, progress)
            search = Search(group.bench(description), workload.problems, strategy, budget, listener)
            search.recall(*self._ledger.stored(description.origin))
            with nullcontext() if shared else progress:
                results |= {result.task: result for result in search.run()}
            note_rejections(search.trials())
            note_disagreements(workload, list(results.values()))
        return [results[task] for task in workload.tasks]


def _note_usage(group: DeviceGroup) -> None:
    usage, on_card = group.usage(), bool(group.gpu.capability)
    parts = {"inputs": "prepare", "trials": "trial", "finals": "race", "full gate": "check"}
    spent = ", ".join(f"{label} {usage.busy_s[method] / usage.cards:.1f} s" for label, method in parts.items())
    who = "card" if on_card else "interpreter"
    note(
        f"  {who if isinstance(group, LocalDeviceGroup) else f'each of {usage.cards} x {group.gpu.name}'}: {spent}",
        "dim",
    )
    if on_card:
        each = usage.busy_s["build"] / usage.cores
        note(f"  compiling: {usage.binaries:,} binaries, {each:.1f} s on each of {usage.cores} cores", "dim")


def _queues(workloads: Sequence[Workload], count: int) -> list[list[Workload]]:
    """At most `count`, with about as many shapes in each. Workloads of one template share one, as they may overlap."""
    queues: list[list[Workload]] = [[] for _ in range(count)]
    by_template: dict[str, list[Workload]] = {}
    for workload in workloads:
        shortest = min(queues, key=lambda queue: sum(len(queued.tasks) for queued in queue))
        by_template.setdefault(workload.description.origin.template, shortest).append(workload)
    return [queue for queue in queues if queue] or [[]]


def _share(budget: Budget, remaining: Sequence[Workload]) -> Budget:
    """The first workload's part of the time that is left, by its number of shapes."""
    if budget.deadline is None:
        return budget
    now, shapes = time.monotonic(), len(remaining[0].tasks)
    share = shapes / sum(len(workload.tasks) for workload in remaining)
    return replace(budget, deadline=now + share * (budget.deadline - now) - _RECORDING_S * shapes)
