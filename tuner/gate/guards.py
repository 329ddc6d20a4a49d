"""Guard bands: poisoned memory on each side of the inputs, and of each tensor that the host function allocates."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.core.template import Arguments, Template
from tuner.gate.operators import UNINITIALISED
from tuner.gate.poison import Use, poison
from tuner.gate.reference import labelled
from tuner.gate.storage import INTEGERS, bits, flat, has_memory, moved, placed, unexpanded, words
from tuner.gate.tree import map_tensors
from tuner.gate.wording import element, first_index

_ALIGNMENT = 256
# A band holds the overhang of a tile of this many rows, so that a missing mask harms nothing else.
_TILE_ROWS = 256
_MIN_BAND, _MAX_BAND = 2**17, 2**22


class Block:
    """Memory for a tensor's whole storage, at the same alignment, with a band on each side."""

    def __init__(self, like: Tensor, label: str) -> None:
        self.label, self.dtype = label, like.dtype
        source, kind = like.untyped_storage(), INTEGERS[like.itemsize]
        size = kind.itemsize
        band_bytes = min(max(_TILE_ROWS * size * max(like.stride(), default=1), _MIN_BAND), _MAX_BAND)
        band, count = band_bytes // size, -(-source.nbytes() // size)
        buffer = torch.empty(2 * band + count + _ALIGNMENT // size, dtype=kind, device=like.device)
        shift = (source.data_ptr() - buffer.data_ptr()) % _ALIGNMENT // size
        start = (shift + band) * size
        # A storage of its own, so that offsets and `as_strided` mean what they did.
        self.storage: UntypedStorage = buffer.untyped_storage()[start : start + source.nbytes()]
        self.nbytes = buffer.nbytes
        self._bands = buffer.as_strided((2, band), (band + count, 1), shift)
        self._pattern = 0

    def fill_bands(self, use: Use, round_: int) -> None:
        self._pattern = poison(self.dtype, use, round_)
        self._bands.fill_(self._pattern)

    def load(self, source: UntypedStorage) -> None:
        flat(self.storage, torch.int8).copy_(flat(source, torch.int8))

    def intact(self) -> Tensor:
        return (self._bands == self._pattern).all()

    def stray_write(self) -> str | None:
        """A message that says where the bands were written to, if they were."""
        before, after = (self._bands.cpu() != self._pattern).unbind()
        if after.any():
            where = f"{int(after.nonzero()[0]) + 1} past the end"
        elif before.any():
            where = f"{len(before) - int(before.nonzero()[-1])} before the start"
        else:
            return None
        return f"wrote {int(before.sum() + after.sum())} element(s) outside {self.label}, the nearest {where}"


class GuardedAllocations(Interceptor):
    """Moves each new tensor into a block, and poisons those that torch leaves uninitialised."""

    def __init__(self, device: torch.device, round_: int) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self._device, self._round = device, round_

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator.call(*args, **kwargs)
        is_new = operator.allocates or operator.name == "lift_fresh"  # all that a mode sees of `torch.tensor`
        return map_tensors(lambda tensor: self._guard(tensor, operator), result) if is_new else result

    def _guard(self, tensor: Tensor, operator: Operator) -> Tensor:
        if tensor.device.type != self._device.type or not has_memory(tensor):
            return tensor
        if operator.custom and any(tensor.untyped_storage() is block.storage for block in self.blocks):
            return tensor
        block = Block(tensor, f"the {list(tensor.shape)} tensor that the host function made with {operator.name}")
        block.fill_bands("written", self._round)
        if operator.name in UNINITIALISED:
            _poison_uninitialised(block.storage, tensor.dtype, self._round)
        else:
            block.load(tensor.untyped_storage())
        self.blocks.append(block)
        return placed(tensor, block.storage)


class PoisonedAllocations(Interceptor):
    """Poisons what torch leaves uninitialised, so that an `out=` buffer never holds an earlier result."""

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator.call(*args, **kwargs)
        if operator.name in UNINITIALISED and has_memory(result):
            _poison_uninitialised(result.untyped_storage(), result.dtype, 0)
        return result


def _poison_uninitialised(storage: UntypedStorage, dtype: torch.dtype, round_: int) -> None:
    flat(storage, INTEGERS[dtype.itemsize]).fill_(poison(dtype, "fresh", round_))


class GuardedInputs:
    """A call's arguments in guarded memory, and the pristine copy that they are checked against."""

    def __init__(self, template: Template, pristine: Arguments, writable: Collection[str]) -> None:
        self.pristine = pristine
        self._tensors = labelled(template, pristine)
        self._storages: dict[UntypedStorage, _GuardedStorage] = {}
        for storage in dict.fromkeys(tensor.untyped_storage() for tensor in self._tensors.values()):
            sharing = {label: t for label, t in self._tensors.items() if t.untyped_storage() is storage}
            self._storages[storage] = _GuardedStorage(storage, sharing, writable)
        self._round = 0
        self.repair()

    @property
    def nbytes(self) -> int:
        return sum(guarded.nbytes for guarded in self._storages.values())

    @property
    def originals(self) -> list[UntypedStorage]:
        return list(self._storages)

    def arguments(self) -> Arguments:
        """New views each time, since a host function may reshape its arguments or empty a list."""
        made: Arguments = moved(self.pristine, self._storage_of)
        return made

    def tensor(self, label: str) -> Tensor:
        return placed(self._tensors[label], *self._storage_of(self._tensors[label]))

    def fill_bands(self, round_: int) -> None:
        if round_ != self._round:
            self._round = round_
            for guarded in self._storages.values():
                guarded.fill_bands(round_)

    def restore(self) -> None:
        """Resets the arguments that a correct kernel writes to."""
        for guarded in self._storages.values():
            if guarded.writable:
                guarded.load()

    def repair(self) -> None:
        """Resets all arguments and their guard bands."""
        for guarded in self._storages.values():
            guarded.load()
            guarded.fill_bands(self._round)

    @property
    def blocks(self) -> list[Block]:
        return [guarded.block for guarded in self._storages.values()]

    def unchanged(self) -> list[Tensor]:
        return [signal for guarded in self._storages.values() for signal in guarded.unchanged()]

    def clobbered(self) -> str | None:
        return next(filter(None, (guarded.clobbered() for guarded in self._storages.values())), None)

    def gap_write(self) -> str | None:
        return next(filter(None, (guarded.gap_write() for guarded in self._storages.values())), None)

    def _storage_of(self, tensor: Tensor) -> tuple[UntypedStorage, torch.dtype]:
        storage = tensor.untyped_storage()
        return self._storages[storage].block.storage if storage in self._storages else storage, tensor.dtype


class _GuardedStorage:
    """One storage, and the arguments that share it."""

    def __init__(self, original: UntypedStorage, tensors: dict[str, Tensor], writable: Collection[str]) -> None:
        label, first = next(iter(tensors.items()))
        self.block = Block(first, f"argument {label}")
        self.writable = [tensor for label, tensor in tensors.items() if label in writable]
        self._fixed = {label: tensor for label, tensor in tensors.items() if label not in writable}
        self._original = original
        self._bytes = flat(self.block.storage, torch.int8), flat(original, torch.int8)
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._may_change: Tensor | None = None
        if not self.writable:
            self._pairs = list(zip(words(self.block.storage), words(original), strict=True))
        elif not any(t.is_contiguous() and t.nbytes == original.nbytes() for t in self.writable):
            self._may_change = self._covered(self.writable)
        self.nbytes = self.block.nbytes + original.nbytes() * (1 if self._may_change is None else 2)

    def load(self) -> None:
        self._bytes[0].copy_(self._bytes[1])

    def fill_bands(self, round_: int) -> None:
        self.block.fill_bands("written" if self.writable else "read", round_)

    def unchanged(self) -> list[Tensor]:
        if self._may_change is not None:
            return [torch.eq(*self._bytes).logical_or_(self._may_change).all()]
        return [torch.eq(*pair).all() for pair in self._pairs]

    def clobbered(self) -> str | None:
        """A message that names a changed element of an argument that the reference does not write to, if any."""
        for label, was in self._fixed.items():
            now = placed(was, self.block.storage)
            differs = bits(now) != bits(was)
            if differs.any():
                index = first_index(differs)[: was.ndim]
                change = f"from {was[index].item():.6g} to {now[index].item():.6g}"
                return f"the input {element(label, index)} was changed {change}; the reference leaves {label} alone"
        return None

    def gap_write(self) -> str | None:
        """A message if the memory that a strided argument skips was written to."""
        if all(map(bool, self.unchanged())):
            return None
        if torch.eq(*self._bytes).logical_or_(self._covered([*self.writable, *self._fixed.values()])).all():
            return None
        return f"wrote outside {self.block.label}, into memory that its strides skip"

    def _covered(self, tensors: list[Tensor]) -> Tensor:
        """Which bytes of the storage these tensors occupy."""
        mask = torch.zeros_like(self._bytes[1])
        for tensor in tensors:
            bits(unexpanded(placed(tensor, mask.untyped_storage()))).fill_(-1)
        return mask != 0
