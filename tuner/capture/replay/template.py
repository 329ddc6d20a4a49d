"""A captured kernel as a Template: each recorded launch is a shape, and the author's config is the reference."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from tuner.backends.launch_hooks import no_dispatch_modes
from tuner.capture.launcher import LAUNCH_OPTIONS
from tuner.capture.pin.files import pin_folders, pins_of
from tuner.capture.replay.launch import Replay, Tensors
from tuner.capture.replay.probing import prepared
from tuner.capture.replay.tolerance import Tolerance, changed
from tuner.capture.site import ID
from tuner.core.errors import TunerError, choices
from tuner.core.gpu import Gpu
from tuner.core.space import Space
from tuner.core.task import Config, Shape
from tuner.core.template import Template
from tuner.formats.capture import CapturedKernel, Recording, read_capture
from tuner.formats.space import read_space
from tuner.gate.storage import Copies

_HARNESS = "captured-2"  # a change to what this package's gate accepts needs a new one


@dataclass(frozen=True)
class _Template(Template):
    """Its functions are this module's, so its identity and source hash are taken from the capture."""

    def name_after(self, folder: Path, kernel: CapturedKernel) -> None:
        vars(self).update(file=folder, identity=kernel.identity, source=kernel.source, harness=_HARNESS)


class Captured:
    """The host function takes two dicts of tensors: `data`, which the full gate may vary, and the other `args`."""

    def __init__(self, folder: Path, name: str) -> None:
        capture = read_capture(folder)
        if capture.python != (ours := "{}.{}".format(*sys.version_info)):
            raise TunerError(f"{folder} holds code of Python {capture.python}, and this is {ours}; search it with that")
        sys.path += [entry for entry in capture.path if entry not in sys.path]
        kernel = self._kernel = capture.kernel(name)
        self._shapes = {str(launch.shape[ID]): launch.shape for launch in kernel.recorded}
        self._recordings = {str(each.shape[ID]): each.recording for each in kernel.launches if each.recording}
        space = _space(folder / f"{name}.toml", kernel, list(self._recordings.values()))
        self._replays = {
            id: Replay(folder, recording, _default(recording, space)) for id, recording in self._recordings.items()
        }
        self.template = _Template(
            name=name,
            function=self._launch,
            space=space,
            default=lambda id: self._replays[id].default,
            shape=lambda data, args, id: self._shapes[id],
            inputs=self._inputs,
            reference=self._reference,
            baseline=lambda data, args, id: self._launch(data, args, id, config=self._replays[id].default),
            baseline_name="the original",
            compare=lambda got, expected: expected[0].objection(got, expected[1]),
            vary=("data",),
            shapes=tuple(shape for id, shape in self._shapes.items() if not self._replays[id].is_empty()),
            first=lambda id: [self._replays[id].default | own for own in self._recordings[id].authors],
            prune=self._prune,
        )
        self.template.name_after(folder, kernel)

    def choose(self, shape: Shape, dtype: torch.dtype, gpu: Gpu) -> Config:
        """What `tuner run` would use."""
        id, name = str(shape[ID]), self._kernel.name.partition("-")[0]
        return pins_of(pin_folders(), name, self._kernel.source, gpu.name).get(id, self._replays[id].default)

    def _launch(self, data: Tensors, args: Tensors, id: str, *, config: Config) -> Tensors:
        tensors = data | args
        self._replays[id].run(tensors, config)
        return tensors

    def _prune(self, configs: Iterable[Config], id: str) -> list[Config] | None:
        return self._replays[id].unpruned(configs)

    def _inputs(self, id: str, device: torch.device) -> tuple[Tensors, Tensors, str]:
        if id not in self._replays:
            raise TunerError(f"the capture has no launch {id}; {choices(id, self._replays)}")
        if device.type == "meta":
            return {}, self._replays[id].tensors(device), id
        tensors, data = _prepared(self._replays[id], device)
        return {label: tensors[label] for label in data}, {k: t for k, t in tensors.items() if k not in data}, id

    def _reference(self, data: Tensors, args: Tensors, id: str) -> tuple[Any, Tensors]:
        """Works in place, as the kernel does. It returns what it changed, and what that is to be judged by."""
        replay, tensors = self._replays[id], data | args
        with no_dispatch_modes():
            before: Tensors = Copies().of(tensors)
            replay.run(tensors, replay.default)
            results = {label: tensors[label] for label in changed(before, tensors)}
            if not results:
                raise TunerError("it changes none of its tensors, so there is nothing to check a config by")
            own = _prepared(replay, next(iter(results.values())).device)[0]
            tolerance = Tolerance(replay, before, results, changed({label: own[label] for label in data}, before))
            replay.run(before, replay.default)
            if objection := tolerance.objection(before, results):
                raise TunerError(f"the author's config gives other results on each run: {objection}")
        return tolerance, results


@lru_cache(maxsize=2)  # the full gate asks for one launch's inputs many times
def _prepared(replay: Replay, device: torch.device) -> tuple[Tensors, list[str]]:
    with no_dispatch_modes():
        return prepared(replay, replay.tensors(device))


def _space(path: Path, kernel: CapturedKernel, recordings: Sequence[Recording]) -> Space:
    space = Space.parse(kernel.values, kernel.rules)
    if not path.exists():
        return space
    own = read_space(path)
    constants = [name for name in recordings[0].constants if all(name in each.constants for each in recordings)]
    known = [*space.values, *constants]
    for table in (own, *own.overrides.values()):
        for name in table.values.keys() - set(known):
            raise TunerError(f"{path}: {kernel.name} has no parameter {name}; {choices(name, known)}")
    added = {name for table in own.overrides.values() for name in table.values} - {*space.values, *own.values}
    for name in added:
        raise TunerError(f"{path}: {name} needs values in [values] too, for the other architectures")
    # The built-in rules only keep tiles sensible, and give way where the file lists a block's values.
    listed = own.values.keys() - LAUNCH_OPTIONS.keys()
    merged = Space(space.values, tuple(rule for rule in space.rules if not rule.names & listed)).merged(own)
    return Space(merged.values, merged.rules, merged.features, own.overrides)


def _default(recording: Recording, space: Space) -> Config:
    """What the program ran, with the host code's value for each constant that the user's space takes over."""
    known = LAUNCH_OPTIONS | recording.constants | recording.default
    return {name: known.get(name) for name in space.values}
