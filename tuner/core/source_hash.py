"""A hash of some functions and of the code and data that they reach, the same on every Python, Triton and machine.

Triton's own cache key changes with line numbers and versions, so this one is built from syntax trees, less
comments, docstrings and layout. A module's variable counts as it is written, because its value may depend on the
machine, or be a cache that fills as the program runs.

The first 16 digits cover functions, classes and simple constants. Stored files hold them, so they must never be
computed in another way. Eight more digits follow if the code also reaches other data: another module's table, a
class's list, a value from the environment. Compare a stored hash with `same_source`, since it may lack those.
"""

import ast
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from importlib import import_module
from importlib.util import resolve_name
from itertools import zip_longest
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tuner.core import syntax
from tuner.core.cuda_files import CudaFiles
from tuner.core.fragments import Fragment, Import, SourceFile

CODE_DIGITS = 16
# Their versions are recorded beside the hash; their code stays out of it.
_LIBRARIES = {"torch", "triton", "numpy", *sys.stdlib_module_names}
# A variable that is set through one of these also counts by its value, unless that describes the process or machine.
_READS_INPUT = re.compile(r"\b(environ|getenv|open|loadtxt|read_text|read_bytes)\b")
_ABOUT_PROCESS = re.compile(
    r"((LOCAL|GROUP|NODE|ROLE|GLOBAL)_)?(RANK|WORLD_SIZE)|(SLURM|OMPI|PMI|MASTER|TUNER|PYTEST)_\w+"
    r"|\w*(VISIBLE_DEVICES|HOME)|TRITON_INTERPRET|HOSTNAME"
)
_MAY_BE_PATH = re.compile(r"\w*(DIR|PATH)")  # or a setting, such as USE_FAST_PATH; its value tells
# Configs ship for these under their first 16 digits. Leaving off the rest keeps the two equal until something changes.
_SHIPPED = [
    "e193be84860c45469c55bf03",
    "271e3104fcab164e1c0d3c7f",
    "e5b5eb2f489cd7eb80949dfa",
    "4c77ff13bb6d90189c55bf03",
    "db8b0dd35d491ad01c0d3c7f",
    "347ab758bee3de7c1c0d3c7f",
    "e770affc71b0e9521c0d3c7f",
]
_SCALAR = bool | int | float | str | None

_Scope = dict[str, Any]


class Reach(NamedTuple):
    hash: str
    cuda_files: list[CudaFiles]


def source_hash(*roots: object) -> str:
    return reach_of(*roots).hash


def code_hash(*roots: object) -> str:
    """The first 16 digits alone, for callers that account for data themselves."""
    return _digest(_Walk(roots, needs_data=False).parts)[:CODE_DIGITS]


def same_source(stored: str | None, current: str) -> bool:
    """Whether a hash from a file or a store stands for the code that now has the hash `current`."""
    return stored in (current, current[:CODE_DIGITS])


def reach_of(*roots: object) -> Reach:
    """The hash of what these reach, and the CUDA C++ among it."""
    walk = _Walk(roots)
    code = _digest(walk.parts)[:CODE_DIGITS]
    data = walk.remaining_data()
    whole = code + _digest(data)[:8]
    return Reach(whole if data and whole not in _SHIPPED else code, walk.cuda_files)


def is_interactive(function: Any) -> bool:
    """Whether a function was defined in a notebook cell, at a prompt, or by `python -c` or standard input."""
    function = inspect.unwrap(function)
    scope = getattr(function, "__globals__", {})
    return _is_notebook(scope) or (scope.get("__name__") == "__main__" and inspect.getfile(function).startswith("<"))


def _is_notebook(scope: _Scope) -> bool:
    return scope.get("__name__") == "__main__" and "__file__" not in scope


