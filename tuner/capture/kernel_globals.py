"""The values that a kernel reads besides its arguments. Triton compiles them in, so a pin holds only while they do.

They are globals, closure variables, the attributes and items of those, default arguments and environment variables,
in the kernel, its heuristics and every function that these call. A source hash is not enough: it has a global as it is
written, such as `int(os.environ["GROUP"])`, and not its value.
"""

import ast
import dis
import inspect
import marshal
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, EnumType
from functools import lru_cache, partial
from operator import getitem, is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl

from tuner.capture.kernel_text import is_shared
from tuner.core import parse_cache, syntax
from tuner.core.fragments import SourceFile
from tuner.core.source_hash import code_hash

Path = tuple[str | tuple[Any], ...]  # a name, then attributes and constant subscripts: `a.b[0]` is ("a", "b", (0,))
_MAX_DEPTH = 6
_PURE_BUILTINS = ("abs", "bool", "dict", "float", "int", "len", "list", "max", "min", "pow", "round", "str", "tuple")


class KernelGlobals:
    """What some kernels and functions read now. A root that is no function counts by its own contents."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.values: list[str] = []  # as text that is the same in every process
        self.helpers: list[str] = []  # the source hashes of the Triton functions that are called
        self.readers: dict[
            tuple[FunctionType, Path], Callable[[], Hashable]
        ] = {}  # quick, and differ when a value or a helper does
        self._reads: list[tuple[FunctionType, Path]] = []
        self._visited: set[FunctionType] = set()
        self._opaque = False  # whether a value comes from where no source hash looks
        for root in roots:
            if function_of(root):
                self._visit(root)
            else:
                self.values.append(self._text(root))
                self._opaque = True

    def reader(self) -> Callable[[], Hashable]:
        """All the `readers` in one. Globals that cannot change in place are read again only once they are replaced."""
        steady = {place: read for place, read in self.readers.items() if _is_steady(*place)}
        others = [read for place, read in self.readers.items() if place not in steady]
        scopes: list[Any] = [function.__globals__ for function, _ in steady]
        names: list[Any] = [path[0] for _, path in steady]
        last: tuple[list[Any], Hashable] = [object()] * len(steady), None

        def read() -> Hashable:
            nonlocal last
            now: list[Any] = list(map(getitem, scopes, names))
            if not all(map(is_, now, (known := last)[0])):
                known = last = now, repr([each() for each in steady.values()])
            return known[1], *[each() for each in others]

        return read

    def follow_from_source(self) -> bool:
        """Whether the source hash alone fixes every value, as it does for `LOG2E = tl.constexpr(1.44)`."""
        return not self._opaque and all(_follows_from_source(function, path) for function, path in self._reads)

    def _visit(self, code: Any) -> None:
        function = function_of(code)
        if function is None or function in self._visited or is_shared(function.__module__):
            return
        self._visited.add(function)
        compiled = hasattr(code, "fn")  # by Triton, unlike a heuristic
        # In a kernel's `BLOCK: tl.constexpr = BLOCK`, Triton takes the second for a global, and Python for a local.
        variables = function.__code__.co_varnames[function.__code__.co_argcount :] if compiled else ()
        shadowed = [(name,) for name in sorted(variables) if isinstance(function.__globals__.get(name), tl.constexpr)]
        for path in (*(_kernel_paths if compiled else _paths)(function.__code__), *shadowed):
            with suppress(KeyError, ValueError):  # a builtin, or a variable that is not assigned yet
                self._read(function, path, compiled)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if defaults and (paths := _default_paths(function)):
            self.values.append(self._text([value for value in defaults if compiled or _is_plain(value)]))
            self._reads += [(function, path) for path in paths]

    def _read(self, function: FunctionType, path: Path, compiled: bool) -> None:
        root, value = _resolve(function, path[:1]), _resolve(function, path)
        if "environ" in path or "getenv" in path:
            names = sorted(name for name in function.__code__.co_consts if type(name) is str and name.isidentifier())
            self.values.append(repr([*map(os.environ.get, names)]))
            self.readers[function, path], self._opaque = lambda: tuple(map(os.environ.get, names)), True
        elif isinstance(root, ModuleType) and is_shared(root.__name__):
            return
        elif callee := function_of(value):
            self._visit(value)
            if compiled:
                if is_shared(callee.__module__):  # as in `exp = fast_expf if FAST else tl.exp`; no source hash has it
                    self.values.append(callee.__name__)
                else:
                    self.helpers.append(code_hash(value))
                self.readers[function, path] = lambda: _resolve(function, path).__dict__.get("fn")
        elif not isinstance(value, ModuleType) and not _is_library_code(value):
            self._reads.append((function, path))
            # A heuristic's list or dict may be a cache that fills as the program runs. Its result counts instead.
            if compiled or _is_plain(value):
                self.values.append(self._text(value))
                self.readers[function, path] = lambda: repr(_resolve(function, path))

    def _text(self, value: Any, depth: int = _MAX_DEPTH) -> str:
        """Like `repr`, but the same in every process. It also visits the functions that the value holds."""
        inner = partial(self._text, depth=depth - 1)
        if not depth:
            return "..."
        if isinstance(value, tl.constexpr):
            return inner(value.value)
        if function_of(value):
            self._visit(value)
            return code_hash(value)
        if isinstance(value, Mapping | set | frozenset):
            return f"{{{', '.join(sorted(map(inner, value.items() if isinstance(value, Mapping) else value)))}}}"
        if isinstance(value, tuple | list):
            return f"({', '.join(map(inner, value))})"
        if isinstance(value, ModuleType) or _is_library_code(value):
            return str(value.__name__)
        if isinstance(value, type):
            return inner({name: member for name, member in vars(value).items() if not name.startswith("_")})
        is_users = not is_shared(type(value).__module__) and hasattr(value, "__dict__") and not _is_plain(value)
        return inner((type(value), vars(value))) if is_users else re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _is_steady(function: FunctionType, path: Path) -> bool:
    if path[0] in function.__code__.co_freevars:
        return False
    root = _resolve(function, path[:1])
    return isinstance(root, EnumType) or (len(path) == 1 and (_is_plain(root) or function_of(root) is not None))


def values_read(function: FunctionType) -> Iterator[Any]:
    """What the function's code reads from outside itself."""
    for path in _paths(function.__code__):
        with suppress(KeyError, ValueError):  # a builtin, or a variable that is not assigned yet
            yield from (_resolve(function, path[:1]), _resolve(function, path))


