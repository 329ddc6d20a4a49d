"""A launch's arguments: the tensors in them, and the facts that tell one launch from another."""

import copy
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.core.source_hash import source_hash
from tuner.runtime.kernel import leading_tensor

_PLAIN = frozenset([int, bool, str, type(None)])


@dataclass(frozen=True)
class Slot:
    """Where a tensor was."""

    label: str
    reinterpreted: Any = None  # the Triton dtype that it was passed as


def hollowed(value: Any, label: str, found: dict[str, Tensor]) -> Any:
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
    """The one that gives a launch its dtype and its card."""
    found: dict[str, Tensor] = {}
    for name, value in arguments.items():
        hollowed(value, name, found)
    return leading_tensor(found.values())


def filled(value: Any, tensors: dict[str, Tensor]) -> Any:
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


def facts(value: Any, exact: bool, constant: bool) -> Hashable:
    """What counts of an argument. Unless it is `exact`, an integer counts only as far as it changes the binary."""
    kind = type(value)
    if kind in _PLAIN:
        return value if exact or kind is not int else (value == 1, value & 15 == 0, -(2**31) <= value < 2**31)
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.data_ptr() & 15 == 0, value.device
    if isinstance(value, float):
        return value if constant else "float"
    if isinstance(value, tuple | list):
        return tuple([facts(item, exact, constant) for item in value])
    if isinstance(value, TensorDescriptor):
        # Not its block: that follows the config, and a descriptor that is used again holds the last one.
        return facts((value.base, value.shape, value.strides, value.padding), True, True)
    if isinstance(value, TensorWrapper):
        return str(value.dtype), facts(value.base, exact, constant)
    return value if isinstance(value, Hashable) else stable_text(value)


def stable_text(value: Any) -> str:
    """Like `repr`, but the same in every process and on every card."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(stable_text, value))})"
    if isinstance(value, torch.device):
        return ""
    if callable(value) and hasattr(value, "arg_names"):  # a kernel, passed to another
        return f"{value.fn.__name__}-{source_hash(value)[:8]}"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
