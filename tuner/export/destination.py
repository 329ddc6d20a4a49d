"""The folder that an export goes to."""

from pathlib import Path

from tuner.core import settings
from tuner.tracking.owner import Owner
from tuner.workload.kernel_target import user_path

FALLBACK = Path("configs")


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
