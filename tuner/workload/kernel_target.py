"""A kernel as people name it: a built-in, `file.py:name` or `module:name`. Nothing is imported."""

import os
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from tuner.core.errors import TunerError, choices
from tuner.formats.capture import split_target


@cache
def builtin_kernels() -> dict[str, str]:
    """Each installed kernel's name, and its `module:attribute`."""
    return dict(sorted((point.name, point.value) for point in entry_points(group="tuner.kernels")))


def user_path(text: str, folder: Path) -> Path:
    """A path as it was typed, taken from `folder`."""
    if "\0" in text or len(text) > 4096 or any(len(os.fsencode(part)) > 255 for part in text.split("/")):
        raise TunerError(f"{text!r:.60} cannot be a path")
    return folder / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for an unknown user)


def resolve_kernel(target: str, folder: Path) -> str:
    """The target as `module:attribute` or `/absolute/file.py:name`. Paths are taken from `folder`."""
    if target in builtin_kernels():
        return builtin_kernels()[target]
    place, _, name = target.rpartition(":")
    if place.endswith((".py", ".pickle")):  # `tuner.tune` pickles a template that has no file
        file = user_path(place, folder)
        if not file.is_file():
            raise TunerError(f"there is no file {file}")
        if not name.isidentifier():
            raise TunerError(f"{target!r} needs a template's name after the colon, as in {place}:softmax")
        return f"{file.resolve()}:{name}"
    if all(part.isidentifier() for part in [*place.split("."), name]):
        return target
    raise TunerError(_mistake(target, user_path(target, folder)))


def _mistake(target: str, path: Path) -> str:
    if target.endswith(".py") and path.is_file():
        return f"say which template of {target} to use, as in {target}:NAME"
    if split_target(target):
        return f"{target} is a capture, and this takes one kernel's name"
    if ":" in target:
        return f"cannot read the target {target!r}; write file.py:name or module:name"
    if target and path.is_dir():
        return f"{target} is a folder; name a template in it, as in {Path(target) / 'file.py'}:NAME"
    if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
        return f"{target} names no kernel; give it beside one, as in: KERNEL --shapes {target}"
    if path.is_file():
        return f"{target} is not a kernel, a study (.toml) or a config file (.json)"
    if "/" in target or "." in target:
        return f"there is no file {path}"
    return f"unknown kernel {target!r}; {choices(target, builtin_kernels())}. For your own, write file.py:name"
