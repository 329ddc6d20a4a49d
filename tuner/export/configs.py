"""Writing one template's winners on one GPU to its config file, and what the other formats share with that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tuner.bench.cards import Card, find_cards, interpreter_card
from tuner.capture.pin.files import with_nearby
from tuner.core.choice import held_out_loss
from tuner.core.errors import TunerError
from tuner.core.files import keep_copy, locked
from tuner.core.goal import Goal
from tuner.core.gpu import INTERPRETER
from tuner.core.result import USUAL_COMPILER_OPTIONS
from tuner.core.task import Key, key_of, text_of
from tuner.export.wrong_configs import without_wrong_configs
from tuner.formats.capture import CAPTURED, older_key
from tuner.formats.config_file import (
    ConfigFile,
    Entry,
    RangeEntry,
    config_folders,
    config_path,
    read_config_file,
    write_config_file,
)
from tuner.tracking.run import Run
from tuner.tracking.selection import LatestRuns
from tuner.tracking.templates import TemplateId, reference_of, same_hash

T = TypeVar("T")

_MAX_LISTED = 3


@dataclass(frozen=True)
class Options:
    replace: bool = False
    allow_unwell: bool = False
    warn: Callable[[str], None] = lambda text: None
    # Applies `--max-configs` to a merged file. Returns the new file, and the `details` of what it chose.
    limit: Callable[[LatestRuns, ConfigFile], tuple[ConfigFile, dict[str, Any]]] = lambda _, file: (file, {})


@dataclass(frozen=True)
class WrittenFile:
    path: Path
    gpu: str
    entries: int  # in the file
    exported: int  # of those, from the store
    backup: Path | None
    details: dict[str, Any] = field(default_factory=dict)  # the format's own keys of `--json`

    def to_json(self) -> dict[str, Any]:
        counts = {"gpu": self.gpu, "entries": self.entries, "exported": self.exported}
        return {"path": str(self.path), **counts, "backup": self.backup and str(self.backup), **self.details}


def export_configs(latest: LatestRuns, directory: Path, options: Options) -> list[WrittenFile]:
    """Writes nothing if there is no winner to add and no entry to drop."""
    new = winners(latest, options)
    path = config_path(directory, latest.template.kernel, latest.gpu)
    if not new and not path.exists():
        return []
    with locked(path.parent):
        old, problem = read_existing(path, lambda: _read_own(path, latest), options)
        is_stale = old is not None and not same_hash(old.source, latest.origin.source)
        kept = [] if old is None or is_stale else _still_valid(old, latest)
        dropped = {*map(entry_key, old.tuned if old else ())} - {*map(entry_key, kept)}
        if not new and (is_stale or not dropped):
            return []
        file, details = file_to_write(None if options.replace else old, latest, new, options)
        if dropped and is_stale:
            problem = f"dropped the entries of {path}, which were tuned for other source code"
        elif dropped:
            failed = dropped <= _failed_keys(latest)
            why = "whose shapes have failed since" if failed else "which were gated against an earlier reference"
            problem = f"dropped {len(dropped)} of the entries of {path}, {why}"
        backup = back_up(path, problem, options)
        write_config_file(path, with_nearby(file) if latest.origin.template.startswith(CAPTURED) else file)
    return [written_file(path, file, new, backup, details)]


def file_to_write(
    old: ConfigFile | None, latest: LatestRuns, new: Sequence[Run], options: Options
) -> tuple[ConfigFile, dict[str, Any]]:
    """The merged file within `--max-configs`, with no config that is known to be wrong, and the details to report."""
    file, details = options.limit(latest, merged(old, latest, new))
    return without_wrong_configs(file, latest, options.warn), details


def written_file(
    path: Path, file: ConfigFile, new: Sequence[Run], backup: Path | None, details: dict[str, Any]
) -> WrittenFile:
    ranges = [
        {"dtype": entry.dtype, "shape": entry.shape, "configs": len(entry.choice.configs)}
        | {key: entry.notes.get(key) for key in held_out_loss(())}
        for entry in sorted(file.ranges, key=lambda entry: entry.order)
    ]
    exported = len({run.result.task.key[2:] for run in new}.intersection(map(entry_key, file.entries)))
    details = details | ({"ranges": ranges} if ranges else {})
    return WrittenFile(path, file.gpu, len(file.entries), exported, backup, details)


def _failed(latest: LatestRuns) -> list[Run]:
    return [*latest.failed, *(run for run in latest.ranges if run.result.status != "ok")]


def _failed_keys(latest: LatestRuns) -> set[tuple[str, Key]]:
    failed = _failed(latest)
    older = {(run.result.dtype, key) for run in failed if (key := older_key(run.origin.template, run.result.shape))}
    return older | {run.result.task.key[2:] for run in failed}


def _read_own(path: Path, latest: LatestRuns) -> ConfigFile:
    old, template = read_config_file(path), latest.template
    if (old.kernel, old.gpu) != (template.kernel, latest.gpu):
        raise TunerError(f"{path} holds configs of {old.kernel} on {old.gpu}")
    # A file beside the template is its own even if it was copied along with it from another project.
    beside = template.file is not None and path.parents[1] == template.file.parent / "configs"
    of_namesake = not beside and any(same_hash(old.source, source) for source in latest.foreign_sources)
    if of_namesake or old.is_foreign(latest.origin.template, latest.origin.source):
        raise TunerError(f"{path} belongs to another template named {old.kernel} ({old.template})")
    check_goal(path, old.goal, latest.origin.goal)
    return old


def check_goal(path: Path, held: Goal, new: Goal) -> None:
    if held != new:
        raise TunerError(f"{path} was tuned with {held}, and these winners with {new}")


def winners(latest: LatestRuns, options: Options) -> list[Run]:
    """The runs to export. Warns of the shapes that are left out."""
    passed = [
        run for run in sorted([*latest.runs, *latest.ranges], key=lambda run: run.id) if run.result.status == "ok"
    ]
    unwell = [run for run in passed if run.result.warning]
    warnings = [f"no winner for {_listed(failed)}"] if (failed := _failed(latest)) else []
    if unwell and options.allow_unwell:
        warnings.append(f"exported with a warning, as the card was unwell: {_listed(unwell)}")
    elif unwell:
        warnings.append(f"left out, as the card was unwell: {_listed(unwell)}. Search again, or pass --allow-unwell")
    for warning in [*warnings, *(f"left out {shapes}" for shapes in latest.left_out())]:
        options.warn(f"{latest.template.kernel} on {latest.gpu}: {warning}")
    return [run for run in passed if options.allow_unwell or not run.result.warning]


def _listed(runs: Sequence[Run]) -> str:
    named = "; ".join(f"{text_of(run.result.task.shape)} {run.result.task.dtype}" for run in runs[:_MAX_LISTED])
    return named + (f" and {len(runs) - _MAX_LISTED} more" if len(runs) > _MAX_LISTED else "")


def merged(old: ConfigFile | None, latest: LatestRuns, new: Sequence[Run]) -> ConfigFile:
    """The winners in `new`, with the entries of the `old` file that still hold."""
    origin = new[-1].origin if new else latest.origin
    labels = {"triton": origin.triton, "compiler_options": origin.compiler_options}
    entries: dict[tuple[str, Key], Entry | RangeEntry] = {}
    if old and same_hash(old.source, origin.source):
        inherited = {
            "triton": old.triton,
            "compiler_options": old.notes.get("compiler_options", USUAL_COMPILER_OPTIONS),
        }
        entries = {entry_key(entry): _labelled(entry, inherited, labels) for entry in _still_valid(old, latest)}
    for run in new:
        result, earlier = run.result, entries.get(run.result.task.key[2:])
        if key := older_key(run.origin.template, result.shape):
            earlier = entries.pop((result.dtype, key), earlier)
        measured = {
            "latency_us": result.latency_us,
            "interval_us": list(result.intervals.get("latency_us", ())) or None,
            "baseline_us": result.baseline_us if result.probes_us else None,
            "energy_j": result.energy_j,
            "probes_us": result.probes_us or None,
            "winner_us": None,  # only an entry that shares another shape's config has one
            "run_id": run.mlflow_id,
            "warning": result.warning,
            "weight": result.weight,
            **(held_out_loss(result.samples) if result.choice else {}),
        }
        notes = _updated(earlier.notes if earlier else {}, measured)
        notes |= {"triton": run.origin.triton, "compiler_options": run.origin.compiler_options}
        entry: Entry | RangeEntry = Entry(result.dtype, result.shape, result.config or {}, notes)
        if result.choice:
            entry = RangeEntry(result.dtype, result.shape, result.choice, notes)
        entries[entry_key(entry)] = _labelled(entry, {}, labels)
    own = {"reference": reference_of(latest.origin), "compiler_options": origin.compiler_options, **origin.goal.keys}
    about = latest.origin.source, origin.triton, origin.arch, origin.template, _updated(old.notes if old else {}, own)
    shapes = [entry for entry in entries.values() if isinstance(entry, Entry)]
    ranges = [entry for entry in entries.values() if isinstance(entry, RangeEntry)]
    return ConfigFile(latest.template.kernel, latest.gpu, shapes, *about, ranges)


def entry_key(entry: Entry | RangeEntry) -> tuple[str, Key]:
    return entry.dtype, key_of(entry.shape)


def _still_valid(old: ConfigFile, latest: LatestRuns) -> list[Entry | RangeEntry]:
    """The entries that were gated against the current reference, and whose shapes have not failed since."""
    current, named = reference_of(latest.origin), old.notes.get("reference")
    if current and named and not same_hash(str(named), current):
        return []
    outdated = [] if current and named else latest.old_reference  # if the file names none, the store has to tell
    dropped = _failed_keys(latest) | {run.result.task.key[2:] for run in outdated}
    return [entry for entry in old.tuned if entry_key(entry) not in dropped]


def _updated(notes: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change to None removes the key."""
    return {key: value for key, value in (notes | changes).items() if value is not None or key not in changes}


