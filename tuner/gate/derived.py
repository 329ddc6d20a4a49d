"""Arguments that `inputs` computes from other arguments, such as the mean that a backward pass is given.

Such an argument is never varied by itself. `inputs` runs again with the others replaced as soon as it makes them, so
that it computes the matching values. That also works where it calls a kernel to do so.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.core.errors import TunerError
from tuner.core.template import Arguments, Template
from tuner.gate.operators import written_by
from tuner.gate.reference import labelled
from tuner.gate.storage import Copies, bits, flat, has_memory
from tuner.gate.tree import tensors_in

# The labels of the derived arguments, by all the labels and whether each is free.
Dependents = dict[tuple[tuple[str, bool], ...], set[str]]


class Derived:
    """Finds which `arguments` change when the `free` ones do. `make` runs `inputs` again with the same seed.

    `known` holds the answers for other seeds of this shape, and gets this one.
    """

    def __init__(
        self,
        template: Template,
        make: Callable[[], Arguments],
        arguments: Arguments,
        free: Collection[Tensor],
        known: Dependents,
    ) -> None:
        self._template, self._make = template, make
        self._tensors = labelled(template, arguments)
        storages = {tensor.untyped_storage() for tensor in free}
        key = tuple((label, tensor.untyped_storage() in storages) for label, tensor in self._tensors.items())
        if key not in known:
            known[key] = self._find(free) if free and len(self._tensors) > 1 else set()
        self._labels = known[key]
        self.storages = {self._tensors[label].untyped_storage() for label in self._labels}

    def _find(self, free: Collection[Tensor]) -> set[str]:
        # Moving and shrinking the values changes whatever depends on them, and keeps their signs and bounds.
        changed = {tensor.untyped_storage(): _data(tensor).roll(1).mul_(0.75) for tensor in free}
        try:
            remade, replaced = self._remake(changed)
        except TunerError:  # `inputs` needs more of them, as when it factors a matrix
            return set()
        found = {label for label in self._differing(remade) if self._tensors[label].untyped_storage() not in replaced}
        # Random numbers from outside torch differ in every run.
        return found and found - self._differing(self._make())

    def _differing(self, remade: Arguments) -> set[str]:
        now = labelled(self._template, remade)
        return {k for k, was in self._tensors.items() if k not in now or not torch.equal(bits(now[k]), bits(was))}

    def _remake(self, values: dict[UntypedStorage, Tensor]) -> tuple[Arguments, set[UntypedStorage]]:
        """The arguments made with other values for these storages, and the storages that did get them."""
        with _Replacing(values) as replacing:
            return self._make(), replacing.replaced

    def matching(self, varied: Arguments) -> Arguments:
        """The varied arguments, with the derived ones computed from them. Raises `TunerError` if they cannot be."""
        if not self._labels:
            return varied
        pairs = {label: (self._tensors[label], now) for label, now in labelled(self._template, varied).items()}
        changed = {label: pair for label, pair in pairs.items() if not torch.equal(*map(bits, pair))}
        remade, replaced = self._remake({was.untyped_storage(): _data(now) for was, now in changed.values()})
        copied: Arguments = Copies().of(remade)  # `inputs` may keep the tensors that it returns
        tensors = labelled(self._template, copied)
        for label, was in self._tensors.items():
            if label not in tensors or tensors[label].shape != was.shape:
                raise TunerError(f"the size of {label} depends on the values of other arguments")
            if label in self._labels and _count_not_finite(tensors[label]) > _count_not_finite(was):
                raise TunerError(f"{label} does not stay finite")
            if label in changed and was.untyped_storage() not in replaced:  # no torch operator made it
                _data(tensors[label]).copy_(_data(changed[label][1]))
        return copied


class _Replacing(Interceptor):
    """Gives new values to the first tensor that holds a storage's old ones, in their dtype or before a cast to it."""

    def __init__(self, values: dict[UntypedStorage, Tensor]) -> None:
        super().__init__()
        self._waiting = dict(values)
        self.replaced: set[UntypedStorage] = set()

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator.call(*args, **kwargs)
        if self._waiting:
            for tensor in tensors_in(result) if operator.allocates else written_by(operator, (args, kwargs)):
                if tensor.is_floating_point() and tensor.itemsize > 1 and has_memory(tensor):
                    self._replace(_data(tensor))
        return result

    def _replace(self, data: Tensor) -> None:
        for storage, new in self._waiting.items():
            if len(data) == len(new) and torch.equal(bits(data.to(new)), bits(flat(storage, new.dtype))):
                data.copy_(self._waiting.pop(storage))
                self.replaced.add(storage)
                return


def _data(tensor: Tensor) -> Tensor:
    return flat(tensor.untyped_storage(), tensor.dtype)


def _count_not_finite(tensor: Tensor) -> int:
    return tensor.numel() - int((tensor.float() if tensor.itemsize == 1 else tensor).isfinite().count_nonzero())
