"""What outlives a host function's call: what it returns, and what it leaves in its arguments, closure and globals."""

import gc
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from operator import is_, setitem
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from triton.runtime.jit import KernelInterface

from tuner.backends.torch_objects import UnpackedContext, attributes_of
from tuner.capture.host.definition import codes_in
from tuner.capture.kernel_text import is_shared
from tuner.capture.launch_key import stable_text
from tuner.capture.site import Untunable

_MAX_OBJECTS = 20_000

Roots = Mapping[str, Any]


def reachable(
    roots: Roots, names: Callable[[type], Collection[str]] | None = None, into_code: bool = True
) -> Iterator[tuple[str, Any]]:
    """Each object once, with the expression that reaches it. `names` gives the attributes to follow, by class."""
    waiting, seen = deque(roots.items()), dict[int, Any]()
    named = set[str]()  # in the code that was met, which decides what counts of a module
    while waiting:
        label, value = waiting.popleft()
        if id(value) in seen or isinstance(value, int | float | str | Enum | KernelInterface | None):
            continue
        seen[id(value)] = value
        if len(seen) > _MAX_OBJECTS:
            raise Untunable(f"it can reach more than {_MAX_OBJECTS:,} objects, such as {label:.80}")
        yield label, value
        if isinstance(value, FunctionType) and into_code and not is_shared(value.__module__):
            named.update(own := _named(value))
            waiting += ((name, value.__globals__[name]) for name in sorted(own & value.__globals__.keys()))
        is_code = isinstance(value, ModuleType | type)
        if into_code or not is_code:
            wanted = named if is_code else names(type(value)) if names and not isinstance(value, FunctionType) else None
            attributes = _attributes(value).items()
            waiting += ((f"{label}.{k}", v) for k, v in attributes if wanted is None or k in wanted or _is_registry(k))
            waiting += ((f"{label}[{key!r}]", item) for key, item in _items(value))
            waiting += [(f"type({label})", type(value))] if into_code and _is_users(type(value)) else []


def names_reached(roots: Roots) -> set[str]:
    """Those in the user's functions that the roots reach."""
    functions = (value for _, value in reachable(roots) if isinstance(value, FunctionType) and _is_users(value))
    return {name for function in functions for name in _named(function)}


def _named(function: FunctionType) -> set[str]:
    """Its globals and attributes, and its strings, which it may pass to `setattr`."""
    parts = (part for code in codes_in(function.__code__) for part in (*code.co_names, *code.co_consts))
    return {part for part in parts if type(part) is str}


def _is_registry(name: str) -> bool:
    return name in ("_parameters", "_buffers", "_modules", "to_save")


def _is_users(value: Any) -> bool:
    return not is_shared(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _holds_state(value: Any) -> bool:
    """Whether its attributes may be the program's own. Those of a logger or of Triton's objects are not."""
    package = type(value).__module__.partition(".")[0]
    is_plain = package in ("types", "argparse", "collections", "weakref")
    return is_plain or isinstance(value, torch.nn.Module | FunctionCtx | Tensor) or _is_users(type(value))


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CellType):
        return list(enumerate(gc.get_referents(value)))
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def _attributes(value: Any) -> Mapping[str, Any]:
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return {**cells, "defaults": value.__defaults__, **vars(value)} if _is_users(value) else {}
    if isinstance(value, partial | MethodType | BuiltinMethodType):
        return {name: getattr(value, name, None) for name in ("func", "args", "keywords", "__func__", "__self__")}
    if isinstance(value, UnpackedContext):
        return attributes_of(value)
    if isinstance(value, FunctionCtx):  # autograd's own keeps what is saved outside its `__dict__`
        return {**vars(value), "to_save": getattr(value, "to_save", None)}
    if isinstance(value, ModuleType | type):
        return vars(value) if _is_users(value) else {}
    if _holds_state(value) or "__wrapped__" in getattr(value, "__dict__", ()):
        return {**getattr(value, "__dict__", {}), **_slots(value)}
    return {}


def _slots(value: Any) -> dict[str, Any]:
    members = (pair for kind in type(value).__mro__ if _is_users(kind) for pair in vars(kind).items())
    return {n: getattr(value, n) for n, member in members if type(member) is MemberDescriptorType and hasattr(value, n)}


