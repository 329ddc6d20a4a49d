"""Intercepts the calls of host functions in a user's program.

A function is given new code, which first asks `enter` what to run in its place. The function object stays the same, so
this reaches every name that it was imported by, and every class, decorator and custom op that holds it.

This is imported while Triton is, perhaps from inside `import torch`, so it does not import torch at the top.
"""

import ast
import gc
import linecache
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from triton.runtime.jit import KernelInterface

from tuner.backends.launch_hooks import thread
from tuner.capture.host.definition import (
    Definition,
    Place,
    codes_in,
    division_of,
    label_of,
    launches_in,
    own_nodes,
    place_of,
    with_code,
)
from tuner.capture.kernel_text import is_shared
from tuner.core import syntax
from tuner.core.syntax import first_line

_GLOBAL = "__tuner_entry__"  # this module's name among the globals of an intercepted function
_MAX_CLOSURES = 16  # of one definition; one that is made anew for each call would be hashed each time
_MAX_DEPTH = 5  # of the classes, decorators and closures in which functions are looked for

# Takes a function as written, and whether it is known to launch. Returns what to call in its place.
CallRouter = Callable[[FunctionType, Definition, bool], Callable[..., Any]]


@dataclass
class _Intercepted:
    function: FunctionType
    code: CodeType  # as written
    definition: Definition
    launches: bool = False
    route: Callable[..., Any] | None = None


_intercepted: dict[str, _Intercepted] = {}  # by a key that means nothing in another process
_by_function: dict[FunctionType, _Intercepted] = {}
_watcher: "_Watcher | None" = None


def enter(key: str) -> Callable[..., Any] | None:
    """What to call in place of an intercepted function, if anything."""
    import torch

    if torch.compiler.is_compiling() or thread.call is not None or thread.inside:
        return None
    entry = _intercepted.get(key)
    if entry is None or _watcher is None:
        return None
    if entry.route is None:
        entry.route = written = as_written(entry.function)
        try:
            entry.route = _watcher.router(written, entry.definition, entry.launches)
        except Exception as error:  # the program must go on
            print(f"tuner: leaving {function_name(entry.code)} alone: {error!r:.300}", file=sys.stderr)
    return entry.route


def defined(function: FunctionType) -> FunctionType:
    """Decorates a host function that is defined inside another function."""
    import torch

    if not torch.compiler.is_compiling() and _watcher:
        _watcher.intercept(function)
    return function


def as_written(function: FunctionType) -> FunctionType:
    """The function, or a copy of it that is not intercepted."""
    entry = _by_function.get(function)
    return function if entry is None else with_code(entry.code, function)


def definition_of(function: FunctionType) -> Definition | None:
    code = as_written(function).__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    return _definition(code.co_filename, code)


@lru_cache(maxsize=1024)
def _definition(file: str, code: CodeType) -> Definition | None:
    return Definition.of(code)  # code from two files may be equal, so the file is part of the key


def watch(router: CallRouter, names: Collection[str] | None) -> None:
    """Intercepts the functions with these names, or with None all that launch a kernel, now and when defined."""
    global _watcher
    unwatch()
    _watcher = _Watcher(router, names)
    sys.meta_path.insert(0, _watcher)
    for name, module in list(sys.modules.items()):
        if not is_shared(name) and issubclass(type(module), ModuleType):
            _watcher.scan_module(module)
    _watcher.follow_running_modules()


def unwatch() -> None:
    global _watcher
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    for entry in _by_function.values():
        entry.function.__code__ = entry.code
    _watcher = None
    _by_function.clear()
    _intercepted.clear()


def release(written: FunctionType) -> None:
    """Gives the intercepted functions with this code their own code back."""
    for entry in [each for each in _by_function.values() if each.code is written.__code__]:
        entry.function.__code__ = entry.code
        del _by_function[entry.function]


def forget_routes() -> None:
    for entry in _intercepted.values():
        entry.route = None


