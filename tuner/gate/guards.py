"""Memory between guard bands, and the contexts that put allocations there."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.gate.operators import UNINITIALISED
from tuner.gate.poison import Use, poison
from tuner.gate.storage import INTEGERS, flat, has_memory, placed
from tuner.gate.tree import map_tensors

_ALIGNMENT = 256
# A band holds the overhang of a tile of this many rows, so that a missing mask harms nothing else.
_TILE_ROWS = 256
_MIN_BAND, _MAX_BAND = 2**17, 2**22


class Block:
    """Room for a tensor's whole storage, at the same alignment, with a band on each side."""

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

    def arm(self, use: Use, round_: int) -> None:
        self._pattern = poison(self.dtype, use, round_)
        self._bands.fill_(self._pattern)

    def load(self, source: UntypedStorage) -> None:
        flat(self.storage, torch.int8).copy_(flat(source, torch.int8))

    def intact(self) -> Tensor:
        return (self._bands == self._pattern).all()

    def breach(self) -> str | None:
        """Where the bands were written to."""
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
        return map_tensors(lambda tensor: self._guard(tensor, operator), result) if operator.allocates else result

    def _guard(self, tensor: Tensor, operator: Operator) -> Tensor:
        if tensor.device.type != self._device.type or not has_memory(tensor):
            return tensor
        if operator.custom and any(tensor.untyped_storage() is block.storage for block in self.blocks):
            return tensor
        block = Block(tensor, f"the {list(tensor.shape)} tensor that the host function made with {operator.name}")
        block.arm("written", self._round)
        if operator.name in UNINITIALISED:
            _spoil(block.storage, tensor.dtype, self._round)
        else:
            block.load(tensor.untyped_storage())
        self.blocks.append(block)
        return placed(tensor, block.storage)


class PoisonedAllocations(Interceptor):
    """Poisons what torch leaves uninitialised, so that an `out=` buffer never holds an earlier result."""

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator.call(*args, **kwargs)
        if operator.name in UNINITIALISED and has_memory(result):
            _spoil(result.untyped_storage(), result.dtype, 0)
        return result


def _spoil(storage: UntypedStorage, dtype: torch.dtype, round_: int) -> None:
    flat(storage, INTEGERS[dtype.itemsize]).fill_(poison(dtype, "fresh", round_))
