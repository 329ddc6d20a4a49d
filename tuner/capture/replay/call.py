"""A recorded call of a host function, run again in a worker."""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, lru_cache
from itertools import zip_longest
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from tuner.backends.launch_hooks import Args, Kwargs, in_dispatch_mode
from tuner.backends.torch_objects import plain_triton_ops
from tuner.capture.accesses import argument_of
from tuner.capture.host.definition import Definition, Place, place_of
from tuner.capture.host.overrides import Overridden
from tuner.capture.host.saved_call import CallRecipe, LoadedCall, launch_signature
from tuner.capture.host.state import Snapshot, described
from tuner.capture.replay.launch import Outcome, Replay, Tensors
from tuner.capture.site import Untunable
from tuner.capture.triton_sites import site_of
from tuner.core.errors import TunerError, summary
from tuner.core.task import Config, Key, key_of
from tuner.formats.capture import Recording
from tuner.gate.guards import Block, GuardedAllocations, PoisonedAllocations
from tuner.gate.reference import OUT_OF_MEMORY
from tuner.gate.storage import Copies, placed
from tuner.gate.tree import map_tensors

_RESULT = "the result"


class CallReplay(Replay):
    def __init__(self, folder: Path, recording: Recording, default: Config, listed: Collection[str]) -> None:
        """The user has `listed` values for some names."""
        super().__init__(folder, recording, default)
        assert recording.call
        self._as_written = {name: recording.constants[name] for name in recording.call.required}
        self._tiles = {name: default[name] for name in recording.call.tiles if default.get(name) and name not in listed}
        self._fixed: list[str] | None = None  # the tiles that turn out to have a meaning
        self._contexts: list[dict[str, Any]] = []
        self._definitions: dict[Place, Definition] = {}
        self._copy = lru_cache(maxsize=None)(self._load)
        self._overridden = lru_cache(maxsize=256)(self._override)

    @cached_property
    def _recipe(self) -> CallRecipe:
        return self._loaded(CallRecipe.loads)

    @property
    def texts(self) -> list[str]:
        return self._recipe.texts

    def accesses(self) -> tuple[Collection[str], Collection[str]]:
        return self._recipe.stored, self._recipe.loaded

    def _load(self, device: torch.device) -> tuple[LoadedCall, Snapshot]:
        call = self._loaded(lambda _: LoadedCall.of(self._recipe.call, device))
        definition = self._definition(call.function)
        assert definition
        arguments = dict(zip(definition.parameters, call.args, strict=False)) | call.kwargs
        return call, Snapshot({**arguments, definition.code.co_name: call.function})

    def _definition(self, function: FunctionType) -> Definition | None:
        place = place_of(function.__code__)
        if place not in self._definitions and place in self._recipe.definitions:
            self._definitions[place] = Definition(function.__code__, self._recipe.definitions[place])
        return self._definitions.get(place)

    def _override(self, device: torch.device, config: Key, timed: bool = False) -> Overridden:
        """A `timed` run takes the recorded result of `.item()` and the like, or its time would be mostly the host's."""
        function, recipe = self._copy(device)[0].function, self._recipe
        definition = self._definition(function)
        assert definition
        outcomes = tuple(
            each for each in recipe.outcomes if device.type == "meta" or (timed and each[0] in recipe.waiting)
        )
        contexts = self._contexts if self._recipe.applies else None
        return Overridden(function, definition, dict(config), self._definition, outcomes, contexts)

    def run(self, tensors: Tensors, config: Config) -> Outcome:
        """The results are what it returns, and whatever it leaves in its arguments, its closure and its globals."""
        timed = bool(self._recipe.waiting) and not in_dispatch_mode()  # the gate runs every call in one
        overridden = self._overridden(_device_of(tensors), key_of(config), timed)
        with self._arguments(tensors) as (call, changes):
            result = overridden(call.args, call.kwargs)
            inputs = {id(tensor): label for label, tensor in call.tensors.items()}
            made, facts = described({_RESULT: result, "ctx": self._contexts, **changes()}, inputs)
            if self._recipe.draws:
                draws = torch.rand(1, device=_device_of(tensors)), torch.rand(1), random.random(), np.random.rand()
                made["the next random number"], facts["the next random numbers"] = draws[0], repr(draws[1:])
        facts |= {
            f"{n}, which changes the results when it is smaller,": str(config.get(n) or self.default[n])
            for n in self._fixed or ()
        }
        return Outcome(tensors | {f"new {k}" if k in tensors else k: t for k, t in made.items()}, facts)

    def run_as_written(self, tensors: Tensors) -> Outcome:
        with PoisonedAllocations():  # so that what it leaves unwritten is known
            return self.run(tensors, self._as_written)

    def find_fixed(self, tensors: Tensors, is_right: Callable[[Outcome], bool]) -> None:
        """Tries small tiles. From now on, one that changes the results counts as a result itself.

        Lengths in an integer tensor may be so short that a chunk's end is never reached, and a larger chunk passes.
        """
        if self._fixed is not None:
            return
        self._fixed = []
        if not any(not t.is_floating_point() and argument_of(k) in self._recipe.loaded for k, t in tensors.items()):
            return
        small = {name: size for name, value in self._tiles.items() if (size := self._small(value)) != value}

        def passes(changes: Config) -> bool | None:
            try:
                with GuardedAllocations(_device_of(tensors), 0):
                    outcome = self.run(_with_margins(tensors), self._as_written | changes)
            except Exception:  # it may be too small to compile
                return None
            return is_right(outcome)

        if small and not passes(small):
            self._fixed = [name for name, size in small.items() if passes({name: size}) is False]

    def _small(self, value: Any) -> Any:
        least = 16 if self.traits.dots else 8
        return max(value // 16, least) if value > least and value.bit_count() == 1 else value

    def returned(self, tensors: Tensors, config: Config | None, instead: Callable[..., Any] | None = None) -> Any:
        """Only what the function returns, or what is called `instead`, with the function and its arguments."""
        overridden = self._overridden(_device_of(tensors), key_of(self._as_written if config is None else config))
        with self._arguments(tensors) as (call, _):
            result = instead(call.function, call.args, call.kwargs) if instead else overridden(call.args, call.kwargs)
            return map_tensors(torch.Tensor.detach, result)

    def verify(self, tensors: Tensors) -> None:
        device, launches = _device_of(tensors), list[str]()
        overridden = self._override(device, key_of(self._as_written))

        def observe(kernel: Any, run: Any, args: Args, kwargs: Kwargs) -> None:
            launches.append(launch_signature(site_of(kernel, run), args, kwargs))

        overridden.observe = observe
        try:
            with self._arguments(Copies().of(tensors)) as (call, _):
                overridden(call.args, call.kwargs)
        except OUT_OF_MEMORY:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, Untunable | TunerError) else summary(error)
            raise TunerError(f"it cannot be run again outside its program: {cause}") from None
        if device.type == self._recipe.device and launches != self._recipe.launches:
            ours, theirs = next(pair for pair in zip_longest(launches, self._recipe.launches) if pair[0] != pair[1])
            raise TunerError(
                f"outside its program it launches {ours!s:.200}, where the program launched {theirs!s:.200}"
            )

    @contextmanager
    def _arguments(self, tensors: Tensors) -> Iterator[tuple[LoadedCall, Callable[[], dict[str, Any]]]]:
        """The call with these tensors in it, and a function that gives what it has changed, which is then undone."""
        device, recipe = _device_of(tensors), self._recipe
        call, snapshot = self._copy(device)
        self._set_allocator(device)
        with ExitStack() as stack:
            stack.callback(call.give, {label: own.data for label, own in call.tensors.items()})
            stack.callback(self._contexts.clear)
            undo = cache(snapshot.undo)
            stack.callback(undo)
            stack.enter_context(plain_triton_ops())
            stack.enter_context(torch.set_grad_enabled(recipe.grad_enabled))
            if recipe.autocast and device.type != "meta":
                stack.enter_context(torch.autocast(device.type, recipe.autocast))
            if recipe.draws:
                _seed(device)
            call.give(tensors)
            yield call, undo


def _device_of(tensors: Tensors) -> torch.device:
    return next(iter(tensors.values())).device


def _with_margins(tensors: Tensors) -> Tensors:
    """Copies in guard bands, where a stray store harms nothing."""
    blocks = {tensor.untyped_storage(): Block(tensor, label) for label, tensor in tensors.items()}
    for storage, block in blocks.items():
        block.load(storage)
    return {label: placed(tensor, blocks[tensor.untyped_storage()].storage) for label, tensor in tensors.items()}


def _seed(device: torch.device) -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.manual_seed(0)
