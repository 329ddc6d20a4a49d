"""What a report shows: one section for each template, GPU, goal and dtype."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tuner.core.errors import TunerError
from tuner.core.measurement import Trial
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.core.text import reading_order
from tuner.search.journal import Journal, stands_in
from tuner.tracking.run import Run
from tuner.tracking.selection import LatestRuns

T = TypeVar("T")

# Of one report, whose trials are read from the journal. All shapes appear in the charts that need none.
_DETAILED_SHAPES = 96
_TRIALS_ONLY = (
    "From a landscape, which holds trials only: a winner is the fastest trial, trials are in the file's order, "
    "and there is no default, baseline or roofline."
)


@dataclass
class Section:
    name: str  # the kernel's, or its target where templates share one
    results: list[Result]
    facts: dict[str, str] = field(default_factory=dict)  # such as the Triton version
    trials: dict[Task, list[Trial]] = field(default_factory=dict)
    omitted: dict[Task, int] = field(default_factory=dict)  # rejections that the results only count
    notes: list[str] = field(default_factory=list)
    ranges: list[Result] = field(default_factory=list)


def store_sections(found: Sequence[LatestRuns], store: Path, warn: Callable[[str], None]) -> list[Section]:
    groups: list[tuple[Section, list[Run]]] = []
    for latest in found:
        template = latest.template
        shared = any(other.template.kernel == template.kernel and other.template != template for other in found)
        ordered = sorted(latest.runs, key=lambda run: reading_order(run.result.task))
        for dtype in dict.fromkeys(run.result.task.dtype for run in ordered):
            runs = [run for run in ordered if run.result.task.dtype == dtype]
            name = ", ".join([template.target if shared else template.kernel, *latest.origin.goal.words])
            groups.append((section := _section(name, runs), runs))
            section.ranges = [run.result for run in latest.ranges if run.result.dtype == dtype]
    each = _shapes_per_section([len(runs) for _, runs in groups])
    detailed = [(section, spread(runs, each)) for section, runs in groups]
    journal: dict[Task, list[tuple[Origin, Trial]]] = {}
    missing = "This store has no journal of these trials"
    try:
        tasks = {run.result.task for _, runs in detailed for run in runs}
        for origin, trial in Journal(store).read(is_wanted=tasks.__contains__):
            journal.setdefault(trial.task, []).append((origin, trial))
    except TunerError as error:
        warn(str(error))
        missing = "The journal could not be read"
    for section, runs in detailed:
        for run in runs:
            if trials := [trial for origin, trial in journal.get(run.result.task, []) if stands_in(origin, run.origin)]:
                section.trials[run.result.task] = trials
        if not section.trials:
            section.notes.append(f"{missing}, so the charts of the parameters are left out.")
        elif len(section.trials) < len(section.results):
            counts = f"{len(section.trials)} of the {len(section.results):,} shapes"
            section.notes.append(f"The charts of the parameters cover {counts}.")
    return [section for section, _ in groups]


def landscape_sections(trials: Iterable[Trial]) -> list[Section]:
    by_task: dict[Task, list[Trial]] = {}
    for trial in trials:
        by_task.setdefault(trial.task, []).append(trial)
    sections: dict[tuple[str, str, str], Section] = {}
    for task in sorted(by_task, key=lambda task: (task.kernel, task.gpu, reading_order(task))):
        section = sections.setdefault(task.key[:3], Section(task.kernel, [], notes=[_TRIALS_ONLY]))
        section.results.append(_fastest(task, by_task[task]))
        section.trials[task] = by_task[task]
    return list(sections.values())


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly apart."""
    return list(items) if len(items) <= count else [items[i * len(items) // count] for i in range(count)]


def _shapes_per_section(sizes: Sequence[int]) -> int:
    """The most shapes that one section may detail. What small sections leave over goes to the large ones."""
    fitting = (most for most in range(1, _DETAILED_SHAPES + 1) if sum(min(most, n) for n in sizes) <= _DETAILED_SHAPES)
    return max(fitting, default=1)


def _section(name: str, runs: Sequence[Run]) -> Section:
    labels = {"Triton": "triton", "torch": "torch", "driver": "driver", "source": "source"}
    facts = {label: ", ".join(sorted({getattr(run.origin, key) for run in runs})) for label, key in labels.items()}
    omitted = {run.result.task: run.rejected_omitted for run in runs}
    known = {label: text for label, text in facts.items() if text not in ("none", "unknown")}
    return Section(name, [run.result for run in runs], known, omitted=omitted)


def _fastest(task: Task, trials: Sequence[Trial]) -> Result:
    curve: list[tuple[int, float]] = []
    for number, trial in enumerate(trials, 1):
        if (latency := trial.measurement.latency_us) and (not curve or latency < curve[-1][1]):
            curve.append((number, latency))
    if not curve:
        return Result(task, "failed", trials=len(trials), reason="no config passed the gate")
    number, latency = curve[-1]
    return Result(task, "ok", trials[number - 1].config, latency, trials=len(trials), curve=curve)