def _digest(parts: list[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()


class _Walk:
    """Collects the texts to hash. What does not belong in the first 16 digits is put off until `remaining_data`."""

    def __init__(self, roots: tuple[object, ...], needs_data: bool = True) -> None:
        self._needs_data = needs_data  # whether `remaining_data` will be called
        self.parts: list[str] = []
        self.cuda_files: list[CudaFiles] = []
        self._seen: set[object] = set()
        self._deferred: list[Callable[[], None]] = []
        self._held: list[tuple[str, Any]] = []  # named values that count by their contents
        self._caches: set[str] = set()  # the variables and attributes that functions change
        self._rebound: set[str] = set()  # the globals that functions assign to
        self._overridden: list[tuple[str, Any]] = []  # globals that no longer have the constant that they start with
        for root in roots:
            self.value(root, root=True)
            self._hold(root)

    def remaining_data(self) -> list[str]:
        self.parts = []
        while self._deferred or self._held:
            if self._deferred:
                self._deferred.pop(0)()
            else:  # last, when all the caches are known
                name, value = self._held.pop(0)
                is_cache = name in self._caches and isinstance(value, dict | list | set)
                self.parts.append("cache" if is_cache else self._contents(value, ()))
        return self.parts + [self._contents(value, ()) for name, value in self._overridden if name not in self._rebound]

    def _file(self, name: str | None, scope: _Scope) -> SourceFile:
        """Data is found in syntax trees, so a walk that needs it gains nothing from the cache."""
        return SourceFile(syntax.text_of(name or "", scope), use_cache=not self._needs_data)

    def _defer(self, step: Callable[..., None], *args: Any) -> None:
        self._deferred.append(partial(step, *args))

    def _hold(self, value: Any, name: str = "") -> None:
        """Counts data that no module's text shows by its contents."""
        if not _is_simple(value):
            self._held.append((name, value))

    def _first_visit(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def value(self, value: Any, root: bool = False) -> None:
        if isinstance(value, _SCALAR):
            self.parts.append(ascii(value))
        elif type(value).__name__ == "dtype":
            self.parts.append(str(value))
        elif isinstance(value, tuple):
            for item in value:
                self.value(item)
        elif not self._first_visit(id(value)):
            return
        elif isinstance(value, list | dict):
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
            self._defer(self._class_data, value)
        elif _is_users(type(value).__module__):
            self.value(type(value))
            self.value(_cuda_files_in(value))

    def _function(self, function: FunctionType, root: bool) -> None:
        code, scope = function.__code__, function.__globals__
        file = self._file(code.co_filename, scope)
        # A template's own decorator holds its space, which may change without making trials stale.
        fragments = file.definitions(code, decorators=not root)
        nodes = syntax.definitions(file.tree, code) if self._needs_data else []
        defaults = (function.__defaults__ or (), tuple((function.__kwdefaults__ or {}).values()))
        if not fragments:  # typed at a prompt
            self.parts.append(f"{code.co_name} {code.co_code.hex()}")
            self._defer(self._bytecode, code, scope)
            self._held.append(("", defaults))
        for fragment, node in zip_longest(fragments, nodes):
            self._code(fragment, scope, file, {*code.co_varnames, *code.co_cellvars, *code.co_freevars})
            if node:
                self._function_data(node, scope, file, root)
        if "<locals>" in code.co_qualname:  # a factory's own variables may be its defaults
            self.value(defaults)
            for name, parameter in inspect.signature(function).parameters.items():
                self._hold(parameter.default, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                self.value(cell.cell_contents)
                self._hold(cell.cell_contents, name)

    def _function_data(self, node: ast.FunctionDef | ast.Lambda, scope: _Scope, file: SourceFile, root: bool) -> None:
        for name in sorted(syntax.names(node.args) & scope.keys()):
            self._defer(self._global, name, scope, file)  # `def kernel(EPS=EPS)` hides the global
        variables = syntax.environment_names(syntax.parts(node, decorators=not root))
        self._held += [("", os.environ.get(name)) for name in variables if _is_option(name)]
        self._rebound |= syntax.declared_global(node)
        if getattr(node, "name", None) not in ("__init__", "__post_init__"):
            self._caches |= syntax.changed_names(node)

    def _bytecode(self, code: CodeType, scope: _Scope) -> None:
        self._caches |= syntax.changed_names_in_bytecode(code)
        self.parts.append(f"{code.co_code.hex()} {code.co_names} {self._contents(code.co_consts, ())}")
        for name in filter(scope.__contains__, code.co_names):
            self._global(name, scope, SourceFile(""))
            if isinstance(owner := scope[name], ModuleType) and _is_users(owner.__name__):
                for attribute in code.co_names:
                    self._attribute(owner, attribute)
        for inner in filter(inspect.iscode, code.co_consts):
            self._bytecode(inner, scope)

    def _code(self, fragment: Fragment, scope: _Scope, file: SourceFile, local: Collection[str] = ()) -> None:
        self.parts.append(fragment.dump)
        for use in fragment.uses:
            if isinstance(use, Import):
                with suppress(Exception):  # it may be optional, and a call that needs it fails by itself
                    self._imported(use, fragment.attributes, scope)
            elif use[0] in local or use[0] not in scope:
                continue
            elif len(use) == 1:
                self._global(use[0], scope, file)
            elif isinstance(owner := syntax.lookup(use[:-1], scope), ModuleType) and _is_users(owner.__name__):
                self._attribute(owner, use[-1])

    def _imported(self, statement: Import, attributes: list[str], scope: _Scope) -> None:
        """Follows an import inside a function. Of a module, the attributes that the function names count."""
        path, name = resolve_name(statement.module, scope.get("__package__")), statement.name
        if not _is_users(path):
            return
        owner = found = import_module(path)
        if name:
            found = getattr(owner, name) if hasattr(owner, name) else import_module(f"{path}.{name}")
        if isinstance(found, ModuleType):
            for attribute in attributes:
                self._attribute(found, attribute)
        else:
            self.value(found)
            self._defer(self._variable_of, owner, name)

    def _attribute(self, owner: ModuleType, name: str) -> None:
        self.value(vars(owner).get(name))
        self._defer(self._variable_of, owner, name)

    def _variable_of(self, owner: ModuleType, name: str) -> None:
        """Another module's variable, as that module writes it."""
        scope = vars(owner)
        if _is_users(owner.__name__) and not _is_simple(scope.get(name)):
            self._global(name, scope, self._file(scope.get("__file__"), scope))

    def _global(self, name: str, scope: _Scope, file: SourceFile) -> None:
        if not self._first_visit((id(scope), name)):
            return
        if assigned := file.assignments(name):
            self._code(assigned, scope, file)
        if not assigned or _is_code(scope[name]) or isinstance(scope[name], list | dict):
            self.value(scope[name])
        else:
            self.value(_cuda_files_in(scope[name]))
        if not self._needs_data:
            return
        is_users_module = isinstance(scope[name], ModuleType) and _is_users(scope[name].__name__)
        if assigned or not _is_simple(scope[name]) or (is_users_module and name in syntax.writers(file.tree)):
            self._defer(self._global_data, name, scope, file)

    def _global_data(self, name: str, scope: _Scope, file: SourceFile) -> None:
        """What a global depends on besides the right-hand sides of its assignments."""
        value, statements = scope[name], syntax.writers(file.tree).get(name, [])
        origins = list(_origins(name, scope, file.tree))
        for owner, original in origins:
            self._variable_of(owner, original)
        if not all(map(syntax.is_plain_assignment, statements)):  # such as `TABLE.update(...)`, or under an `if`
            self._code(Fragment.of(statements), scope, file)
        if isinstance(value, type):
            self.value(value)
        elif _is_notebook(scope) or not (statements or origins) or _reads_input(statements, scope, value):
            self._held.append((name, value))  # in a notebook, any cell may have changed it
        elif (written := syntax.last_constant(file.tree, name)) is not None and ascii(written) != ascii(_bare(value)):
            self._overridden.append((name, value))

    def _class_data(self, kind: type) -> None:
        """The attributes of a class that are more than simple constants."""
        scope = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        module = (file := self._file(scope.get("__file__"), scope)).tree
        bodies = [
            node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == kind.__qualname__
        ]
        written = syntax.writers(ast.Module(bodies[-1], [])) if bodies else None
        members = {name: member.value for name, member in kind.__members__.items()} if issubclass(kind, Enum) else {}
        for name, item in sorted((dict(vars(kind)) | members).items()):
            is_pythons = (name.startswith("_") and name.endswith("_")) or name == "_field_defaults"
            if is_pythons or hasattr(item, "__get__") or (_is_setting(name, item) and _is_simple(item)):
                continue
            if isinstance(item, type):
                self.value(item)
            elif written is None:
                self._held.append((name, item))
            elif name in written:
                self._code(Fragment.of(written[name]), scope, file)
        if changes := syntax.writers(module).get(kind.__qualname__):  # such as `Settings.sizes.append(8)`
            self._code(Fragment.of(changes), scope, file)

    def _contents(self, value: Any, inside: tuple[int, ...]) -> str:
        """Data as text. `inside` has the containers that hold it, so that a cycle ends."""
        if isinstance(value, Enum):
            value = value.name, value.value
        if isinstance(value, _SCALAR | bytes | complex | range) or type(value).__name__ == "dtype":
            return ascii(value)
        if id(value) in inside or len(inside) > 8:
            return "..."
        text = partial(self._contents, inside=(*inside, id(value)))
        if isinstance(value, dict):
            return f"{{{','.join(f'{text(key)}:{text(item)}' for key, item in dict.items(value))}}}"
        if isinstance(value, list | tuple | set | frozenset):
            return f"[{','.join(map(text, value) if isinstance(value, list | tuple) else sorted(map(text, value)))}]"
        self.value(value)
        if isinstance(value, partial):
            return text((value.args, value.keywords))
        state = _attributes(value) if self._first_visit(("state", id(value))) else {}
        return text({name: item for name, item in state.items() if name not in self._caches})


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


def _bare(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def _is_simple(value: Any) -> bool:
    """Whether `_Walk.value` sees all of it."""
    if isinstance(value, partial):
        value = (*value.args, *value.keywords.values())
    value = _bare(value)
    if isinstance(value, tuple):
        return all(map(_is_simple, value))
    is_code = _is_code(value) or inspect.isbuiltin(value) or isinstance(value, type | ModuleType)
    return is_code or isinstance(value, _SCALAR) or type(value).__name__ == "dtype"


def _attributes(value: Any) -> dict[str, Any]:
    """The state of a user's object, a namespace, a constexpr or a `triton.Config`. That of a tensor does not count."""
    kind = type(value)
    if kind.__module__.startswith("triton.") and kind.__name__ in ("constexpr", "Config"):
        names = ["value"] if kind.__name__ == "constexpr" else ["kwargs", "num_warps", "num_stages", "maxnreg"]
    elif kind is SimpleNamespace or (_is_users(kind.__module__) and not _is_simple(value)):
        names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
    else:
        return {}
    return {n: getattr(value, n, None) for n in names if not isinstance(getattr(kind, n, None), cached_property)}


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


def _origins(name: str, scope: _Scope, module: ast.Module) -> Iterator[tuple[ModuleType, str]]:
    """The modules from which a global was imported, each with the name that it has there."""
    for statement in ast.walk(module):
        for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
            if (alias.asname or alias.name) in (name, "*"):
                original = name if alias.name == "*" else alias.name
                with suppress(ImportError, KeyError):  # an import that did not run
                    path = syntax.imported_module(statement)  # type: ignore[arg-type]
                    owner = sys.modules[resolve_name(path, scope.get("__package__"))]
                    if vars(owner)[original] is scope[name]:
                        yield owner, original


def _is_option(variable: str) -> bool:
    """Whether an environment variable may be a setting of the kernel, and does not describe the process or machine."""
    is_path = _MAY_BE_PATH.fullmatch(variable) and "/" in os.environ.get(variable, "/")
    return not (is_path or _ABOUT_PROCESS.fullmatch(variable))


def _reads_input(statements: list[ast.stmt], scope: _Scope, value: Any) -> bool:
    """Whether the statements that set this value read the environment or a file, or call a function that does."""
    text = "\n".join(map(ast.unparse, statements))
    calls = (node for node in syntax.nodes(statements) if isinstance(node, ast.Call))
    called = [syntax.lookup(syntax.dotted_name(call.func), scope) for call in calls]
    seen = set()
    while called:
        function = called.pop()
        function = _wrapped(function) or function
        if isinstance(function, FunctionType) and _is_users(function.__module__) and function not in seen:
            seen.add(function)
            code = function.__code__
            text += f" {code.co_names} {[constant for constant in code.co_consts if isinstance(constant, str)]}"
            called += map(function.__globals__.get, code.co_names)
    variables = re.findall(r"'(\w+)'", text)
    is_path = isinstance(value, str | os.PathLike | None) and any(map(_MAY_BE_PATH.fullmatch, variables))
    return bool(_READS_INPUT.search(text)) and not is_path and not any(map(_ABOUT_PROCESS.fullmatch, variables))
