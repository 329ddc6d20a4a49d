"""The form of a call: its nested arguments or results, with a numbered slot in place of each tensor.

torch's operators and autograd functions take flat lists. A form turns such a list back into what the user wrote.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter


@dataclass(frozen=True)
class Slot:
    number: int


# A call in training maps its arguments several times, and asking whether a value is a `Mapping` takes 0.3 us.
_USUAL_LEAVES = frozenset([Tensor, Parameter, Slot, type(None), bool, int, float, str])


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
    if type(value) in _USUAL_LEAVES:
        return [value] if isinstance(value, kind) else []
    found: list[Any] = []
    map_leaves(found.append, value)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        items = [function(item) if type(item) in _USUAL_LEAVES else map_leaves(function, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return tuple(items) if isinstance(value, tuple) else items
    if type(value) is dict or (type(value) not in _USUAL_LEAVES and isinstance(value, Mapping)):
        return {k: function(v) if type(v) in _USUAL_LEAVES else map_leaves(function, v) for k, v in value.items()}
    return function(value)
