"""A capture's data folder, which all of a program's processes fill within one budget."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from tuner.capture.site import Untunable
from tuner.core.errors import TunerError
from tuner.core.files import LOCK_FILE, locked
from tuner.formats.capture import View
from tuner.gate.storage import flat

_SPARE_BYTES = 2**28  # of the disk, for the program's own files
_WORTH_THREADS = 2**22  # bytes

T = TypeVar("T")


class DiskFull(Untunable):
    """The data could not be written."""


class BlobStore:
    """A file is named for its bytes, so what one kernel wrote and the next reads is stored once."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget = folder, budget

    def store_tensors(
        self, tensors: Mapping[str, Tensor], samples: Mapping[str, Tensor] | None = None
    ) -> tuple[list[tuple[str, int]], dict[str, View]]:
        """Stores whole storages, since a kernel may reach past a view. Returns their files and sizes, and the views.

        Where a label has a sample, that is stored in place of its storage.
        """
        storages, views = _storages(tensors.values()), {}
        for label, tensor in tensors.items():
            index, dtype = [*storages].index(_extent(tensor)), str(tensor.dtype).removeprefix("torch.")
            views[label] = View(index, dtype, [*tensor.shape], [*tensor.stride()], int(tensor.storage_offset()))
        if any(start + size > later for (start, size), (later, _) in pairwise(sorted(storages))):
            raise Untunable("two of its tensors overlap without sharing a storage")
        kept = storages | {_extent(tensors[label]): each.untyped_storage() for label, each in (samples or {}).items()}
        if (size := sum(storage.nbytes() for storage in kept.values())) > self._budget:
            raise _too_large(size)
        files = self.store(_contents(kept.values()))
        return [(file, size) for file, (_, size) in zip(files, storages, strict=True)], views

    def store(self, contents: Sequence[memoryview]) -> list[str]:
        """Stores all or none, and returns the files' names."""
        names = _side_by_side(_name, contents)
        try:
            if not self._folder.is_dir():  # this process has outlived the capture
                raise DiskFull("the capture's folder is gone")
            with locked(self._folder):
                self._write(dict(zip(names, contents, strict=True)))
        except (OSError, TunerError) as error:
            raise DiskFull(f"its data cannot be written: {getattr(error, 'strerror', error)}") from None
        return names

    def _write(self, contents: Mapping[str, memoryview]) -> None:
        stored = {entry.name: entry.stat().st_size for entry in os.scandir(self._folder) if entry.name != LOCK_FILE}
        new = {name: content for name, content in contents.items() if name not in stored}
        size = sum(map(len, new.values()))
        if sum(stored.values()) + size > self._budget:
            raise _too_large(size)
        if size + _SPARE_BYTES > shutil.disk_usage(self._folder).free:
            raise DiskFull("the disk has no room for its data")
        partial = self._folder / "partial"  # a killed process must leave no short file under a true name
        try:
            for name, content in new.items():
                partial.write_bytes(content)
                partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)


def blob_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names under which these tensors' storages would be stored now."""
    return _side_by_side(_name, _contents(_storages(tensors.values()).values()))


def _extent(tensor: Tensor) -> tuple[int, int]:
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _storages(tensors: Iterable[Tensor]) -> dict[tuple[int, int], UntypedStorage]:
    return {_extent(tensor): tensor.untyped_storage() for tensor in tensors}


def _contents(storages: Iterable[UntypedStorage]) -> list[memoryview]:
    tensors = [flat(storage, torch.uint8) for storage in storages]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # other threads have other streams
    return _side_by_side(lambda tensor: tensor.cpu().numpy().data, tensors)


def _side_by_side(function: Callable[[Any], T], data: Sequence[Any]) -> list[T]:
    """Copying from a card and hashing each move about 1 GB a second, and release the interpreter's lock."""
    if sum(each.nbytes for each in data) < _WORTH_THREADS:
        return [*map(function, data)]
    with ThreadPoolExecutor() as threads:
        return [*threads.map(function, data)]


def _name(content: memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _too_large(size: int) -> Untunable:
    return Untunable(f"its {size / 2**20:,.1f} MiB of data would exceed --max-size")
