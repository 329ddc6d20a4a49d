"""What a config file should hold, given the store's runs and what it holds now."""

from collections.abc import Iterable
from dataclasses import replace

from tuner.core.config_file import ConfigFile, Entry
from tuner.core.task import Key, Task, key_of
from tuner.tracking.run import Run


def merged(head: ConfigFile, old: ConfigFile | None, winners: Iterable[Run], failed: Iterable[Task]) -> ConfigFile:
    """`head` with the winners, and those old entries that are of its source and have not failed since."""
    entries: dict[tuple[str, Key], Entry] = {}
    if old and old.source == head.source:
        entries = {(entry.dtype, key_of(entry.shape)): _labelled(entry, old.triton, head) for entry in old.entries}
    for task in failed:
        entries.pop(task.key[2:], None)
    for run in winners:
        result, earlier = run.result, entries.get(run.result.task.key[2:])
        ours = {
            "latency_us": result.latency_us,
            "interval_us": list(result.intervals.get("latency_us", ())) or None,
            "winner_us": None,  # only an entry that shares another shape's config has one
            "run_id": run.mlflow_id,
            "warning": result.warning,
        }
        notes = (earlier.notes if earlier else {}) | ours | {"triton": run.origin.triton}
        notes = {key: value for key, value in notes.items() if value is not None or key not in ours}
        entry = Entry(result.task.dtype, result.task.shape, result.config or {}, notes)
        entries[result.task.key[2:]] = _labelled(entry, None, head)
    return replace(head, entries=list(entries.values()), notes=old.notes if old else {})


def _labelled(entry: Entry, inherited: str | None, head: ConfigFile) -> Entry:
    """With its own `triton` key exactly if its version is not the file's."""
    notes = {**entry.notes, "triton": entry.notes.get("triton", inherited)}
    if notes["triton"] == head.triton:
        del notes["triton"]
    return replace(entry, notes=notes)
