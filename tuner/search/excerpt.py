"""A few studies of a journal."""

from collections.abc import Collection
from pathlib import Path

from tuner.core.measurement import Trial
from tuner.core.result import Origin
from tuner.core.task import Task
from tuner.search.journal import Journal


def read_trials(store: Path, tasks: Collection[Task]) -> list[tuple[Origin, Trial]]:
    return Journal(store).read(tasks=tasks)