class Snapshot:
    """The mutable objects that some roots reach, as they are now."""

    def __init__(self, roots: Roots) -> None:
        self._saved: list[tuple[str, Callable[[], dict[Any, Any]], Callable[[Any], object], dict[Any, Any]]] = []
        objects, scopes = list(reachable(roots)), set[int]()
        functions = [value for _, value in objects if isinstance(value, FunctionType) and _is_users(value)]
        names = {name for function in functions for name in _named(function)}
        for label, value in objects:
            # Of a module, only what the code names: Triton's interpreter keeps variables of its own there.
            scope = value.__globals__ if any(value is each for each in functions) else None
            scope = vars(value) if isinstance(value, ModuleType) and _is_users(value) else scope
            if scope is not None and id(scope) not in scopes:
                scopes.add(id(scope))
                self._add("the global ", partial(_part_of, scope, names), partial(_refill_part, scope, names))
            if accessors := _accessors(value):
                self._add(f"{label}:", *accessors)
            if not isinstance(value, ModuleType) and (_attributes(value) or _holds_state(value)):
                self._add(f"{label}.", partial(_copy_of_attributes, value), partial(_set_attributes, value))

    def _add(self, prefix: str, read: Callable[[], dict[Any, Any]], write: Callable[[Any], object]) -> None:
        self._saved.append((prefix, read, write, read()))

    def undo(self) -> dict[str, Any]:
        """Puts every object back as it was. Returns what had changed, by label."""
        changes: dict[str, Any] = {}
        for prefix, read, write, before in self._saved:
            now = read()
            if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                changes |= {f"{prefix}{key}": "removed" for key in before.keys() - now.keys()}
                changes |= {f"{prefix}{k}": v for k, v in now.items() if k not in before or before[k] is not v}
                write(before)
        return {label: value for label, value in changes.items() if not label.endswith("__")}  # such as warnings' own


def _accessors(value: Any) -> tuple[Callable[[], dict[Any, Any]], Callable[[Any], object]] | None:
    """Functions that read and write a container's contents as a dict."""
    if isinstance(value, dict):
        return partial(dict, value), partial(_refill, value)
    if isinstance(value, array | bytearray):
        saved = value[:]
        return lambda: {"": saved if value == saved else value[:]}, lambda _: setitem(value, slice(None), saved)
    if isinstance(value, list | deque):
        return lambda: dict(enumerate(value)), lambda old: (value.clear(), value.extend(old.values()))
    if isinstance(value, set):
        return partial(dict.fromkeys, value), partial(_refill, value)
    if isinstance(value, CellType):
        return lambda: dict(_items(value)), lambda old: setattr(value, "cell_contents", old.get(0))
    if isinstance(value, np.ndarray) and value.flags.writeable:
        kept = value.copy()
        return lambda: {"": kept if np.array_equal(value, kept) else value.copy()}, lambda _: np.copyto(value, kept)
    return None


def _refill(container: dict[Any, Any] | set[Any], contents: dict[Any, Any]) -> None:
    container.clear()
    container.update(contents)


def _part_of(scope: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in scope.items() if name in names}


def _refill_part(scope: dict[str, Any], names: set[str], contents: dict[str, Any]) -> None:
    for name in names.intersection(scope) - contents.keys():
        del scope[name]
    scope.update(contents)


def _copy_of_attributes(value: Any) -> dict[str, Any]:
    return {**getattr(value, "__dict__", {}), **(_slots(value) if hasattr(type(value), "__slots__") else {})}


def _set_attributes(value: Any, before: dict[str, Any]) -> None:
    now, owner = _copy_of_attributes(value), type if isinstance(value, type) else object
    for name in now.keys() - before.keys():
        owner.__delattr__(value, name)
    for name, item in before.items():
        if name not in now or now[name] is not item:
            with suppress(AttributeError):
                owner.__setattr__(value, name, item)


def described(roots: Roots, inputs: Mapping[int, str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The new tensors in some results, and everything else about those as text. `inputs` has labels by their `id`."""
    tensors, parts = {}, dict(roots)
    for label, value in reachable(roots, into_code=False):
        if isinstance(value, Tensor) and id(value) not in inputs:
            tensors[label] = torch.view_as_real(value.detach()) if value.is_complex() else value.detach()
        parts |= {f"{label}.{name}": item for name, item in _attributes(value).items() if item is not None}
        parts |= {f"{label}[{key!r}]": item for key, item in _items(value)}
    # A float may be a kernel's sum, whose last digits change with the tile.
    tensors |= {
        label: torch.tensor(value, dtype=torch.float32) for label, value in parts.items() if type(value) is float
    }
    return tensors, {label: _text(value, inputs) for label, value in parts.items() if type(value) is not float}


def _text(value: Any, inputs: Mapping[int, str]) -> str:
    if isinstance(value, Tensor):
        kind = f"the input {inputs[id(value)]}, a" if id(value) in inputs else "a"
        return f"{kind} {value.dtype} tensor of shape {list(value.shape)} and strides {list(value.stride())}"
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if _items(value) or _attributes(value) or isinstance(value, CellType):
        return f"a {type(value).__name__}"
    return stable_text(sorted(map(stable_text, value)) if isinstance(value, set | frozenset) else value)
