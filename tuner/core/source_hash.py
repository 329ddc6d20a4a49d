"""A hash of some functions and the code that they reach, the same on every Python and Triton.

Triton's own cache key changes with line numbers and versions, so this one is built from syntax trees, less
comments, docstrings and layout.
"""

import ast
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from importlib import import_module
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tuner.core.cuda_files import CudaFiles

# Their versions are recorded beside the hash; their code stays out of it.
_LIBRARIES = {"torch", "triton", "numpy", *sys.stdlib_module_names}
_UNSTABLE_FIELDS = {"ctx", "kind", "type_comment"}


class Reach(NamedTuple):
    hash: str
    cuda_files: list[CudaFiles]


def source_hash(*roots: object) -> str:
    return reach_of(*roots).hash


def reach_of(*roots: object) -> Reach:
    """The hash of the code that these reach, and the CUDA C++ among it."""
    walk = _Walk()
    for root in roots:
        walk.value(root, root=True)
    return Reach(hashlib.sha256("\n".join(walk.parts).encode()).hexdigest()[:16], walk.cuda_files)


class _Walk:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.cuda_files: list[CudaFiles] = []
        self._seen: set[object] = set()

    def _first_visit(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def value(self, value: Any, root: bool = False) -> None:
        if isinstance(value, bool | int | float | str | None):
            self.parts.append(ascii(value))
        elif type(value).__name__ == "dtype":
            self.parts.append(str(value))
        elif isinstance(value, tuple):
            for item in value:
                self.value(item)
        elif not self._first_visit(id(value)):
            return
        elif isinstance(value, list | dict):  # may be a cache that fills as the program runs: only its code counts
            for item in filter(_is_code, value.values() if isinstance(value, dict) else value):
                self.value(item)
        elif isinstance(value, CudaFiles):
            self.cuda_files.append(value)
            self.value(value.code)
        elif isinstance(value, partial):
            self.value((value.func, value.args, tuple(sorted(value.keywords.items()))))
        elif type(value).__name__ == "constexpr":
            self.value(value.value)
        elif (inner := _wrapped(value)) is not None:
            self.value(inner, root)
        elif isinstance(value, FunctionType) and (root or _is_users(value.__module__)):
            self._function(value, root)
        elif isinstance(value, type) and _is_users(value.__module__):
            self.value(tuple(_members(value)))
            self.value(value.__bases__)
        elif _is_users(type(value).__module__):
            self.value(type(value))
            self.value(_cuda_files_in(value))

    def _function(self, function: FunctionType, root: bool) -> None:
        code = function.__code__
        lines = linecache.getlines(code.co_filename, function.__globals__)
        module = _parse("".join(lines))
        nodes = [node for node in ast.walk(module) if _defines(node, code.co_name, code.co_firstlineno)]
        if not nodes:  # typed at a prompt
            self.parts.append(f"{code.co_name} {code.co_code.hex()}")
        for node in nodes:
            # A template's own decorator holds its space, which may change without making trials stale.
            fields = [field for name, field in ast.iter_fields(node) if not (root and name == "decorator_list")]
            self._code(fields, function.__globals__, module, {*code.co_varnames, *code.co_cellvars, *code.co_freevars})
        if "<locals>" in code.co_qualname:  # a factory's own variables may be its defaults
            self.value((function.__defaults__ or (), tuple((function.__kwdefaults__ or {}).values())))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                self.value(cell.cell_contents)

    def _code(self, tree: Any, scope: dict[str, Any], module: ast.Module, local: set[str]) -> None:
        self.parts.append(_dump(tree))
        nodes = list(_nodes(tree))
        local = local | {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        for node in nodes:
            if isinstance(node, ast.Name) and node.id not in local and node.id in scope:
                self._global(node.id, scope, module)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._imported(node, nodes, scope.get("__package__"))
            elif isinstance(node, ast.Attribute):
                owner = _module_at(node.value, scope, local)
                if owner is not None and _is_users(owner.__name__):
                    self.value(vars(owner).get(node.attr))

    def _imported(self, statement: ast.Import | ast.ImportFrom, body: list[ast.AST], package: str | None) -> None:
        """Follows an import inside a function. Of a module, the attributes that the function names count."""
        named = dict.fromkeys(node.attr for node in body if isinstance(node, ast.Attribute))
        for alias in statement.names:
            with suppress(Exception):  # it may be optional, and a call that needs it fails by itself
                path = alias.name
                if isinstance(statement, ast.ImportFrom):
                    path = resolve_name("." * statement.level + (statement.module or ""), package)
                if not _is_users(path):
                    continue
                found = import_module(path)
                if isinstance(statement, ast.ImportFrom):
                    found = (
                        getattr(found, alias.name)
                        if hasattr(found, alias.name)
                        else import_module(f"{path}.{alias.name}")
                    )
                self.value(tuple(map(vars(found).get, named)) if isinstance(found, ModuleType) else found)

    def _global(self, name: str, scope: dict[str, Any], module: ast.Module) -> None:
        if not self._first_visit((id(scope), name)):
            return
        # A constant counts as written, since its value may depend on the machine.
        assigned = [statement.value for statement in module.body if _assigns(statement, name)]  # type: ignore[attr-defined]
        if assigned:
            self._code(assigned, scope, module, set())
        if not assigned or _is_code(scope[name]) or isinstance(scope[name], list | dict):
            self.value(scope[name])
        else:
            self.value(_cuda_files_in(scope[name]))


def _is_users(module: str | None) -> bool:
    parts = (module or "").split(".")
    if parts[0] == "tuner":
        return parts[1:2] == ["kernels"]
    return parts[0] == "__main__" or parts[0] not in _LIBRARIES


def _wrapped(value: Any) -> Any:
    """The function inside a Triton kernel, autotuner or heuristic, a template, a method or a decorator."""
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return value.__func__
    if isinstance(value, ModuleType | type):
        return None
    attributes = getattr(value, "__dict__", {})
    return attributes.get("fn") if "arg_names" in attributes else attributes.get("__wrapped__")


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | partial | CudaFiles) or _wrapped(value) is not None


def _cuda_files_in(holder: Any) -> tuple[CudaFiles, ...]:
    """Those that a tuple or an object holds. Its text names them, but not what is in them."""
    held = holder if isinstance(holder, tuple) else getattr(holder, "__dict__", {}).values()
    return tuple(item for item in held if isinstance(item, CudaFiles))


def _is_setting(name: str, value: Any) -> bool:
    pythons_own = isinstance(value, Enum) or (name.startswith("_") and name.endswith("_"))
    return isinstance(value, int | float | str | tuple) and not pythons_own


def _members(kind: type) -> Iterator[Any]:
    """What the author of a class wrote. What Python adds to a dataclass, a named tuple or an enum varies by version."""
    in_a_file = hasattr(sys.modules.get(kind.__module__), "__file__")
    for name, item in vars(kind).items():
        if isinstance(item, property | cached_property):
            item = item.fget if isinstance(item, property) else item.func
        if _is_code(item):
            code = getattr(inspect.unwrap(item), "__code__", None)
            if not (in_a_file and code and code.co_filename.startswith("<")):
                yield item
        elif _is_setting(name, item):
            yield item
    yield from getattr(kind, "_field_defaults", {}).values()
    if issubclass(kind, Enum):
        yield from ((name, member.value) for name, member in kind.__members__.items())
    for name, field in vars(kind).get("__dataclass_fields__", {}).items():
        if not isinstance(vars(kind).get(name), int | float | str | tuple):  # such as a dtype, or any with `slots`
            yield from (field.default, field.default_factory)


def _module_at(node: ast.expr, scope: dict[str, Any], local: set[str]) -> ModuleType | None:
    found = None
    if isinstance(node, ast.Name) and node.id not in local:
        found = scope.get(node.id)
    elif isinstance(node, ast.Attribute) and (owner := _module_at(node.value, scope, local)):
        found = vars(owner).get(node.attr)
    return found if isinstance(found, ModuleType) else None


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # edited since it was imported
        return ast.parse("")


def _defines(node: ast.AST, name: str, line: int) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == name and (node.decorator_list[0] if node.decorator_list else node).lineno == line
    return isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line


def _assigns(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Assign):
        targets: Any = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        targets = statement.target
    else:
        return False
    return any(isinstance(node, ast.Name) and node.id == name for node in _nodes(targets))


def _nodes(tree: Any) -> Iterator[ast.AST]:
    if isinstance(tree, ast.AST):
        yield tree
        tree = list(ast.iter_child_nodes(tree))
    if isinstance(tree, list):
        for item in tree:
            yield from _nodes(item)


def _dump(tree: Any) -> str:
    """Like `ast.dump`, whose output differs between Python versions."""
    if isinstance(tree, list):
        return "".join(map(_dump, tree))
    if not isinstance(tree, ast.AST):
        return "" if tree is None else f"{tree!a},"
    if isinstance(tree, ast.Expr) and isinstance(tree.value, ast.Constant):
        return ""  # a docstring
    fields = {name: value for name, value in ast.iter_fields(tree) if name not in _UNSTABLE_FIELDS}
    if isinstance(tree, ast.JoinedStr):  # some versions pad f-strings with empty pieces
        fields["values"] = [part for part in tree.values if getattr(part, "value", None) != ""]
    dumped = ((name, _dump(value)) for name, value in sorted(fields.items()))
    return f"{type(tree).__name__}({''.join(f'{name}={text}' for name, text in dumped if text)})"
