"""The journal's trials of one kernel, as a landscape that `tuner replay` can search."""

from collections.abc import Sequence
from pathlib import Path

from tuner.core.measurement import Trial
from tuner.core.result import Origin
from tuner.formats.config_file import config_path
from tuner.search.journal import comparable
from tuner.tracking.owner import Owner, Stamp, find_owner, owners
from tuner.tracking.selection import matching_gpus


def latest_trials(
    journal: Sequence[tuple[Origin, Trial]], kernel: str, gpu: str | None
) -> tuple[Owner | None, list[Trial]]:
    """For each GPU, the trials that can be compared with its newest one."""
    known = owners(Stamp.of(origin, trial.task) for origin, trial in journal)
    owner = find_owner(kernel, known)
    own = [(origin, trial) for origin, trial in journal if known[Stamp.of(origin, trial.task)] == owner]
    latest = {trial.task.gpu: comparable(origin) for origin, trial in own}
    gpus = matching_gpus(gpu, latest)
    return owner, [t for origin, t in own if t.task.gpu in gpus and comparable(origin) == latest[t.task.gpu]]


def landscape_path(output: Path, kernel: str) -> Path:
    if output.name.lower().endswith((".csv", ".csv.gz")):
        return output
    return output / f"{config_path(output, kernel, '').parent.name}.csv.gz"
