"""A recording, run again in a worker."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton
from torch import Tensor

from tuner.capture.accesses import argument_of, stored_and_loaded
from tuner.capture.arguments import with_tensors
from tuner.capture.launch_key import extent
from tuner.capture.launcher import Recipe, as_value, pruned
from tuner.capture.spaces import Traits
from tuner.core.errors import TunerError, summary
from tuner.core.task import Config, Key, key_of
from tuner.formats.capture import DATA, INDEX, LAUNCH_OPTIONS, Recording, View

Tensors = dict[str, Tensor]
T = TypeVar("T")
_DRAWS = 2**24  # at a time, since each needs an index of eight bytes
_STAGING = 2**23  # bytes read at a time. A fresh buffer for a whole file would cost a page fault for every 4 KiB.


class Outcome(NamedTuple):
    tensors: Tensors  # those that it was given, and those that it made
    facts: dict[str, str]  # its other results, which must be equal


class Replay(ABC):
    """A recorded launch, or a recorded call of a host function."""

    def __init__(self, folder: Path, recording: Recording, default: Config) -> None:
        self._data, self._recording, self.default = folder / DATA, recording, default

    def _loaded(self, load: Callable[[bytes], T]) -> T:
        try:
            return load((self._data / self._recording.recipe).read_bytes())
        except Exception as error:
            raise TunerError(f"its code does not load from the capture: {summary(error)}") from None

    @property
    @abstractmethod
    def texts(self) -> list[str]:
        """Those of its Triton functions."""

    @abstractmethod
    def accesses(self) -> tuple[Collection[str], Collection[str]]:
        """The arguments that its kernels' text stores to, and those that it loads from."""

    @abstractmethod
    def run(self, tensors: Tensors, config: Config) -> Outcome: ...

    def run_as_written(self, tensors: Tensors) -> Outcome:
        return self.run(tensors, self.default)

    def zeroed(self) -> Collection[str]:
        """The arguments that the author says are added to."""
        return ()

    def verify(self, tensors: Tensors) -> None:  # noqa: B027 (a launch is all in its recipe)
        """Raises unless it does here what it did in the program."""

    def find_fixed(self, tensors: Tensors, is_right: Callable[[Outcome], bool]) -> None:  # noqa: B027
        """Looks for parameters whose other values are right only on these tensors."""

    def is_empty(self) -> bool:
        return False

    def unpruned(self, candidates: Iterable[Config]) -> list[Config] | None:
        """Those that the author's pruner keeps, or None if there is no pruner."""
        return None

    @cached_property
    def traits(self) -> Traits:
        return Traits.of(self.texts)

    def tensors(self, device: torch.device) -> Tensors:
        """As the program passed them, with their strides and aliases."""
        storages = [self._storage(index, device).untyped_storage() for index in range(len(self._recording.storages))]
        return {
            label: torch.empty(0, dtype=self._checked_dtype(label, view), device=device).set_(
                storages[view.storage], view.offset, view.shape, view.stride
            )
            for label, view in self._recording.views.items()
        }

    def _checked_dtype(self, label: str, view: View) -> torch.dtype:
        """torch would enlarge a storage that is too short for its view, and say nothing."""
        dtype = vars(torch).get(view.dtype)
        if not isinstance(dtype, torch.dtype):
            raise self._damaged(f"the dtype of {label} is {view.dtype!r:.60}")
        length = extent(tuple(view.shape), tuple(view.stride))
        if all(view.shape) and (view.offset + length) * dtype.itemsize > self._recording.storages[view.storage][1]:
            raise self._damaged(f"{label} reaches past its storage")
        return dtype

    def _damaged(self, cause: str) -> TunerError:
        return TunerError(f"{self._data.with_name(INDEX)} is damaged ({cause}); capture the program again")

    def _storage(self, index: int, device: torch.device) -> Tensor:
        """One that was sampled is filled with draws from its sample, which are the same each time."""
        file, size = self._recording.storages[index]
        if index not in self._recording.sampled or device.type == "meta":
            return self._bytes(file, size, device)
        label, view = next(item for item in self._recording.views.items() if item[1].storage == index)
        dtype, path = self._checked_dtype(label, view), self._data / file
        count = path.stat().st_size // dtype.itemsize if path.is_file() else 0
        sample = self._bytes(file, max(count, 1) * dtype.itemsize, device).view(dtype)
        content, generator = torch.zeros(size, dtype=torch.uint8, device=device), torch.Generator(device)
        generator.manual_seed(index)
        for part in torch.split(content[: size - size % dtype.itemsize].view(dtype), _DRAWS):
            part.copy_(sample[torch.randint(count, part.shape, generator=generator, device=device)])
        return content

    def _bytes(self, file: str, size: int, device: torch.device) -> Tensor:
        content = torch.empty(size, dtype=torch.uint8, device=device)
        if device.type != "meta":
            path = self._data / file
            if not path.is_file() or path.stat().st_size != size:
                raise TunerError(f"{path} is missing or cut short; capture the program again")
            staging = torch.empty(min(size, _STAGING), dtype=torch.uint8, device="cpu", pin_memory=content.is_cuda)
            with path.open("rb") as opened:
                for part in torch.split(content, _STAGING):
                    part.copy_(staging[: opened.readinto(np.asarray(staging).data)])
        return content

    @staticmethod
    def _set_allocator(device: torch.device) -> None:
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))


