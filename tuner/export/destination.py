"""The folder that an export goes to."""

from contextlib import suppress
from pathlib import Path

from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.tracking.owner import Owner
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
