"""Writing one template's winners on one GPU to its config file."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tuner.core.config_file import ConfigFile, config_path, read_config_file, write_config_file
from tuner.core.errors import TunerError
from tuner.core.files import locked, write_atomically
from tuner.core.task import key_of
from tuner.export.merge import merged
from tuner.export.winners import winners_of
from tuner.tracking.selection import Standing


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
