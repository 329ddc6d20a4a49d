"""Which of one GPU's runs may be published."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.config_file import ConfigFile
from tuner.core.task import Task, text_of
from tuner.tracking.run import Run
from tuner.tracking.selection import Standing

_MAX_LISTED = 3


@dataclass(frozen=True)
class Winners:
    head: ConfigFile  # with no entries
    runs: list[Run]
    failed: list[Task]
    warnings: list[str]  # of what is left out


def winners_of(standing: Standing, allow_unwell: bool) -> Winners:
    failed = [run.result.task for run in standing.runs if run.result.status != "ok"]
    runs = [run for run in standing.runs if run.result.status == "ok"]
    unwell = [run.result.task for run in runs if run.result.warning]
    runs = [run for run in runs if allow_unwell or not run.result.warning]
    origin = (runs or standing.runs)[-1].origin
    head = ConfigFile(
        standing.owner.kernel, standing.gpu, [], origin.source, origin.triton, origin.arch, origin.template
    )
    return Winners(head, runs, failed, _omissions(standing, failed, unwell, allow_unwell))


def _omissions(standing: Standing, failed: Sequence[Task], unwell: Sequence[Task], allow_unwell: bool) -> list[str]:
    warnings = []
    if failed:
        warnings.append(f"no winner for {_listed(failed)}")
    if unwell and allow_unwell:
        warnings.append(f"exported with a warning, as the card was unwell: {_listed(unwell)}")
    elif unwell:
        warnings.append(f"left out, as the card was unwell: {_listed(unwell)}. Search again, or pass --allow-unwell")
    if standing.outdated:
        warnings.append(f"left out {standing.outdated} of the shapes, which were searched only for earlier source code")
    return [f"{standing.owner.kernel} on {standing.gpu}: {warning}" for warning in warnings]


def _listed(tasks: Sequence[Task]) -> str:
    named = "; ".join(f"{text_of(task.shape)} {task.dtype}" for task in tasks[:_MAX_LISTED])
    return named + (f" and {len(tasks) - _MAX_LISTED} more" if len(tasks) > _MAX_LISTED else "")
