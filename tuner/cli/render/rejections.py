"""Telling a person which configs failed, and what they have in common."""

from collections.abc import Sequence

from tuner.cli.render.console import note
from tuner.core.measurement import Trial
from tuner.core.task import text_of
from tuner.search.culprits import shared_values


def note_rejections(trials: Sequence[Trial]) -> None:
    """One paragraph for each kind of failure among one kernel's trials."""
    for status in dict.fromkeys(trial.measurement.status for trial in trials if not trial.measurement.ok):
        if status == "out_of_resources" and any(trial.measurement.ok for trial in trials):
            continue  # any space that is worth searching goes past the card's limits
        failed = [trial for trial in trials if trial.measurement.status == status]
        tasks = {trial.task for trial in failed}
        passing = [trial.config for trial in trials if trial.measurement.ok and trial.task in tasks]
        shared = shared_values([trial.config for trial in failed], passing)
        first = failed[0]
        note(f"{first.task.kernel}: {len(failed)} rejected as {status}" + (f"; {shared}" if shared else ""), "yellow")
        note(f"  such as {text_of(first.config)} at {text_of(first.task.shape)}: {first.measurement.reason}")
