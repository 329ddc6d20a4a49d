"""A captured kernel or host function as a Template: each recording is a shape, and the author's is the reference."""

import inspect
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from tuner.backends.launch_hooks import Args, Kwargs, no_dispatch_modes
from tuner.capture.pin.files import pin_folders, pins_of
from tuner.capture.replay.call import CallReplay
from tuner.capture.replay.launch import LaunchReplay, Outcome, Replay, Tensors
from tuner.capture.replay.probing import prepared
from tuner.capture.replay.space import call_space, launch_space
from tuner.capture.replay.tolerance import Tolerance, changed
from tuner.capture.site import ID
from tuner.core.errors import TunerError, choices, summary
from tuner.core.gpu import Gpu
from tuner.core.space import Space
from tuner.core.task import Config, Shape, key_of
from tuner.core.template import Template
from tuner.formats.capture import CapturedKernel, read_capture
from tuner.gate.storage import Copies, has_memory

_HARNESS = "captured-2"  # a change to what this package's gate accepts needs a new one
GIVEN = "given.pickle"  # in a capture that `tuner.tune` made of a function
_in_use: dict[tuple[Replay, torch.device], tuple[dict[str, "weakref.ref[torch.Tensor]"], list[str]]] = {}


@dataclass(frozen=True)
class Given:
    """What `tuner.tune` was given with a plain function."""

    space: Space | None = None
    reference: Callable[..., Any] | None = None
    bound: int = 0  # how many of the function's arguments are not in an example: 1 for a method's `self`
    parameters: Sequence[str] = ()  # the others
    reference_hash: str = ""

    def call_reference(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """It need not take the parameters that are left at their defaults."""
        assert self.reference
        defaults = [parameter.default for parameter in inspect.signature(function).parameters.values()]
        while args and len(args) <= len(defaults) and _is_default(args[-1], defaults[len(args) - 1]):
            args = args[:-1]
        keywords = function.__kwdefaults__ or {}
        kwargs = {k: value for k, value in kwargs.items() if k not in keywords or not _is_default(value, keywords[k])}
        return self.reference(*args[self.bound :], **kwargs)


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (
        type(value) is type(default) and isinstance(value, int | float | str) and value == default
    )


def _given(folder: Path) -> Given:
    try:
        return pickle.loads((folder / GIVEN).read_bytes()) if (folder / GIVEN).exists() else Given()
    except Exception as error:
        raise TunerError(f"cannot load the reference in a worker process: {summary(error)}") from None


@dataclass(frozen=True)
class _Template(Template):
    """Its functions are this module's, so its identity and source hash are taken from the capture."""

    def name_after(self, folder: Path, kernel: CapturedKernel, given: Given) -> None:
        harness = f"{_HARNESS}-{given.reference_hash}" if given.reference else _HARNESS
        vars(self).update(file=folder, identity=kernel.identity, source=kernel.source, harness=harness)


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
        given, path, recordings = _given(folder), folder / f"{name}.toml", self._recordings
        self._replays: Mapping[str, Replay]
        if kernel in capture.functions:
            space, defaults, listed = call_space(path, kernel, recordings, given.space)
            self._replays = {id: CallReplay(folder, each, defaults[id], listed) for id, each in recordings.items()}
        else:
            space, defaults = launch_space(path, kernel, recordings)
            self._replays = {id: LaunchReplay(folder, each, defaults[id]) for id, each in recordings.items()}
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
            compare=_objection,
            vary=("data",),
            shapes=tuple(shape for id, shape in self._shapes.items() if not self._replays[id].is_empty()),
            first=self._first,
            first_are_authors=kernel not in capture.functions,
            prune=self._prune,
        )
        if given.reference:
            self.template = self._with_reference(given)
        self.template.name_after(folder, kernel, given)

    def _with_reference(self, given: Given) -> _Template:
        """The gate then judges what the function returns and writes to, as it does for any template."""
        replays: Mapping[str, Any] = self._replays

        def run(data: Tensors, args: Tensors, id: str, *, config: Config) -> Any:
            return replays[id].returned(data | args, config)

        def reference(data: Tensors, args: Tensors, id: str) -> Any:
            return replays[id].returned(data | args, None, given.call_reference)

        def inputs(id: str, device: torch.device) -> tuple[Tensors, Tensors, str]:
            """The reference has its own copies of weights and globals, so those stay as they were recorded."""
            data, args, _ = self._inputs(id, device)
            recorded = replays[id].tensors(device)
            fixed = {k: t for k, t in recorded.items() if re.split(r"[.\[]", k)[0] not in given.parameters}
            return {k: t for k, t in data.items() if k not in fixed}, args | fixed, id

        return replace(self.template, function=run, reference=reference, inputs=inputs, compare=None)

    def choose(self, shape: Shape, dtype: torch.dtype, gpu: Gpu) -> Config:
        """What `tuner run` would use."""
        id, name = str(shape[ID]), self._kernel.name.partition("-")[0]
        return pins_of(pin_folders(), name, self._kernel.source, gpu.name).get(id, self._replays[id].default)

    def _launch(self, data: Tensors, args: Tensors, id: str, *, config: Config) -> Outcome:
        return self._replays[id].run(data | args, config)

    def _first(self, id: str) -> list[Config]:
        default, recording, values = self._replays[id].default, self._recordings[id], self.template.space.values
        if recording.call is None:
            return [default | own for own in recording.authors]
        known = ({name: value for name, value in own.items() if name in default} for own in recording.authors)
        configs = {key_of(default | own): default | own for own in known}.values()
        return [each for each in configs if all(value in values[name] for name, value in each.items())]

    def _prune(self, configs: Iterable[Config], id: str) -> list[Config] | None:
        return self._replays[id].unpruned(configs)

    def _inputs(self, id: str, device: torch.device) -> tuple[Tensors, Tensors, str]:
        if id not in self._replays:
            raise TunerError(f"the capture has no launch {id}; {choices(id, self._replays)}")
        if device.type == "meta":
            return {}, self._replays[id].tensors(device), id
        tensors, data = _prepared(self._replays[id], device)
        return {label: tensors[label] for label in data}, {k: t for k, t in tensors.items() if k not in data}, id

    def _reference(self, data: Tensors, args: Tensors, id: str) -> tuple[Tolerance, Outcome]:
        """Works in place, as the kernel does. It returns what it changed, and what that is to be judged by."""
        replay, tensors = self._replays[id], data | args
        with no_dispatch_modes():
            before: Tensors = Copies().of(tensors)
            after, facts = replay.run_as_written(tensors)
            made = [label for label, tensor in after.items() if label not in before and has_memory(tensor)]
            results = {label: after[label] for label in (*changed(before, after), *made)}
            if not results:
                raise TunerError("it changes none of its tensors, so there is nothing to check a config by")
            own = _prepared(replay, next(iter(tensors.values())).device)[0]
            tolerance = Tolerance(replay, before, results, changed({label: own[label] for label in data}, before))
            replay.find_fixed(before, lambda got: not _objection(got, (tolerance, Outcome(results, facts))))
            again = replay.run_as_written(before)
            if objection := _objection(again, (tolerance, Outcome(results, again.facts | facts))):
                raise TunerError(f"the author's config gives other results on each run: {objection}")
        return tolerance, Outcome(results, again.facts)


def _objection(got: Outcome, reference: tuple[Tolerance, Outcome]) -> str | None:
    tolerance, expected = reference
    for label in {**expected.facts, **got.facts}:
        ours, theirs = (each.facts.get(label, "not set") for each in (got, expected))
        if ours != theirs:
            return f"{label} is {ours:.100}, where the function as written gives {theirs:.100}"
    return tolerance.objection(got.tensors, expected.tensors)


@lru_cache(maxsize=2)  # the full gate asks for one launch's inputs many times
def _prepared(replay: Replay, device: torch.device) -> tuple[Tensors, list[str]]:
    """They are made again only if no case holds them any more, as the searches of many kernels take turns."""
    references, data = _in_use.get((replay, device), ({}, []))
    tensors = {label: tensor for label, reference in references.items() if (tensor := reference()) is not None}
    if not tensors or len(tensors) < len(references):
        with no_dispatch_modes():
            tensors, data = prepared(replay, replay.tensors(device))
        _in_use[replay, device] = {label: weakref.ref(tensor) for label, tensor in tensors.items()}, data
    return tensors, data
