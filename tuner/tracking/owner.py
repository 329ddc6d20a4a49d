"""Which template a run or trial belongs to, where several share a name."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from tuner.core.errors import TunerError, choices
from tuner.core.result import Origin
from tuner.core.task import Task
from tuner.core.template import module_name
from tuner.tracking.template_names import template_names
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel, user_path


class Stamp(NamedTuple):
    """How a search named its template."""

    kernel: str
    template: str
    file: str

    @classmethod
    def of(cls, origin: Origin, task: Task) -> "Stamp":
        return cls(task.kernel, origin.template, origin.file)


class Owner(NamedTuple):
    """One template, however many places it was searched from."""

    kernel: str
    template: str
    file: Path | None  # None for a built-in, which is the same wherever it is installed, or if the file is gone

    @property
    def target(self) -> str:
        """What to type to mean this one."""
        return f"{self.file}:{self.kernel}" if self.file else self.template

    @property
    def is_builtin(self) -> bool:
        return builtin_kernels().get(self.kernel, "").partition(":")[0] == self.template.partition(":")[0]


def owners(stamps: Iterable[Stamp]) -> dict[Stamp, Owner]:
    """Two files that both exist are two templates. One that is gone has moved, if there is one place to move to."""
    found = {stamp: Owner(stamp.kernel, stamp.template, None) for stamp in stamps}
    homes = {
        stamp: Path(stamp.file).resolve()
        for stamp, owner in found.items()
        if not owner.is_builtin and os.path.isfile(stamp.file)  # noqa: PTH113 (pathlib's raises in a private folder)
    }
    for stamp, owner in found.items():
        places = {home for other, home in homes.items() if other[:2] == stamp[:2]}
        found[stamp] = owner._replace(file=places.pop() if len(places) == 1 else homes.get(stamp))
    return found


def find_owner(target: str, known: Mapping[Stamp, Owner]) -> Owner | None:
    """The template that a name, `file.py:name` or `module:name` means, or None if it was never searched."""
    place, colon, name = target.rpartition(":")
    if named := {owner for owner in known.values() if owner.kernel == target}:
        matches = {owner for owner in named if owner.is_builtin} or named
    elif place.endswith(".py"):
        matches = _in_file(user_path(place, Path()).resolve(), name, known)
    elif colon:
        matches = _in_module(place, name, set(known.values()))
    else:
        matches = set()
    if len(matches) > 1:
        # Among namesakes that exist, only its old path tells apart a template whose file is gone.
        targets = {owner: f"{owner.file or stamp.file}:{owner.kernel}" for stamp, owner in known.items()}
        listed = ", ".join(sorted(targets[owner] for owner in matches))
        raise TunerError(f"{len(matches)} templates go by {target}; name one of: {listed}")
    if not matches and target not in builtin_kernels():
        if colon or "/" in target or "." in target:
            resolve_kernel(target, Path())  # raises for what cannot be a kernel
        else:
            kernels = sorted({owner.kernel for owner in known.values()} | builtin_kernels().keys())
            raise TunerError(f"no kernel named {target!r} has been searched; {choices(target, kernels)}")
    return next(iter(matches), None)


def _in_file(file: Path, name: str, known: Mapping[Stamp, Owner]) -> set[Owner]:
    kernel = template_names(file).get(name, name)
    named = {stamp: owner for stamp, owner in known.items() if stamp.kernel == kernel}
    if here := {owner for stamp, owner in named.items() if file in (owner.file, Path(stamp.file))}:
        return here
    # The store, or the project, came from somewhere else.
    template = f"{module_name(file)[1]}:{kernel}"
    return {
        owner
        for owner in named.values()
        if owner.template == template and not owner.file and not owner.is_builtin and file.is_file()
    }


def _in_module(module: str, name: str, known: set[Owner]) -> set[Owner]:
    matches = set()
    for owner in known:
        defined_in = owner.template.partition(":")[0]
        renamed = template_names(owner.file) if owner.file else {}
        # A package may hand out what its modules define, as `tuner.kernels:matmul` does.
        if f"{defined_in}.".startswith(f"{module}.") and owner.kernel == renamed.get(name, name):
            matches.add(owner)
    return {owner for owner in matches if owner.template.startswith(f"{module}:")} or matches
