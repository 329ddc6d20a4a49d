"""Pickles a recipe so that loading it needs as little of the program as possible: its code goes by value."""

import functools
import io
import operator
import pickle
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from importlib import import_module
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

from tuner.capture.kernel_text import KernelText, is_shared
from tuner.capture.launcher import Recipe

_SMALL = 4096  # elements. A grid or a pruner may read the values of such a tensor, and only the shape of a larger one.
_DTYPES = {id(value): name for name, value in vars(tl).items() if isinstance(value, tl.dtype)}
_CACHED = type(functools.cache(int))


def pickle_recipe(recipe: Recipe) -> tuple[bytes, list[str]]:
    """The bytes, and the text of each Triton function in them, the kernel's first."""
    with suppress(Exception):
        return _SelfContainedPickler(io.BytesIO()).dumps(recipe)
    with suppress(Exception):  # a grid, a heuristic or a hook holds something that cannot be pickled
        return _RecipePickler(io.BytesIO()).dumps(recipe)
    grid, names = recipe.kwargs["grid"], set[str]()
    if isinstance(getattr(grid, "__call__", None), MethodType):  # noqa: B004 (an object, whose method is wanted)
        recipe.kwargs["grid"] = grid.__call__
    while True:  # a function that is met late may name an attribute of an object that was pickled already
        known = len(names)
        result = _TrimmingPickler(io.BytesIO(), names).dumps(recipe)
        if len(names) == known:
            return result


def kernel_texts(kernel: Any) -> list[str]:
    """The text of a Triton function, and then of those that it calls."""
    pickler = _TrimmingPickler(io.BytesIO(), set())
    pickler.dump(kernel)
    return pickler.texts


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a user's functions by value, and their Triton kernels as text."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._file = file
        self.texts: list[str] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITCallable | InterpretedFunction):
            if is_shared(value.fn.__module__) and value.fn.__module__.startswith("triton."):
                return _attribute, (value.fn.__module__, value.fn.__name__)
            value = KernelText.of(value)
        if isinstance(value, KernelText):
            self.texts.append(value.text)
            return value.__reduce__()
        if id(value) in _DTYPES:  # kernels compare them with `is`
            return _attribute, (tl.__name__, _DTYPES[id(value)])
        if isinstance(value, torch.finfo | torch.iinfo):
            return type(value), (getattr(torch, value.dtype),)
        if type(value) is _CACHED and not is_shared(value.__module__):
            return functools.cache, (value.__wrapped__,)
        if isinstance(value, FunctionType) and not is_shared(value.__module__):
            return self._by_value(value)
        return super().reducer_override(value)

    def _by_value(self, function: FunctionType | type) -> Any:
        module = sys.modules.get(function.__module__)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(function)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class _RecipePickler(CodePickler):
    def dumps(self, recipe: Recipe) -> tuple[bytes, list[str]]:
        self.dump((recipe, self.texts))
        return self._file.getvalue(), self.texts

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.numel() <= _SMALL:
                return functools.partial(torch.tensor, dtype=value.dtype), (value.tolist(),)
            make = functools.partial(torch.empty_strided, dtype=value.dtype, device="meta")
            return make, (value.shape, value.stride())
        return super().reducer_override(value)


class _SelfContainedPickler(_RecipePickler):
    """Pickles the program's enumerations by value too, since importing FLA for one took 14 s in every worker.

    It refuses the program's other classes and its modules, whose code would hold the original enumerations.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Enum) and not is_shared(value.__module__):
            return self._by_value(value)
        module = value.__module__ if isinstance(value, type) else isinstance(value, ModuleType) and value.__name__
        if module and not is_shared(module):
            raise pickle.PicklingError(f"it needs {module}")
        return super().reducer_override(value)


class _TrimmingPickler(_RecipePickler):
    """Of an object that a function holds, such as `self` or autograd's `ctx`, keeps the attributes that code names.

    What cannot be pickled is refused if a function holds it or names it, and becomes None inside a container.
    """

    def __init__(self, file: io.BytesIO, names: set[str]) -> None:
        super().__init__(file)
        self._names = names
        self._held: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and not is_shared(value.__module__):
            self._names.update(names := set(_names_in(value.__code__)))
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self._hold(*cells, *(value.__defaults__ or ()), *map(value.__globals__.get, names))
        elif isinstance(value, MethodType | functools.partial):
            self._hold(
                *([value.__self__] if isinstance(value, MethodType) else [*value.args, *value.keywords.values()])
            )
        elif isinstance(value, weakref.ref):
            self._hold(target := value())
            return functools.partial, (operator.getitem, (target,), 0)
        elif isinstance(value, BuiltinMethodType) and id(value) not in self._held:
            owner = value.__self__
            if not isinstance(owner, ModuleType | type) and not self._can_reduce(owner):
                return NoneType, ()  # such as the `acquire` of a queue's lock
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented or isinstance(value, type | FunctionType | ModuleType | tuple | dict | list):
            return reduced
        picklable, held = self._can_reduce(value), id(value) in self._held
        has_attributes = hasattr(value, "__dict__") and not isinstance(value, io.IOBase | Enum)
        if has_attributes and (not picklable or (held and _is_users(value))):
            return SimpleNamespace, (), self._named_attributes(value)
        return NotImplemented if picklable or held else (NoneType, ())

    def _hold(self, *values: Any) -> None:
        self._held |= {id(value): value for value in values}

    def _can_reduce(self, value: Any) -> bool:
        with suppress(Exception):
            return bool(self.dispatch_table.get(type(value), lambda v: v.__reduce_ex__(pickle.HIGHEST_PROTOCOL))(value))
        return False

    def _named_attributes(self, value: Any) -> dict[str, Any]:
        found = {}
        for name in sorted(self._names):
            with suppress(Exception):
                found[name] = getattr(value, name)
        self._hold(*found.values())
        return found


def _is_users(value: Any) -> bool:
    return not is_shared(type(value).__module__) or isinstance(value, torch.nn.Module)


def _names_in(code: CodeType) -> Iterator[str]:
    """Its globals and attributes, and its strings, which it may pass to `getattr`."""
    yield from (name for name in (*code.co_names, *code.co_consts) if isinstance(name, str) and name[:2] != "__")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _attribute(module: str, name: str) -> Any:
    """Stored captures call this by name."""
    return getattr(import_module(module), name)
