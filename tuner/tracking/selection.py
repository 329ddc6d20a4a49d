"""Which of the recorded runs are a template's current results."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.goal import Goal
from tuner.core.gpu import name_matches
from tuner.core.ranges import has_range
from tuner.core.result import Origin, Result
from tuner.core.task import key_of
from tuner.core.text import reading_order
from tuner.formats.capture import older_key, read_capture, split_target
from tuner.tracking.run import Run
from tuner.tracking.templates import History, TemplateId, TemplateIndex, same_hash, same_reference
from tuner.workload.kernel_target import user_path


@dataclass(frozen=True)
class LatestRuns:
    """One template on one GPU, for one goal: the newest run of each dtype and shape."""

    template: TemplateId
    gpu: str
    origin: Origin  # of the newest run on this GPU, but with the current reference
    runs: list[Run]  # those of the current source and reference, oldest first
    old_source: list[Run]  # of shapes that were searched only for other source code
    old_reference: list[Run]  # of shapes that were searched for this source, but only against another reference
    foreign_sources: set[str]  # the hashes of other templates of the same name
    ranges: list[Run] = field(default_factory=list)  # as `runs`, which holds only single shapes

    @property
    def failed(self) -> list[Run]:
        return [run for run in self.runs if run.result.status != "ok"]

    def results(self) -> list[tuple[Result, dict[str, Any]]]:
        """In reading order, each with what its run adds to it."""
        return [
            (
                run.result,
                {"target": self.template.target, "source": run.origin.source, "triton": run.origin.triton}
                | {"run_id": run.mlflow_id, "search_id": run.search_id, "rejected_omitted": run.rejected_omitted},
            )
            for run in sorted(self.runs, key=lambda run: reading_order(run.result.task))
        ]

    def check_current(self, loaded: Origin) -> None:
        """Raises unless these runs are of the template as it was just loaded."""
        corrected = self.origin.reference and not same_reference(loaded, self.origin)
        if corrected or not same_hash(loaded.source, self.origin.source):
            kernel = self.template.kernel
            raise TunerError(f"{kernel} was edited after its last search on {self.gpu}; search again first")

    def left_out(self) -> list[str]:
        causes = {"for earlier source code": self.old_source, "against an earlier reference": self.old_reference}
        return [f"{len(runs)} of the shapes, which were searched only {why}" for why, runs in causes.items() if runs]


class Selection:
    """The runs of one template, of a capture's kernels, or with no `kernel` of all templates."""

    def __init__(self, runs: Sequence[Run], kernel: str | Origin | None, warn: Callable[[str], None]) -> None:
        """`runs` are oldest first."""
        if isinstance(kernel, str) and (captured := split_target(kernel)):
            capture = read_capture(user_path(captured[0], Path()))
            kernels = capture.units if captured[1] is None else [capture.kernel(captured[1])]
            own = {(each.identity, each.source) for each in kernels}
            runs, kernel = [run for run in runs if (run.origin.template, run.origin.source) in own], None
        self._index = TemplateIndex((run.result.kernel, run.origin) for run in runs)
        self._histories = self._index.all() if kernel is None else [*filter(None, [self._index.find(kernel, warn)])]
        wanted = {(history.template.kernel, origin) for history in self._histories for origin in history.origins}
        others = {origin for history in self._histories for origin in history.other_references}
        self._of_other_references = [run for run in runs if run.origin in others]
        # Whatever their source, and however old.
        self._all = [run for run in runs if kernel is None or (run.result.kernel, run.origin) in wanted]
        self.runs = [run for run in self._all if not has_range(run.result.shape)]

    def latest(self, gpu: str | None = None) -> list[LatestRuns]:
        found = []
        gpus = matching_gpus(gpu, {run.result.gpu for run in self.runs})
        for history in sorted(self._histories, key=lambda history: (history.template.kernel, history.template.target)):
            kernel = history.template.kernel
            own = [run for run in self._all if run.result.kernel == kernel and run.origin in history.origins]
            for name in sorted(gpus):
                by_goal: dict[Goal, list[Run]] = {}
                for run in (run for run in own if run.result.gpu == name):
                    by_goal.setdefault(run.origin.goal, []).append(run)
                found += [self._latest(history, name, by_goal[goal]) for goal in sorted(by_goal)]
        return found

    def _latest(self, history: History, gpu: str, runs: list[Run]) -> LatestRuns:
        """A GPU that was not searched for the current source keeps the results of the source that it had last."""
        of_source = [run for run in runs if same_hash(run.origin.source, history.current.source)]
        of_source = of_source or [run for run in runs if same_hash(run.origin.source, runs[-1].origin.source)]
        # Without a hash of the reference alone, another GPU's `harness` may differ only by its version of nvcc.
        newest = history.current if history.current.reference else of_source[-1].origin
        current = {run.result.task: run for run in of_source if same_reference(run.origin, newest)}
        # The project may have been copied, with its config files, before its reference was corrected.
        copied = [run for run in self._of_other_references if run.origin in history.other_references]
        copied = [run for run in copied if run.origin.goal == runs[-1].origin.goal]
        earlier = [run for run in copied if run.result.gpu == gpu and run.id < runs[-1].id]
        old_reference = {run.result.task: run for run in earlier + of_source if run.result.task not in current}
        searched = current | old_reference
        old_source = {run.result.task: run for run in runs if run.result.task not in searched}
        ordered = _without_renamed(sorted(current.values(), key=lambda run: run.id))
        return LatestRuns(
            history.template,
            gpu,
            replace(of_source[-1].origin, reference=newest.reference, older_hashes=newest.older_hashes),
            [run for run in ordered if not has_range(run.result.shape)],
            list(old_source.values()),
            list(old_reference.values()),
            self._index.foreign_sources(history),
            [run for run in ordered if has_range(run.result.shape)],
        )


def _without_renamed(runs: list[Run]) -> list[Run]:
    """A launch's run under its id of version 0.1.0 gives way to a later one under its present id."""
    renamed_at = {key: run.id for run in runs if (key := older_key(run.origin.template, run.result.shape))}
    return [run for run in runs if run.id >= renamed_at.get(key_of(run.result.shape), "")]


def one_goal(recorded: Sequence[Goal], wanted: Goal | None, kernel: str, warn: Callable[[str], None]) -> Goal:
    """Which goal's results to export: the wanted one, else the last of those `recorded`."""
    chosen = wanted or recorded[-1]
    others = "; ".join(map(str, sorted({*recorded} - {chosen})))
    if chosen not in recorded:
        raise TunerError(f"{kernel} has no results for {chosen}, only for: {others}")
    if others and not wanted:
        warn(f"{kernel} was last searched with {chosen}, so only those results are exported. It also has: {others}")
    return chosen


def matching_gpus(wanted: str | None, names: Collection[str]) -> set[str]:
    """`cpu` is a word of the interpreter's name, so it needs no case of its own."""
    if wanted is None or wanted.lower() in ("auto", "all"):
        return set(names)
    matches = {name for name in names if name == wanted} or {name for name in names if name_matches(wanted, name)}
    if names and not matches:
        raise TunerError(f"there are no results for --gpu {wanted}, only for: {', '.join(sorted(names))}")
    return matches