def notice_launch() -> None:
    """Intercepts the later calls of the function that is launching now, if it was missed."""
    frame: FrameType | None = sys._getframe()
    while _watcher and frame and (is_shared(frame.f_globals.get("__name__")) or _is_method_of_kernel(frame)):
        frame = frame.f_back
    if _watcher and frame:
        _watcher.notice(frame.f_code)


def _is_method_of_kernel(frame: FrameType) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",) and _is_kernel(frame.f_locals.get("self"))


class _Watcher:
    """Looks through each module once it has run. It is an import hook."""

    def __init__(self, router: CallRouter, names: Collection[str] | None) -> None:
        self.router, self._names = router, names
        self._seen: Counter[Place] = Counter()  # how many functions of each definition were intercepted
        self._heads = {name.partition(".")[0] for name in names or ()}  # of a method, its class
        self._finding: set[str] = set()
        self._running = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if is_shared(name) or name in self._finding:  # another finder may ask all the others in turn
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        self._finding.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and type(spec.loader) is SourceFileLoader and "exec_module" not in vars(spec.loader):
            vars(spec.loader)["exec_module"] = partial(self._execute, spec.loader)
        return spec

    def _execute(self, loader: SourceFileLoader, module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        loader.exec_module(module)
        self.scan_module(module)

    def scan_module(self, module: ModuleType) -> None:
        """A program imports thousands, so those with no sign of a host function are passed over."""
        with suppress(Exception):
            if not self._heads.isdisjoint(scope := vars(module)) or _has_kernels(scope):
                self._scan(scope)

    def _scan(self, scope: dict[str, Any]) -> None:
        with suppress(Exception):  # its launches are still seen
            for function in _functions_in(scope):
                if any(map(self._wants, codes_in(function.__code__))):
                    self.intercept(function)

    def intercept(self, function: FunctionType, launches: bool = False) -> None:
        code = function.__code__
        if function in _by_function or self._seen[place_of(code)] >= _MAX_CLOSURES:
            return
        self._seen[place_of(code)] += 1
        with suppress(Exception):  # its launches are still seen
            if definition := definition_of(function):
                key, inner = uuid.uuid4().hex, {each.co_firstlineno for each in codes_in(code) if self._wants(each)}
                edited = definition.compiled(
                    partial(_intercepting, key if launches or self._wants(code) else None, inner)
                )
                _intercepted[key] = _by_function[function] = _Intercepted(function, code, definition, launches)
                function.__globals__[_GLOBAL], function.__code__ = sys.modules[__name__], edited

    def notice(self, code: CodeType) -> None:
        if place_of(code) in self._seen:
            return
        self._seen[place_of(code)] = 0
        if code.co_name.isidentifier() and (self._names is None or self._wants(code)):
            for function in gc.get_referrers(code):
                if type(function) is FunctionType:
                    self.intercept(function, launches=True)

    def _wants(self, code: CodeType) -> bool:
        if self._names is not None:
            return function_name(code) in self._names
        return code.co_firstlineno in _host_lines(code.co_filename)

    def follow_running_modules(self) -> None:
        """A script never finishes being imported, so its lines are traced until it has defined its host functions."""
        frame: FrameType | None = sys._getframe()
        while frame and sys.gettrace() in (None, _no_trace):  # a debugger comes first
            if frame.f_code.co_name == "<module>" and not is_shared(frame.f_globals.get("__name__")):
                wanted = (code for code in _functions_of(frame.f_code) if any(map(self._wants, codes_in(code))))
                ends = {max(line or 0 for *_, line in code.co_lines()) for code in wanted}
                self._scan(frame.f_globals)
                if later := sorted(end for end in ends if end >= frame.f_lineno):
                    self._running += 1
                    frame.f_trace = partial(self._on_line, later)
                    sys.settrace(_no_trace)
            frame = frame.f_back

    def _on_line(self, ends: list[int], frame: FrameType, event: str, _: object) -> None:
        if event == "return" or frame.f_lineno > ends[0]:
            ends[:] = [end for end in ends if end >= frame.f_lineno and event != "return"]
            self._scan(frame.f_globals)
        if not ends:
            frame.f_trace = None
            self._running -= 1
            if not self._running and sys.gettrace() is _no_trace:
                sys.settrace(None)


def _no_trace(*_: object) -> None:
    return None


def function_name(code: CodeType) -> str:
    """`Class.method`, or a function's own name."""
    return code.co_qualname.rpartition("<locals>.")[2]


def _intercepting(key: str | None, inner: Collection[int], number: int, node: Any) -> Any:
    """Makes a function with a `key` ask `enter` first, and decorates the functions in it on the `inner` lines."""
    if number and isinstance(node, ast.FunctionDef) and first_line(node) in inner:
        node.decorator_list.append(
            ast.increment_lineno(ast.parse(f"{_GLOBAL}.defined", mode="eval"), node.lineno - 1).body
        )
    elif key and not number:
        args = node.args
        passed = [
            *(each.arg for each in (*args.posonlyargs, *args.args)),
            *([f"*{args.vararg.arg}"] if args.vararg else []),
            *(f"{each.arg}={each.arg}" for each in args.kwonlyargs),
            *([f"**{args.kwarg.arg}"] if args.kwarg else []),
        ]
        text = f"if (__tuner_run__ := {_GLOBAL}.enter({key!r})) is not None: return __tuner_run__({', '.join(passed)})"
        node.body.insert(0, ast.increment_lineno(ast.parse(text), node.lineno - 1).body[0])
    return node


@lru_cache(maxsize=64)
def _host_lines(file: str) -> set[int]:
    """The first lines of the functions that seem to launch a kernel, or to choose the tile of a helper that does."""
    nodes = list(ast.walk(syntax.tree_of(file, {})))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    launching = [function for function in functions if launches_in(function)]
    helpers = {function.name for function in launching}
    return {*map(first_line, launching), *(first_line(each) for each in functions if _passes_divisor(each, helpers))}


def _passes_divisor(function: ast.FunctionDef, helpers: Collection[str]) -> bool:
    """Whether it divides by a variable, as for the size of a buffer, and also gives that to one of the helpers."""
    own = list(own_nodes(function.body))
    divisors = {label_of(operands[1]) for operands in map(division_of, own) if operands}
    calls = [n for n in own if isinstance(n, ast.Call) and (label_of(n.func) or "").rpartition(".")[2] in helpers]
    passed = {label_of(value) for call in calls for value in (*call.args, *(each.value for each in call.keywords))}
    return bool(divisors & passed - {None})


def _functions_of(code: CodeType) -> Iterator[CodeType]:
    """The functions and methods that a module's code defines."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and "<locals>" not in inner.co_qualname:
            yield from (inner, *_functions_of(inner))


def _is_kernel(value: object) -> bool:
    return issubclass(type(value), KernelInterface)


def _has_kernels(scope: dict[str, Any]) -> bool:
    values = list(scope.values())
    modules = [value for value in values if type(value) is ModuleType and not is_shared(vars(value).get("__name__"))]
    return any(map(_is_kernel, [*values, *(value for module in modules for value in vars(module).values())]))


def _functions_in(scope: dict[str, Any]) -> Iterator[FunctionType]:
    """The user's functions that a module holds, inside classes, decorators and custom ops too."""
    seen: set[int] = set()
    level = list(scope.values())
    for _ in range(_MAX_DEPTH):
        level = list({id(value): value for value in level if id(value) not in seen}.values())
        seen.update(map(id, level))
        yield from (
            value for value in level if type(value) is FunctionType and not is_shared(value.__globals__.get("__name__"))
        )
        level = [part for value in level for part in _parts(value, scope.get("__name__"))]


def _parts(value: Any, module: object) -> Iterable[Any]:
    """It looks only at what an object stores, since asking a lazy object for an attribute may run anything."""
    kind = type(value)
    with suppress(Exception):
        if kind is FunctionType:
            return [*vars(value).values(), *gc.get_referents(*value.__closure__ or ())]
        if issubclass(kind, type):
            return list(vars(value).values()) if vars(value).get("__module__") == module else ()
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if callable(value) and not _is_kernel(value):
            return list(object.__getattribute__(value, "__dict__").values())
    return ()
