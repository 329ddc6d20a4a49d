"""Winners of captured kernels, as config files. A kernel finds its own by the hash of its source."""

import glob
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tuner.capture.pin.nearby import NOTE, Evidence, Nearby, Pin
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.files import keep_copy, locked
from tuner.core.goal import USUAL_GOAL, Goal
from tuner.core.result import Origin, Result
from tuner.core.task import Config
from tuner.formats.capture import CAPTURED
from tuner.formats.config_file import (
    ConfigFile,
    Entry,
    config_folders,
    config_path,
    read_config_file,
    read_config_files,
    write_config_file,
)


def store_folder() -> Path:
    return settings.store_dir() / "pins"


def stored_path(kernel: str, source: str, gpu: str) -> Path:
    """One store serves many programs, whose kernels may share a name."""
    return config_path(store_folder(), f"{kernel.partition('-')[0]}-{source}", gpu)


def pin_folders() -> list[Path]:
    """Where pins are looked for, best first."""
    return [*config_folders(), store_folder()]


def pin_files(folders: Sequence[Path], gpu: str, name: str | None = None) -> list[ConfigFile]:
    """The files for exactly this card: all, or those of the functions with this name, whatever their source."""
    pattern = f"{glob.escape(name or '')}*/"
    places = [place for folder in folders for place in sorted(folder.glob(pattern))]
    paths = [config_path(each.parent, each.name, gpu) for each in places if name in (None, each.name.partition("-")[0])]
    files = read_config_files(filter(Path.is_file, paths), lambda error: warnings.warn(f"tuner: {error}", stacklevel=1))
    return [file for file in files.values() if file.gpu == gpu and (file.template or "").startswith(CAPTURED)]


def sources_by_family(files: Sequence[ConfigFile]) -> dict[str | None, str]:
    """The source of the kernel that has a pin of each family, among the `pin_files` of one name."""
    return {Nearby.of(entry).family: file.source for file in reversed(files) if file.source for entry in file.entries}


class Pins:
    """One kernel's pins, by the `id` of their shapes. Only files of the best one's goal count."""

    def __init__(self, files: Sequence[ConfigFile], source: str) -> None:
        """`files` are the `pin_files` of its name."""
        files = [file for file in files if file.source == source]
        self.goal = files[0].goal if files else USUAL_GOAL
        files = [file for file in files if file.goal == self.goal]
        self.by_id = {str(entry.shape.get("id")): Pin(entry) for file in reversed(files) for entry in file.entries}
        self.configs = {id: pin.entry.config for id, pin in self.by_id.items()}
        self.were_searched = bool(files)

    @property
    def gain_nothing(self) -> bool:
        """Whether the author's values won at every shape."""
        notes = [pin.entry.notes for pin in self.by_id.values()]
        return all(each.get("latency_us") and each["latency_us"] == each.get("default_us") for each in notes)


def stored_pins(name: str, source: str, gpu: str) -> Pins:
    """The store's alone. `name` may end in a hyphen and a hash."""
    return Pins(pin_files([store_folder()], gpu, name.partition("-")[0]), source)


def pins_of(folders: Sequence[Path], name: str, source: str, gpu: str) -> dict[str, Config]:
    return Pins(pin_files(folders, gpu, name), source).configs


def save_pin(
    origin: Origin, result: Result, warn: Callable[[str], None], nearby: Nearby | None = None, older: Iterable[str] = ()
) -> None:
    """Replaces the store's pin for this shape, and those with the `older` ids of its launch.

    A failed shape loses its pin, and a winner with a warning gets none.
    """
    task = result.task
    if result.warning and result.config:
        return
    path = stored_path(task.kernel, origin.source, task.gpu)
    with locked(path.parent):
        old = _pins_to_keep(path, origin.goal, warn)
        # An id that lacks the hash of the kernel's globals is an older pin of the same launch.
        ids = task.shape.get("id"), str(task.shape.get("id")).partition("-")[0], *older
        entries = [entry for entry in old if entry.shape.get("id") not in ids]
        if result.config is not None:
            notes: dict[str, Any] = {
                "latency_us": result.latency_us,
                "default_us": result.default_us,
                "probes_us": result.probes_us,
            }
            notes |= {NOTE: asdict(nearby)} if nearby else {}
            entries.append(Entry(task.dtype, task.shape, result.config, notes))
        labels = origin.source, origin.triton, origin.arch, origin.template
        write_config_file(path, ConfigFile(task.kernel, task.gpu, entries, *labels, origin.goal.keys))


def set_aside_other_goals(name: str, source: str, gpu: str, goal: Goal, warn: Callable[[str], None]) -> None:
    if (path := stored_path(name, source, gpu)).is_file():
        with locked(path.parent):
            _pins_to_keep(path, goal, warn)


def revert_pin(name: str, source: str, gpu: str, id: str) -> None:
    """Gives the store's pin the author's config. With no pin, its shape might take a neighbour's winner."""

    def reverted(entry: Entry) -> list[Entry]:
        notes = entry.notes | {"latency_us": entry.notes.get("default_us")}
        return [replace(entry, config=config, notes=notes) for config in Nearby.of(entry).authors[:1]]

    _edit_pin(stored_path(name, source, gpu), id, reverted)


def set_evidence(name: str, source: str, gpu: str, id: str, evidence: Evidence | None) -> None:
    def edited(entry: Entry) -> list[Entry]:
        return [replace(entry, notes=entry.notes | {NOTE: asdict(replace(Nearby.of(entry), evidence=evidence))})]

    _edit_pin(stored_path(name, source, gpu), id, edited)


def _edit_pin(path: Path, id: str, edit: Callable[[Entry], list[Entry]]) -> None:
    with locked(path.parent):
        file = read_config_file(path)
        entries = [new for old in file.entries for new in (edit(old) if old.shape.get("id") == id else [old])]
        write_config_file(path, replace(file, entries=entries))


def clear_pins(name: str, source: str, gpu: str) -> None:
    """The file stays, with no entries, so that a pinned program can say that the kernel was searched."""
    path = stored_path(name, source, gpu)
    with locked(path.parent):
        write_config_file(path, replace(read_config_file(path), entries=[]))


def with_nearby(file: ConfigFile) -> ConfigFile:
    """An exported file of pins, with what the store's pins of its goal know that serves other shapes."""
    pins = stored_pins(file.kernel, str(file.source), file.gpu)
    stored = pins.by_id if pins.goal == file.goal else {}

    def completed(entry: Entry) -> Entry:
        notes = pin.entry.notes if (pin := stored.get(str(entry.shape.get("id")))) else {}
        return replace(entry, notes=entry.notes | {NOTE: notes[NOTE]}) if NOTE in notes else entry

    return replace(file, entries=[*map(completed, file.entries)])


def _pins_to_keep(path: Path, goal: Goal, warn: Callable[[str], None]) -> list[Entry]:
    """A file of another goal is moved to a backup."""
    try:
        old = read_config_file(path)
    except TunerError:
        return []  # there is no file, or it is damaged and is replaced
    if old.goal == goal or not old.entries:
        return old.entries
    warn(f"the pins of {old.kernel} were tuned with {old.goal}, not {goal}, and are set aside as {keep_copy(path)}")
    path.unlink()
    return []
