"""Tensors as views of memory, so that copies keep their strides, offsets and aliases."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.gate.tree import map_tensors

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0


def has_gaps(tensors: Collection[Tensor]) -> bool:
    """Whether any of these covers only a part of its storage."""
    return any(unexpanded(tensor).nbytes < tensor.untyped_storage().nbytes() for tensor in tensors)


def flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def words(storage: UntypedStorage) -> list[Tensor]:
    """All of a storage's bytes, in the widest integers that fit, which are the fastest to compare."""
    data = flat(storage, torch.int8)
    whole = len(data) // 8 * 8 if storage.data_ptr() % 8 == 0 else 0
    return [part for part in (data[:whole].view(torch.int64), data[whole:]) if len(part)]


def bits(tensor: Tensor) -> Tensor:
    """The same elements as integers, under which a NaN equals itself."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.detach().view(INTEGERS[tensor.itemsize])


def placed(like: Tensor, storage: UntypedStorage, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor that lies in `storage` as `like` lies in its own."""
    empty = torch.empty(0, dtype=dtype or like.dtype, device=like.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def moved(value: Any, locate: Callable[[Tensor], tuple[UntypedStorage, torch.dtype]]) -> Any:
    """A nested value with each tensor placed in the storage, and given the dtype, that `locate` names for it."""
    seen: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        if id(tensor) not in seen:
            seen[id(tensor)] = placed(tensor, *locate(tensor)).requires_grad_(tensor.requires_grad)
        return seen[id(tensor)]

    return map_tensors(move, value)


class Copies:
    """Makes private copies of nested values, with narrower floats widened to `wide`."""

    def __init__(self, wide: torch.dtype | None = None) -> None:
        self._wide = wide
        self._made: dict[tuple[UntypedStorage, torch.dtype], UntypedStorage] = {}

    def of(self, value: Any) -> Any:
        return moved(value, self._copy)

    def forget(self, storages: set[UntypedStorage]) -> None:
        """Makes the next call copy these storages again. It shares all others with the earlier copies."""
        self._made = {key: made for key, made in self._made.items() if key[0] not in storages}

    def _copy(self, tensor: Tensor) -> tuple[UntypedStorage, torch.dtype]:
        storage, dtype = tensor.untyped_storage(), widened(tensor.dtype, self._wide)
        source, target = (torch.int8, torch.int8) if dtype == tensor.dtype else (tensor.dtype, dtype)
        if (storage, source) not in self._made:
            self._made[storage, source] = flat(storage, source).to(target, copy=True).untyped_storage()
        return self._made[storage, source], dtype


def widened(dtype: torch.dtype, wide: torch.dtype | None) -> torch.dtype:
    return wide if wide is not None and dtype.is_floating_point and dtype.itemsize < wide.itemsize else dtype


def unexpanded(tensor: Tensor) -> Tensor:
    """A view without the repeats that a stride of 0 makes, so that it can be written to."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.detach().as_strided(sizes, tensor.stride())