def function_of(value: Any) -> FunctionType | None:
    """The Python function inside a Triton kernel, a constexpr function or a cached function."""
    if callable(value) and not isinstance(value, type):
        held = getattr(value, "__dict__", {})
        value = held.get("fn") or held.get("__wrapped__") or value
    return value if isinstance(value, FunctionType) else None


def _is_plain(value: Any) -> bool:
    """Whether it is a number, text, a dtype, a member of an enum, or a tuple of those."""
    if isinstance(value, tl.constexpr):
        return _is_plain(value.value)
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | Enum | tl.dtype | None) or type(value).__name__ == "dtype"


def _is_library_code(value: Any) -> bool:
    return (inspect.isroutine(value) or isinstance(value, type)) and is_shared(getattr(value, "__module__", None))


@lru_cache(maxsize=1024)
def _kernel_paths(code: CodeType) -> list[Path]:
    """`_paths`, kept on disk. That would not serve a host function, whose intercepted code differs in each run."""
    try:
        bytecode = marshal.dumps(code)
    except ValueError:  # it is defined inside a varied host function, so its constants hold that function's hook
        return _paths(code)
    return parse_cache.cached(bytecode, "paths", partial(_paths, code))


@lru_cache(maxsize=1024)
def _paths(code: CodeType) -> list[Path]:
    """What the code reads from outside itself, less the variables that it also sets, such as counters."""
    paths: list[Path] = []
    path: Path = ()
    key: tuple[Any] | None = None  # a constant that may turn out to be a subscript of `path`
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step in steps:
        if path and not key and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (step.argval,)
        elif path and not key and step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            key = (step.argval,)
        elif key and (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"):
            path, key = (*path, key), None
        else:
            paths.append(path)
            free = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
            path, key = (step.argval,) if free or step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else (), None
    paths += [path for inner in code.co_consts if isinstance(inner, CodeType) for path in _paths(inner)]
    own = {*code.co_cellvars, *(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF"))}
    return sorted({path for path in paths if path and path[0] not in own}, key=repr)


def _resolve(function: FunctionType, path: Path) -> Any:
    """The value at the end of a path. It stops at an object whose method is called, and at a step that fails."""
    name, free = str(path[0]), function.__code__.co_freevars
    value = (function.__closure__ or ())[free.index(name)].cell_contents if name in free else function.__globals__[name]
    for step in path[1:]:
        try:
            found = getattr(value, step) if isinstance(step, str) else value[step[0]]
        except Exception:
            break
        if callable(found) and inspect.isroutine(found) and not isinstance(value, ModuleType | type):
            break
        value = found
    return value


def _module_of(function: FunctionType) -> ast.Module:
    return syntax.tree_of(function.__code__.co_filename, function.__globals__)


def _compiled(expression: ast.expr) -> CodeType:
    return compile(ast.Expression(expression), "", "eval")


def _default_paths(function: FunctionType) -> list[Path]:
    """What the expressions of a function's default arguments read."""
    line = function.__code__.co_firstlineno

    def paths(module: ast.Module) -> list[Path]:
        definitions = [node.args for node in syntax.functions_at(module, line)]
        defaults = [default for args in definitions for default in (*args.defaults, *args.kw_defaults) if default]
        return [path for default in defaults for path in _paths(_compiled(default))]

    file = SourceFile(syntax.text_of(function.__code__.co_filename, function.__globals__), use_cache=True)
    return file.answer(("default paths", line), paths)


def _follows_from_source(function: FunctionType, path: Path, depth: int = _MAX_DEPTH) -> bool:
    """A source hash has the text of the module's top-level assignments, and the values of other plain constants."""
    name, is_free = path[0], path[0] in function.__code__.co_freevars
    if name not in function.__globals__ and not is_free:  # a builtin, or a factory's variable in a default argument
        return name in _PURE_BUILTINS or (depth == _MAX_DEPTH and "<locals>" in function.__qualname__)
    setters = [] if is_free else [statement for statement in _module_of(function).body if _sets(statement, name)]
    if not any(isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) for statement in setters):
        value = None
        for length in range(1, len(path) + 1):
            owner, value = value, _resolve(function, path[:length])
            if not isinstance(value, ModuleType | type):
                break
        if isinstance(owner, type):  # of a class, it has only numbers, text and tuples
            return _is_plain(value) and isinstance(value, int | float | str | tuple | Enum)
        library = getattr(function_of(value) or value, "__module__", None) or ""
        return _is_plain(value) or (callable(value) and library.partition(".")[0] in ("triton", "math"))
    expression = getattr(setters[0], "value", None)
    if len(setters) > 1 or expression is None or not depth:
        return False
    if not all(_follows_from_source(function, each, depth - 1) for each in _paths(_compiled(expression))):
        return False
    written = eval(_compiled(expression), dict(function.__globals__))  # it calls only the pure functions above
    return KernelGlobals([[written]]).values == KernelGlobals([[_resolve(function, path[:1])]]).values


def _sets(statement: ast.stmt, name: object) -> bool:
    """Whether a top-level statement may set this global."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return name in syntax.declared_global(statement)
    nodes = ast.walk(statement)
    return any(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in nodes)
