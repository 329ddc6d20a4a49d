"""Searches a recorded landscape, with no GPU and no store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.api.observer import Observer
from tuner.api.options import check_positive
from tuner.bench.replay import ReplayBench
from tuner.core.result import Result
from tuner.formats.landscape import read_landscape
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.registry import check_sampler
from tuner.search.studies import Studies
from tuner.search.task_state import TaskState

if TYPE_CHECKING:
    from optuna import Study
    from optuna.samplers import BaseSampler


@dataclass(frozen=True)
class Replayed:
    """One task's result, beside the least latency in its landscape. That is None if every config fails."""

    result: Result
    optimum_us: float | None
    study: "Study"

    @property
    def share(self) -> float | None:
        """Of the optimum's speed."""
        return self.optimum_us and (self.optimum_us / self.result.latency_us if self.result.latency_us else 0.0)


def replay(
    file: str | Path,
    trials: int | None = None,
    seed: int = 0,
    sampler: "str | BaseSampler" = "surrogate",
    observer: Observer | None = None,
) -> list[Replayed]:
    """Searches each kernel of a landscape file. The sampler sees only the rows that it has tried.

    Example:
        >>> worst = min(each.share for each in replay("matmul.csv.gz", trials=50, sampler="tpe"))
    """
    check_positive("--trials", trials, whole=True)
    check_sampler(sampler)
    bench, listener, replayed = ReplayBench(read_landscape(Path(file))), _Listener(observer or Observer()), []
    for kernel in dict.fromkeys(problem.task.kernel for problem in bench.problems):
        problems = [problem for problem in bench.problems if problem.task.kernel == kernel]
        studies = Studies(problems, sampler, seed)
        for result in Search(bench, problems, studies, Budget(trials), listener).run():
            replayed.append(Replayed(result, bench.optimum(result.task), studies.by_task[result.task]))
    return replayed


@dataclass
class _Listener(Listener):
    observer: Observer

    def tick(self, states: Sequence[TaskState]) -> None:
        self.observer.progress(states, sum(len(state.trials) for state in states))
