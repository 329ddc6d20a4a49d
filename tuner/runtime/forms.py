"""The form of a call: its nested arguments or results, with a numbered slot in place of each tensor.

torch's operators and autograd functions take flat lists. A form turns such a list back into what the user wrote.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Slot:
    number: int


def slotted(value: Any, taken: list[Any], kinds: Any = Tensor) -> Any:
    """The form of `value`. Its leaves of these `kinds` are appended to `taken`, and numbered by their place there."""

    def lift(leaf: Any) -> Any:
        if not isinstance(leaf, kinds):
            return leaf
        taken.append(leaf)
        return Slot(len(taken) - 1)

    return map_leaves(lift, value)


def filled(form: Any, values: Sequence[Any]) -> Any:
    return map_leaves(lambda leaf: values[leaf.number] if type(leaf) is Slot else leaf, form)


def leaves_of(value: Any, kind: Any = Tensor) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)
