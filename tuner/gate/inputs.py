"""A call's arguments in guarded memory, beside the pristine copy that they are checked against."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.core.template import Arguments, Template
from tuner.gate.guards import Block
from tuner.gate.storage import bits, flat, has_memory, moved, placed, unexpanded, words
from tuner.gate.tree import leaves
from tuner.gate.wording import element, first_index


def named(template: Template, arguments: Arguments) -> dict[str, Any]:
    return dict(template.signature.bind(*arguments[0], **arguments[1]).arguments)


def labelled(template: Template, arguments: Arguments) -> dict[str, Tensor]:
    """Every tensor among the arguments, by the expression that reaches it."""
    found = (pair for name, value in named(template, arguments).items() for pair in leaves(value, name))
    return {label: leaf for label, leaf in found if isinstance(leaf, Tensor) and has_memory(leaf)}


class GuardedInputs:
    def __init__(self, template: Template, pristine: Arguments, writable: Collection[str]) -> None:
        self.pristine = pristine
        self._tensors = labelled(template, pristine)
        self._homes: dict[UntypedStorage, _Home] = {}
        for storage in dict.fromkeys(tensor.untyped_storage() for tensor in self._tensors.values()):
            sharing = {label: t for label, t in self._tensors.items() if t.untyped_storage() is storage}
            self._homes[storage] = _Home(storage, sharing, writable)
        self._round = 0
        self.repair()

    @property
    def nbytes(self) -> int:
        return sum(home.nbytes for home in self._homes.values())

    @property
    def originals(self) -> list[UntypedStorage]:
        return list(self._homes)

    def arguments(self) -> Arguments:
        """New views each time, since a host function may reshape its arguments or empty a list."""
        made: Arguments = moved(self.pristine, self._home_of)
        return made

    def tensor(self, label: str) -> Tensor:
        return placed(self._tensors[label], *self._home_of(self._tensors[label]))

    def arm(self, round_: int) -> None:
        if round_ != self._round:
            self._round = round_
            for home in self._homes.values():
                home.arm(round_)

    def restore(self) -> None:
        """Undo what a right kernel changes."""
        for home in self._homes.values():
            if home.writable:
                home.load()

    def repair(self) -> None:
        """Undo what any kernel may have changed."""
        for home in self._homes.values():
            home.load()
            home.arm(self._round)

    @property
    def blocks(self) -> list[Block]:
        return [home.block for home in self._homes.values()]

    def unchanged(self) -> list[Tensor]:
        return [signal for home in self._homes.values() for signal in home.unchanged()]

    def clobbered(self) -> str | None:
        return next(filter(None, (home.clobbered() for home in self._homes.values())), None)

    def trespass(self) -> str | None:
        return next(filter(None, (home.trespass() for home in self._homes.values())), None)

    def _home_of(self, tensor: Tensor) -> tuple[UntypedStorage, torch.dtype]:
        storage = tensor.untyped_storage()
        return self._homes[storage].block.storage if storage in self._homes else storage, tensor.dtype


class _Home:
    """One storage, and the arguments that share it."""

    def __init__(self, original: UntypedStorage, tensors: dict[str, Tensor], writable: Collection[str]) -> None:
        label, first = next(iter(tensors.items()))
        self.block = Block(first, f"argument {label}")
        self.writable = [tensor for label, tensor in tensors.items() if label in writable]
        self._fixed = {label: tensor for label, tensor in tensors.items() if label not in writable}
        self._original = original
        self._bytes = flat(self.block.storage, torch.int8), flat(original, torch.int8)
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._free: Tensor | None = None
        if not self.writable:
            self._pairs = list(zip(words(self.block.storage), words(original), strict=True))
        elif not any(t.is_contiguous() and t.nbytes == original.nbytes() for t in self.writable):
            self._free = self._covered(self.writable)
        self.nbytes = self.block.nbytes + original.nbytes() * (1 if self._free is None else 2)

    def load(self) -> None:
        self._bytes[0].copy_(self._bytes[1])

    def arm(self, round_: int) -> None:
        self.block.arm("written" if self.writable else "read", round_)

    def unchanged(self) -> list[Tensor]:
        if self._free is not None:
            return [torch.eq(*self._bytes).logical_or_(self._free).all()]
        return [torch.eq(*pair).all() for pair in self._pairs]

    def clobbered(self) -> str | None:
        """Which element changed, of an argument that the reference leaves alone."""
        for label, was in self._fixed.items():
            now = placed(was, self.block.storage)
            differs = bits(now) != bits(was)
            if differs.any():
                index = first_index(differs)[: was.ndim]
                change = f"from {was[index].item():.6g} to {now[index].item():.6g}"
                return f"the input {element(label, index)} was changed {change}; the reference leaves {label} alone"
        return None

    def trespass(self) -> str | None:
        """Whether the gaps of a strided argument were written to."""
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
