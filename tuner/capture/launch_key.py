"""Which properties of its arguments tell one launch of a kernel from another."""

import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Size, Tensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.backends.launch_hooks import Args, Kwargs
from tuner.core.source_hash import code_hash

_KeyFunction = Callable[[Args, Kwargs], Hashable]


class Role(Enum):
    """How much of an argument counts."""

    DATUM = "counts only as far as it changes the binary"
    SIZE = "an integer's value counts"
    CONSTANT = "any value counts"
    GRID = "a tuple counts, and a function follows from the rest"


def facts(value: Any, role: Role) -> Hashable:
    """What counts of one argument."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.data_ptr() & 15 == 0
    if isinstance(value, tuple | list):
        return tuple(facts(item, role) for item in value)
    if isinstance(value, TensorDescriptor):
        # Not its block: that follows the config, and a descriptor that is used again holds the last one.
        return facts((value.base, value.shape, value.strides, value.padding), Role.CONSTANT)
    if isinstance(value, TensorWrapper):
        return facts((str(value.dtype), value.base), role)
    if type(value) is int and role is Role.DATUM:
        return value == 1, value & 15 == 0, -(2**31) <= value < 2**31
    if (isinstance(value, float) and role is not Role.CONSTANT) or (callable(value) and role is Role.GRID):
        return "any"
    return value if isinstance(value, Hashable) else stable_text(value)


class Sizes(NamedTuple):
    """A launch or a call, split into its sizes and all else that counts of it."""

    family: str  # a hash of all else: dtypes, layouts, constants and globals
    sizes: list[int]

    @classmethod
    def of(cls, varying: Hashable, fixed: object) -> "Sizes":
        """Each integer among the `varying` facts is a size."""
        sizes: list[int] = []
        return cls(digest(stable_text((_without_sizes(varying, sizes), fixed)), 10), sizes)


def _without_sizes(facts: Any, sizes: list[int]) -> Hashable:
    if type(facts) is int:
        sizes.append(facts)
        return "size"
    if type(facts) is not tuple:
        return facts  # type: ignore[no-any-return]
    if len(facts) < 3 or type(facts[1]) is not Size:
        return tuple([_without_sizes(each, sizes) for each in facts])
    dtype, shape, strides, *others = facts
    dense = _is_contiguous(shape, strides)
    sizes += shape if dense else [*shape, *strides]
    return dtype, len(shape), dense or tuple(min(stride, 2) for stride in strides), *others


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    step = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


@lru_cache(maxsize=1024)
def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


class LaunchKeys:
    """Gives a kernel's launches keys that differ whenever their facts or their card do.

    Every launch needs one, so each list of argument types has a function of one expression, which is written for it.
    """

    def __init__(self, names: Sequence[str], role_of: Callable[[str], Role], sizes: bool = True) -> None:
        """Without `sizes`, only what changes the binary counts of tensors and the grid."""
        self._names, self._role_of, self._sizes = names, role_of, sizes
        self._functions: dict[Hashable, _KeyFunction] = {}
        self.latest: _KeyFunction = lambda args, kwargs: None  # gives None for other types than the last launch's

    def __call__(self, args: Args, kwargs: Kwargs) -> Hashable:
        form = (*kwargs, *map(type, (*args, *kwargs.values())))
        if (function := self._functions.get(form)) is None:
            function = self._functions[form] = self._written(args, kwargs)
        self.latest = function
        return function(args, kwargs)

    def _written(self, args: Args, kwargs: Kwargs) -> _KeyFunction:
        values, names = (*args, *kwargs.values()), [*self._names[: len(args)], *[""] * len(args[len(self._names) :])]
        places = [*(f"args[{at}]" for at in range(len(args))), *(f"kwargs.get({name!r}, ...)" for name in kwargs)]
        checks = [f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}"]
        checks += [f"type(v{at} := {place}) is t{at}" for at, place in enumerate(places)]
        roles = enumerate(map(self._role_of, [*names, *kwargs]))
        parts = [_expression(f"v{at}", values[at], role, self._sizes) for at, role in roles]
        parts += [f"v{at}.device" for at, value in enumerate(values) if isinstance(value, Tensor) and self._sizes][:1]
        text = f"lambda args, kwargs: (form, {', '.join(filter(None, parts))}) if {' and '.join(checks)} else None"
        scope = {"facts": facts, "Role": Role, "form": object()}
        function: _KeyFunction = eval(text, scope | {f"t{at}": type(value) for at, value in enumerate(values)})
        return function


def _expression(name: str, value: Any, role: Role, sizes: bool) -> str:
    kind = type(value)
    if isinstance(value, Tensor):
        return f"{name}.dtype, {name}.data_ptr() & 15 == 0" + f", {name}.shape, {name}.stride()" * sizes
    if role is Role.GRID and not sizes:
        return ""
    if kind is int and role is Role.DATUM:
        return f"{name} == 1, {name} & 15 == 0, {-(2**31)} <= {name} < {2**31}, {name} >> 63"  # i32, i64 or u64
    if kind in (int, bool, str, type(None)) or (kind is tuple and role is Role.GRID):
        return name
    if (kind is float and role is not Role.CONSTANT) or (callable(value) and role is Role.GRID):
        return ""
    if role is Role.CONSTANT:  # 2 equals 2.0 and True equals 1, but each compiles to another kernel
        return f"facts({name}, {role}), repr({name})"
    return f"facts({name}, {role})"


def stable_text(value: Any) -> str:
    """Like `repr`, but the same in every process."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(stable_text, value))})"
    if callable(value) and hasattr(value, "arg_names"):  # a kernel, passed to another
        return f"{value.fn.__name__}-{code_hash(value)[:8]}"
    return re.sub(r" at 0x[0-9a-f]+", "", text) if " at 0x" in (text := repr(value)) else text


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]
