"""A recipe as bytes that need as little of the program as can be: its code goes by value."""

import functools
import io
import sys
from importlib import import_module
from types import FunctionType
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


def frozen(recipe: Recipe) -> tuple[bytes, list[str]]:
    """The bytes, and the text of each Triton function in them."""
    file = io.BytesIO()
    pickler = _RecipePickler(file)
    pickler.dump((recipe, pickler.texts))
    return file.getvalue(), pickler.texts


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a user's functions by value, and their Triton kernels as text."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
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
        if type(value) is _CACHED and not is_shared(value.__module__):
            return functools.cache, (value.__wrapped__,)
        if isinstance(value, FunctionType) and not is_shared(value.__module__):
            return self._by_value(value)
        return super().reducer_override(value)

    def _by_value(self, function: FunctionType) -> Any:
        module = sys.modules.get(function.__module__)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(function)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class _RecipePickler(CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.numel() <= _SMALL:
                return functools.partial(torch.tensor, dtype=value.dtype), (value.tolist(),)
            make = functools.partial(torch.empty_strided, dtype=value.dtype, device="meta")
            return make, (value.shape, value.stride())
        return super().reducer_override(value)


def _attribute(module: str, name: str) -> Any:
    return getattr(import_module(module), name)
