"""A launch's arguments, with their tensors taken out and put back."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.runtime.kernel import leading_tensor


@dataclass(frozen=True)
class Slot:
    """Stands in a recipe for a tensor argument. Stored captures hold it by this name."""

    label: str
    reinterpreted: Any = None  # the Triton dtype that it was passed as


def with_slots(value: Any, label: str, found: dict[str, Tensor]) -> Any:
    """The value with a slot for each tensor, which goes into `found`."""

    def take(leaf: Any, label: str) -> Any:
        if isinstance(leaf, TensorWrapper):
            found[label] = leaf.base
            return Slot(label, leaf.dtype)
        if isinstance(leaf, Tensor):
            found[label] = leaf
            return Slot(label)
        return leaf

    return _mapped(take, value, label)


def first_tensor(arguments: dict[str, Any]) -> Tensor:
    """The tensor that gives a launch its dtype and its card."""
    found: dict[str, Tensor] = {}
    for name, value in arguments.items():
        with_slots(value, name, found)
    return leading_tensor(found.values())


def with_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The reverse of `with_slots`."""

    def give(leaf: Any, _: str) -> Any:
        if type(leaf) is not Slot:
            return leaf
        tensor = tensors[leaf.label]
        return tensor if leaf.reinterpreted is None else TensorWrapper(tensor, leaf.reinterpreted)

    return _mapped(give, value, "")


def _mapped(change: Callable[[Any, str], Any], value: Any, label: str) -> Any:
    if isinstance(value, tuple | list):
        items = [_mapped(change, item, f"{label}[{index}]") for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, TensorDescriptor):
        value = copy.copy(value)  # a hook may change its block
        value.base, value.block_shape = _mapped(change, value.base, label), list(value.block_shape)
        return value
    return change(value, label)