class LaunchReplay(Replay):
    def __init__(self, folder: Path, recording: Recording, default: Config) -> None:
        super().__init__(folder, recording, default)
        self._bound: dict[Key, Callable[[Sequence[Any], Any], Any]] = {}

    @cached_property
    def _unpickled(self) -> tuple[Recipe, list[str]]:
        return self._loaded(pickle.loads)  # type: ignore[no-any-return]

    @property
    def recipe(self) -> Recipe:
        return self._unpickled[0]

    @property
    def texts(self) -> list[str]:
        """The kernel's, then those of the functions that it calls."""
        return self._unpickled[1]

    def accesses(self) -> tuple[Collection[str], Collection[str]]:
        return stored_and_loaded(*self.texts)

    def zeroed(self) -> Collection[str]:
        return self.recipe.zeroed

    def run(self, tensors: Tensors, config: Config) -> Outcome:
        launcher, key = self.recipe.launcher, key_of(config)
        if key not in self._bound:
            self._bound[key] = launcher.bound(launcher.triton_config(config))
        self._set_allocator(next(iter(tensors.values())).device)
        self._bound[key](*self._arguments(tensors))
        return Outcome(tensors, {})

    def is_empty(self) -> bool:
        """Whether the launch plainly does nothing: its grid is empty, or every tensor that it stores to is."""
        try:
            recipe, tensors = self.recipe, self.tensors(torch.device("meta"))
        except TunerError:
            return False  # the gate will report it
        if recipe.has_empty_grid(self.default, *self._arguments(tensors)):
            return True
        empty = {label for label, tensor in tensors.items() if not tensor.numel()}
        stored = stored_and_loaded(*self.texts)[0] if empty else ()
        outputs = {label for label in tensors if argument_of(label) in stored}
        return bool(outputs) and outputs <= empty

    def unpruned(self, candidates: Iterable[Config]) -> list[Config] | None:
        try:
            recipe, launcher = self.recipe, self.recipe.launcher
        except TunerError:
            return None  # the gate will say so, for this kernel alone
        if recipe.pruner is None:
            return None
        configs = list(candidates)
        try:
            offered = [*launcher.configs, *map(launcher.triton_config, configs)]
            arguments = self._arguments(self.tensors(torch.device("meta")))
            kept = [own.all_kwargs() for own in pruned(recipe.pruner, offered, launcher.kernel.arg_names, *arguments)]
        except Exception:
            kept = []  # it needs real data, so only what it kept in the program is known to be valid
        known = self.default | LAUNCH_OPTIONS
        keys = {key_of({name: as_value((known | own)[name]) for name in self.default}) for own in kept}
        keys |= {key_of(self.default | own) for own in self._recording.authors}
        return [config for config in configs if key_of(config) in keys]

    def _arguments(self, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = {name: with_tensors(value, tensors) for name, value in self.recipe.kwargs.items()}
        return with_tensors(self.recipe.args, tensors), keywords
