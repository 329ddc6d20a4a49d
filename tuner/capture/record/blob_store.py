"""A capture's data folder, which all of a program's processes fill within one budget."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from tuner.capture.site import Untunable
from tuner.core.files import locked
from tuner.formats.capture import View
from tuner.gate.storage import flat

_SPARE_BYTES = 2**28  # of the disk, for the program's own files


class Vault:
    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget = folder, budget

    def store_tensors(self, tensors: Mapping[str, Tensor]) -> tuple[list[tuple[str, int]], dict[str, View]]:
        """Whole storages: a kernel gets only a pointer, and may reach past the view."""
        storages: dict[tuple[int, int], UntypedStorage] = {}
        views = {}
        for label, tensor in tensors.items():
            storage = tensor.untyped_storage()
            storages.setdefault(place := (storage.data_ptr(), storage.nbytes()), storage)
            dtype, offset = str(tensor.dtype).removeprefix("torch."), int(tensor.storage_offset())
            views[label] = View([*storages].index(place), dtype, [*tensor.shape], [*tensor.stride()], offset)
        if any(start + size > later for (start, size), (later, _) in pairwise(sorted(storages))):
            raise Untunable("two of its tensors overlap without sharing a storage")
        if (size := sum(size for _, size in storages)) > self._budget:
            raise self._too_large(size)
        contents = [flat(storage, torch.uint8).cpu().numpy().data for storage in storages.values()]
        return list(zip(self.store(contents), map(len, contents), strict=True)), views

    def store(self, contents: Sequence[memoryview]) -> list[str]:
        """All or none. A file is named for its bytes, so what one kernel wrote and the next reads is there once."""
        names = [hashlib.sha256(content).hexdigest()[:32] for content in contents]
        with locked(self._folder):
            held = {entry.name: entry.stat().st_size for entry in os.scandir(self._folder)}
            new = {name: content for name, content in zip(names, contents, strict=True) if name not in held}
            size = sum(map(len, new.values()))
            if sum(held.values()) + size > self._budget:
                raise self._too_large(size)
            if size + _SPARE_BYTES > shutil.disk_usage(self._folder).free:
                raise Untunable("the disk has no room for its data")
            for name, content in new.items():
                scratch = self._folder / "partial"  # a killed process must leave no short file under a true name
                scratch.write_bytes(content)
                scratch.replace(self._folder / name)
        return names

    def _too_large(self, size: int) -> Untunable:
        return Untunable(f"its {size / 2**20:,.1f} MiB of data would exceed --max-size")
