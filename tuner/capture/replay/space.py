"""The space of a captured kernel or host function: the one that was found, with the user's changes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from tuner.capture.spaces import in_order
from tuner.core.errors import TunerError, choices
from tuner.core.space import Space
from tuner.core.task import Config, Value
from tuner.formats.capture import LAUNCH_OPTIONS, CapturedKernel, Recording
from tuner.formats.space import read_changes, read_space

Recordings = Mapping[str, Recording]  # by the `id` of their shapes


def launch_space(path: Path, kernel: CapturedKernel, recordings: Recordings) -> tuple[Space, dict[str, Config]]:
    """With each shape's default: what the program ran, and the host code's value for each constant that is added."""
    space = Space.parse(kernel.values, kernel.rules)
    if path.exists():
        own, first = read_space(path), next(iter(recordings.values()))
        constants = [name for name in first.constants if all(name in each.constants for each in recordings.values())]
        _check_names(str(path), kernel.name, own, [*space.values, *constants], space.values)
        space = _merged(space, own)
    known = {id: LAUNCH_OPTIONS | each.constants | each.default for id, each in recordings.items()}
    return space, {id: {name: values.get(name) for name in space.values} for id, values in known.items()}


def call_space(
    path: Path, function: CapturedKernel, recordings: Recordings, given: Space | None
) -> tuple[Space, dict[str, Config], Collection[str]]:
    """A space that is `given` takes the place of the one that was found, and the file at `path` changes that one.

    Calls differ in their candidates and values, so rules hold each to its own. One that lacks a name has None for it.
    """
    calls = {id: recording.call for id, recording in recordings.items() if recording.call}
    known = list(dict.fromkeys(name for recording in recordings.values() for name in recording.constants))
    found = list(dict.fromkeys(name for call in calls.values() for name in call.values))
    own, removed = (given, found) if given else read_changes(path, known) if path.exists() else (Space({}), [])
    source = "space" if given else str(path)
    _check_names(source, function.name, replace(own, values={**dict.fromkeys(removed, ()), **own.values}), known, found)
    for name, qualified in (pair for call in calls.values() for pair in call.ambiguous.items()):
        if name in own.values:
            raise TunerError(
                f"{source}: several kernels of {function.name} take {name}; write {' or '.join(qualified)}"
            )
    values: dict[str, dict[str, list[Value]]] = {}
    for id, call in calls.items():
        written = recordings[id].constants
        values[id] = {name: listed for name, listed in call.values.items() if name not in removed}
        values[id] |= {name: list(listed) for name, listed in own.values.items() if name in written}
        values[id] |= {name: [written[name]] for name in call.required if not _is_set(name, values[id])}
    names = list(dict.fromkeys(name for each in values.values() for name in each))
    union = {name: in_order(v for each in values.values() for v in each.get(name, [None])) for name in names}
    rules = [
        f"id != {id!r} or {name} in {tuple(each.get(name, [None]))!r}"
        for id, each in values.items()
        for name in names
        if set(each.get(name, [None])) != set(union[name])
    ]
    limits = [f"id != {id!r} or {rule}" for id, call in calls.items() for rule in call.rules]
    sensible = Space.parse({}, limits, known=known)
    sensible = Space(union, tuple(rule for rule in sensible.rules if rule.names <= {"id", *names}))  # type: ignore[arg-type]
    listed = {name: tuple(union[name]) for name in own.values}
    space = _merged(sensible, replace(own, values=listed)).merged(Space.parse(union, rules))
    defaults = {
        id: {n: recordings[id].constants[n] if n in each else None for n in names} for id, each in values.items()
    }
    return space, defaults, own.values.keys()


def _is_set(keyword: str, names: Collection[str]) -> bool:
    """Whether a launch's keyword is among the names, with its kernel's name before it or without."""
    return any(keyword in (name, name.rpartition(".")[2]) or name == keyword.rpartition(".")[2] for name in names)


def _check_names(source: str, unit: str, own: Space, known: Collection[str], found: Collection[str]) -> None:
    for table in (own, *own.overrides.values()):
        for name in table.values.keys() - set(known):
            raise TunerError(f"{source}: {unit} has no parameter {name}; {choices(name, known)}")
    for name in {name for table in own.overrides.values() for name in table.values} - {*found, *own.values}:
        raise TunerError(f"{source}: {name} needs values in [values] too, for the other architectures")


def _merged(space: Space, own: Space) -> Space:
    """The built-in rules only keep tiles sensible, and give way where the user lists a block's values."""
    listed = {name for name in own.values if name.rpartition(".")[2] not in LAUNCH_OPTIONS}
    merged = Space(space.values, tuple(rule for rule in space.rules if not rule.names & listed)).merged(own)
    return Space(merged.values, merged.rules, merged.features, own.overrides)
