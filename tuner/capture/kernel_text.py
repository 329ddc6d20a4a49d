"""A Triton function as its text and the names that it uses.

A capture holds kernels this way, so a search runs neither the program nor its libraries' imports, which may need a
card or take many seconds in each compiling process.
"""

import __future__

import ast
import hashlib
import inspect
import linecache
import re
import sys
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction

from tuner.core import syntax

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def is_shared(module: str | None) -> bool:
    """Whether every worker has this module anyway. Inductor's helpers are not, since they take seconds to import."""
    package = (module or "").partition(".")[0]
    inductors = (module or "").startswith("torch._inductor")
    return package in ("triton", "torch", "numpy", "tuner", "cloudpickle", *sys.stdlib_module_names) and not inductors


@dataclass(frozen=True)
class KernelText:
    """Unpickles as the kernel itself, compiled or interpreted. Stored captures depend on the order of these fields."""

    text: str
    file: str
    line: int  # Triton's cache key holds it, so a pinned program finds the search's binaries
    module: str
    qualname: str
    scope: dict[str, Any]
    annotations: dict[str, Any]
    options: dict[str, Any] | None  # of `triton.jit`; None for a `constexpr_function`

    @staticmethod
    def source_of(kernel: Any) -> tuple[str, int]:
        """The text without its decorators, and the number of its first line."""
        if not isinstance(kernel, InterpretedFunction):
            return kernel.src, kernel.starting_line_number
        lines, line = inspect.getsourcelines(kernel.fn)
        text = textwrap.dedent("".join(lines))
        return text[next(re.finditer(r"(?m)^def\s", text)).start() :], line

    @classmethod
    def of(cls, kernel: Any) -> "KernelText":
        function, (text, line) = kernel.fn, cls.source_of(kernel)
        given = kernel.kwargs if isinstance(kernel, InterpretedFunction) else vars(kernel)
        options = None if isinstance(kernel, ConstexprFunction) else {name: given.get(name) for name in _JIT_OPTIONS}
        nodes = list(ast.walk(ast.parse(text)))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        visible = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars, function.__name__}
        # In `BLOCK: tl.constexpr = BLOCK`, the second is a global.
        own -= syntax.names(next(node for node in nodes if isinstance(node, ast.arguments)))
        names = sorted(syntax.names(nodes[0]) & visible.keys() - own)
        scope = {name: _trimmed(visible[name], attributes) for name in names}
        place = function.__code__.co_filename, line, function.__module__, function.__qualname__
        return cls(text, *place, scope, dict(function.__annotations__), options)

    def typed(self, types: Mapping[str, str], unspecialised: list[str]) -> "KernelText":
        options = {**(self.options or {}), "do_not_specialize": unspecialised}
        return replace(self, annotations={**self.annotations, **types}, options=options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _define, tuple(vars(self).values())


def _trimmed(value: Any, attributes: set[str], depth: int = 3) -> Any:
    """Reduces a user's module to the attributes that the text names. Other values stay as they are."""
    if not isinstance(value, ModuleType) or is_shared(value.__name__):
        return value
    named = sorted(attributes & vars(value).keys()) if depth else []
    return _Module(value.__name__, {name: _trimmed(vars(value)[name], attributes, depth - 1) for name in named})


@dataclass(frozen=True)
class _Module:
    name: str
    contents: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleType, (self.name,), self.contents or None


def _define(*fields: Any) -> Any:
    """Makes the kernel of a `KernelText`'s fields. Stored captures call this by name."""
    kernel = KernelText(*fields)
    text = "\n" * (kernel.line - 1) + kernel.text
    file = f"{kernel.file} (captured {hashlib.sha256(text.encode()).hexdigest()[:8]})"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    # The interpreter finds what to replace among a function's globals.
    scope = {"tl": triton.language, **kernel.scope, "__name__": kernel.module}
    exec(compile(text, file, "exec", __future__.annotations.compiler_flag, dont_inherit=True), scope)
    name = kernel.text.removeprefix("def").partition("(")[0].strip()
    function = scope[name]
    function.__annotations__, function.__qualname__ = kernel.annotations, kernel.qualname
    scope[name] = ConstexprFunction(function) if kernel.options is None else triton.jit(function, **kernel.options)
    return scope[name]


@dataclass(frozen=True)
class ExpressionGrid:
    """A grid as Inductor writes it: statements over sizes and blocks, the last of which sets `grid`."""

    text: str

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        # The interpreter passes integers as its own tensors.
        scope = {name: v.handle.data.item() if hasattr(v, "handle") else v for name, v in meta.items()}
        exec(self.text, scope)
        return tuple(scope["grid"])
