"""The journal's trials of one kernel, as a landscape that `tuner replay` can search."""

from collections.abc import Callable
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.goal import Goal
from tuner.core.result import Origin
from tuner.export.configs import WrittenFile, folders_read, output_path
from tuner.formats.config_file import config_path
from tuner.formats.landscape import write_landscape
from tuner.search.journal import Journal, stands_in
from tuner.tracking.reader import deliver_waiting
from tuner.tracking.selection import matching_gpus, one_goal
from tuner.tracking.templates import TemplateIndex, same_hash


def export_landscape(
    store: Path,
    kernel: str | Origin,
    gpu: str | None,
    goal: Goal | None,
    output: Path | None,
    warn: Callable[[str], None],
) -> tuple[str, WrittenFile]:
    """Writes each GPU's trials that can be compared with its newest one. Returns the kernel's name and the file."""
    deliver_waiting(store, warn)
    journal = Journal(store).read()
    if not (history := TemplateIndex((trial.task.kernel, origin) for origin, trial in journal).find(kernel, warn)):
        name = kernel if isinstance(kernel, str) else kernel.template
        raise TunerError(f"{name} has no trials in {store}; first run: tuner search {name}")
    own = [(origin, trial) for origin, trial in journal if origin in history.origins]
    gpus = matching_gpus(gpu, {trial.task.gpu for _, trial in own})
    goal = one_goal(
        [origin.goal for origin, trial in own if trial.task.gpu in gpus], goal, history.template.kernel, warn
    )
    own = [(origin, trial) for origin, trial in own if origin.goal == goal and trial.task.gpu in gpus]
    current = [(origin, trial) for origin, trial in own if same_hash(origin.source, history.current.source)]
    latest = {trial.task.gpu: origin for origin, trial in own + current}
    trials = [trial for origin, trial in own if stands_in(origin, latest[trial.task.gpu])]
    name, path = history.template.kernel, output or next(iter(folders_read(history.template)), Path("configs"))
    if not path.name.lower().endswith((".csv", ".csv.gz")):
        path /= "-".join([config_path(path, name, "").parent.name, *goal.words]) + ".csv.gz"
    write_landscape(path := output_path(path), trials)
    return name, WrittenFile(path, "", len(trials), len(trials), None)