def _labelled(entry: Entry | RangeEntry, inherited: dict[str, Any], labels: dict[str, Any]) -> Entry | RangeEntry:
    """The entry with its own key for each label, such as `triton`, in which it differs from the file."""
    notes = entry.notes | {key: value for key, value in inherited.items() if key not in entry.notes}
    return replace(entry, notes={k: v for k, v in notes.items() if k not in labels or v != labels[k]})


def read_existing(path: Path, read: Callable[[], T], options: Options) -> tuple[T | None, str | None]:
    """What the file holds, or else why it cannot be merged into. Without `replace` that is an error."""
    try:
        return read() if path.exists() else None, None
    except TunerError as error:
        if options.replace:
            return None, str(error)
        raise TunerError(f"{error}. It was left alone; export elsewhere with -o, or over it with --replace") from None


def back_up(path: Path, problem: str | None, options: Options) -> Path | None:
    """If there is a `problem`, for which writing the file loses something, keeps a copy and warns."""
    if problem is None:
        return None
    backup = keep_copy(path)
    options.warn(f"{problem}; the old file is kept as {backup.name}")
    return backup


def output_path(typed: Path) -> Path:
    """Absolute. Refuses what cannot even be looked at, such as a loop of links or another user's folder."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            typed.stat()
        return typed.resolve()
    except OSError as error:
        raise TunerError(f"cannot write {typed}: {error.strerror}") from None


def folders_read(template: TemplateId) -> list[Path]:
    """Where the runtime looks for this template's configs and an export may write, best first."""
    # An upgrade would wipe what is written into an installed package.
    installed = template.file and {"site-packages", "dist-packages"} & set(template.file.parts)
    return config_folders(None if installed else template.file)


def card_named(name: str) -> Card | None:
    """This machine's card of exactly that name. Every machine has the interpreter."""
    cards = [interpreter_card()] if name == INTERPRETER.name else find_cards()
    return next((card for card in cards if card.gpu.name == name), None)
