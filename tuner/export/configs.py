"""Writing one template's winners on one GPU to its config file."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.files import locked, write_atomically
from tuner.core.task import Key, Task, key_of, text_of
from tuner.formats.config_file import ConfigFile, Entry, config_path, read_config_file, write_config_file
from tuner.tracking.owner import Owner
from tuner.tracking.run import Run
from tuner.tracking.selection import Standing
from tuner.workload.kernel_target import user_path

FALLBACK = Path("configs")


def output_path(typed: Path) -> Path:
    """Absolute. Refuses what cannot even be looked at, such as a loop of links or another user's folder."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            typed.stat()
        return typed.resolve()
    except OSError as error:
        raise TunerError(f"cannot write {typed}: {error.strerror}") from None


def folders_read(owner: Owner, target: str) -> list[Path]:
    """Where the runtime looks for this template's configs and an export may write, best first."""
    folders = [user_path(chosen, Path()).resolve()] if (chosen := settings.config_dir()) else []
    place = target.rpartition(":")[0]
    file = owner.file
    if file is None and place.endswith(".py") and not owner.is_builtin:
        file = user_path(place, Path()).resolve()  # searched on another machine, or before a move
    # An upgrade would wipe what is written into an installed package.
    if file and file.is_file() and not {"site-packages", "dist-packages"} & set(file.parts):
        folders.append(file.parent / "configs")
    return folders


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


@dataclass
class Export:
    gpu: str
    path: Path | None = None  # None if there was nothing to write
    entries: int = 0  # in the file
    exported: int = 0  # of those, from the store
    backup: Path | None = None
    warnings: list[str] = field(default_factory=list)


def export_configs(
    standing: Standing,
    directory: Path,
    *,
    replace: bool,
    allow_unwell: bool,
    foreign_sources: Collection[str],
    limit: Callable[[ConfigFile], ConfigFile] | None = None,
) -> Export:
    """`foreign_sources` are the hashes of other templates that share this one's name.

    `limit` gets the merged file, so that it counts the entries that are kept too.
    """
    found = winners_of(standing, allow_unwell)
    head, winners, failed = found.head, found.runs, found.failed
    export = Export(standing.gpu, exported=len(winners), warnings=found.warnings)
    path = config_path(directory, head.kernel, head.gpu)
    if not winners and not path.exists():
        return export
    with locked(path.parent):
        old, obstacle = _existing(path, head, foreign_sources)
        if obstacle and not replace:
            raise TunerError(f"{obstacle}. It was left alone; export elsewhere with -o, or over it with --replace")
        stale = old is not None and old.source != head.source and bool(old.entries)
        failed_keys = {task.key[2:] for task in failed}
        withdrawn = sum((e.dtype, key_of(e.shape)) in failed_keys for e in old.entries) if old and not stale else 0
        if not winners and not withdrawn:
            return export
        file = merged(head, None if replace else old, winners, failed)
        file = limit(file) if limit else file
        if obstacle or stale or withdrawn:
            export.backup = back_up(path)
            loss = obstacle or (
                f"dropped {withdrawn} of the entries of {path}, whose shapes have failed since"
                if withdrawn
                else f"dropped the entries of {path}, which were tuned for other source code"
            )
            export.warnings.append(f"{loss}; the old file is kept as {export.backup.name}")
        write_config_file(path, file)
    export.path, export.entries = path, len(file.entries)
    return export


def _existing(path: Path, head: ConfigFile, foreign_sources: Collection[str]) -> tuple[ConfigFile | None, str | None]:
    """The file that is there, or else why it cannot be merged into."""
    if not path.exists():
        return None, None
    try:
        old = read_config_file(path)
    except TunerError as error:
        return None, str(error)
    if (old.kernel, old.gpu) != (head.kernel, head.gpu):
        return None, f"{path} holds configs of {old.kernel} on {old.gpu}"
    if old.is_foreign(str(head.template), str(head.source)) or old.source in foreign_sources:
        return None, f"{path} belongs to another template named {old.kernel} ({old.template})"
    return old, None


def back_up(path: Path) -> Path:
    names = (path.with_name(f"{path.name}{f'.{number}' if number > 1 else ''}.bak") for number in count(1))
    backup = next(name for name in names if not name.exists())
    try:
        write_atomically(backup, path.read_bytes())
    except OSError as error:
        raise TunerError(f"cannot keep a copy of {path}: {error.strerror}") from None
    return backup
