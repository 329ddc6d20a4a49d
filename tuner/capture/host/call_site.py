"""A host function as the recorder and the pinner see it: its hash, and what tells one call from another."""

import ast
import dis
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from functools import cache, cached_property, lru_cache, reduce
from itertools import combinations, pairwise
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from triton.runtime.jit import KernelInterface

from tuner.backends.launch_hooks import Args, Kwargs, Route
from tuner.backends.torch_objects import UnpackedContext, attributes_of, forward_of, is_torch_layer_method
from tuner.capture.host.definition import Definition, codes_in, label_of, with_code
from tuner.capture.host.entry import as_written, function_name
from tuner.capture.host.modes import Modes
from tuner.capture.host.state import reachable
from tuner.capture.kernel_globals import KernelGlobals, function_of, values_read
from tuner.capture.kernel_text import is_shared
from tuner.capture.launch_key import Sizes, digest, extent, stable_text
from tuner.capture.site import ID, MAX_SHOWN
from tuner.capture.triton_sites import module_of
from tuner.core import syntax
from tuner.core.source_hash import code_hash
from tuner.core.task import Shape
from tuner.core.template import RESERVED
from tuner.runtime.calls import leading_tensor

_MAX_DEPTH = 4  # of the containers and objects among a call's arguments that count
_AS_THEY_ARE = frozenset([int, bool, str, float, type(None), torch.dtype])


class CallSite:
    """Host code may derive anything from any argument, so every integer counts by its value."""

    def __init__(self, function: FunctionType, definition: Definition) -> None:
        self.function, self.definition = function, definition
        self.name, self.module = function_name(function.__code__), module_of(function)
        self._reached = list(_reached([function]))
        self._names, self._read = _attribute_names(self._reached)
        only_launched = _only_launched(definition)
        self._passed_on = {i for i, name in enumerate(definition.parameters) if name in only_launched}
        self._keys: dict[Hashable, Route] = {}
        self._latest_key: Route = lambda args, kwargs: None  # gives None for other types than the last call's
        self._described: tuple[Hashable, str] = None, ""
        self._members: dict[type, tuple[str, frozenset[str], list[str]]] = {}

    @cached_property
    def source(self) -> str:
        """Of a copy, as an intercepted function is. The hash may also reach the original, as through `super()`."""
        return code_hash(with_code(self.function.__code__, self.function))

    def may_launch(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether it reaches a kernel. What looks like a launch may be `self.layers[i](x)`."""
        given = self.named(args, kwargs)
        imports = any(isinstance(node, ast.Import | ast.ImportFrom) for node in self.definition.nodes)

        def is_launch(call: ast.Call) -> bool:
            base, *path = (label_of(getattr(call.func, "value", call.func)) or "").split(".")
            if base not in given:
                return imports or bool(self._kernels())
            return isinstance(reduce(lambda each, name: getattr(each, name, None), path, given[base]), KernelInterface)

        return any(map(is_launch, self.definition.launches)) or not self.definition.launches

    def _kernels(self) -> list[Any]:
        return [value for each in self._reached for value in values_read(each) if isinstance(value, KernelInterface)]

    @cached_property
    def _global_modes(self) -> Modes:
        return Modes(self._reached, self._read)

    @cached_property
    def _read_globals(self) -> Callable[[], Hashable]:
        found = self._globals()
        read = found.reader() if found.readers else tuple
        return (lambda: (read(), self._global_modes())) if self._global_modes.places else read

    def _globals(self) -> KernelGlobals:
        return KernelGlobals([*self._reached, *map(_innermost, self._kernels())])

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        names = self.definition.parameters[: self.definition.code.co_argcount]
        rest = getattr(self.definition.tree.args.vararg, "arg", "")
        return (
            dict(zip(names, args, strict=False))
            | {f"{rest}[{i}]": v for i, v in enumerate(args[len(names) :])}
            | kwargs
        )

    def tensors(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        objects = reachable(self.named(args, kwargs), self.attributes_named, into_code=False)
        return [value for _, value in objects if isinstance(value, Tensor)]

    def leading_tensor(self, args: Args, kwargs: Kwargs) -> Tensor:
        """The one that gives a call its dtype and its card."""
        return leading_tensor(self.tensors(args, kwargs))

    def unpacked(self, args: Args) -> Args:
        """With autograd's `ctx` replaced by one whose saved tensors may be read more than once."""
        if "saved_tensors" in self._read and args and isinstance(args[0], FunctionCtx):
            return UnpackedContext(args[0]), *args[1:]
        return args

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Differs between calls of different shapes. It is computed at every call, so it must be quick."""
        key: Hashable = self._latest_key(args, kwargs)
        if key is None:
            if (function := self._keys.get(form := tuple(map(type, args)))) is None:
                function = self._keys[form] = self._key_function(args)
            self._latest_key, key = function, function(args, kwargs)
        return key

    def _key_function(self, args: Args) -> Route:
        """`_facts`, the globals and the card, as one quick expression that is written for the arguments' types."""
        names = [f"v{position}" for position in range(len(args))]
        checks = [f"len(args) == {len(args)}", *(f"type(v{at} := args[{at}]) is t{at}" for at in range(len(args)))]
        parts = ["form", f"of(kwargs, {_MAX_DEPTH + 1}) if kwargs else None", "read_globals()", "is_autocast_enabled()"]
        parts += ["is_grad_enabled()"] * ("is_grad_enabled" in self._read)
        for position, (name, value) in enumerate(zip(names, args, strict=True)):
            if isinstance(value, Tensor):
                parts.append(f"{name}.dtype, {name}.shape, {name}.stride(), (p{name} := {name}.data_ptr()) & 15 == 0")
                parts += [f"{name}.requires_grad"] * ("requires_grad" in self._read)
            elif self._is_datum(position, value):
                parts.append(f"{name} == 0, {name} == 1")
            elif value is not None:
                parts.append(name if type(value) in _AS_THEY_ARE else f"of({name}, {_MAX_DEPTH})")
        if tensors := [name for name, value in zip(names, args, strict=True) if isinstance(value, Tensor)]:
            parts.append(f"{tensors[0]}.device")
        if tensors[1:]:
            bases = ", ".join(f"p{name} - {name}.storage_offset() * {name}.itemsize" for name in tensors)
            parts.append(f"len({{{bases}}}) < {len(tensors)} and aliases([{', '.join(tensors)}])")
        scope = {"form": object(), "of": self._of, "aliases": _aliases, "read_globals": self._read_globals}
        scope |= {"is_autocast_enabled": torch.is_autocast_enabled, "is_grad_enabled": torch.is_grad_enabled}
        scope |= {f"t{at}": type(value) for at, value in enumerate(args)}
        function: Route = eval(f"lambda args, kwargs: ({', '.join(parts)}) if {' and '.join(checks)} else None", scope)
        return function

    def _is_datum(self, position: int, value: Any) -> bool:
        """Whether it is a float that only a kernel uses, such as a learning rate. Only 0 and 1 may hide a fault."""
        return type(value) is float and position in self._passed_on

    def _modes(self) -> Hashable:
        return "is_grad_enabled" in self._read and torch.is_grad_enabled(), torch.is_autocast_enabled()

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        """The call's dimensions, for people to read, and its `id`."""
        named = self.named(args, kwargs)
        defaults = {name: each.default for name, each in inspect.signature(self.function).parameters.items()}
        shape: Shape = {"size": "x".join(map(str, self.leading_tensor(args, kwargs).shape)) or "1"}
        shown = [name for name, value in named.items() if type(value) is int and value is not defaults.get(name)]
        shape |= {name: named[name] for name in shown[:MAX_SHOWN] if name.lower() not in ("size", ID, *RESERVED)}
        return shape | {ID: self.id(args, kwargs)}

    def id(self, args: Args, kwargs: Kwargs) -> str:
        """The same in every process."""
        return digest(f"({stable_text(self._facts(args, kwargs))}, {self._globals_text()})", 10)

    def sizes(self, args: Args, kwargs: Kwargs) -> Sizes:
        *positional, keywords, modes = self._facts(args, kwargs)
        aliases = positional[len(args) :]
        return Sizes.of((*positional[: len(args)], keywords), (aliases, modes, self._globals_text()))

    def _globals_text(self) -> str:
        """A service may ask with each request, so the globals are described only once."""
        if (reading := self._read_globals()) != self._described[0]:
            self._described = reading, stable_text([*self._globals().values, *self._global_modes()])
        return self._described[1]

    def attributes_named(self, kind: type) -> frozenset[str]:
        """Those that the function, its helpers and the methods that they name may use of such an object."""
        return self._names | _names_in_methods(kind, self._names)[0]

    def _facts(self, args: Args, kwargs: Kwargs) -> list[Hashable]:
        facts = [
            (value == 0, value == 1) if self._is_datum(i, value) else self._of(value, _MAX_DEPTH)
            for i, value in enumerate(args)
        ]
        facts += _aliases([value for value in args if isinstance(value, Tensor)])
        return [*facts, self._of(kwargs, _MAX_DEPTH + 1), self._modes()]

    def _of(self, value: Any, depth: int) -> Hashable:
        """Every call passes through here, so the usual types come first."""
        if (kind := type(value)) in _AS_THEY_ARE:
            return value  # type: ignore[no-any-return]
        if depth and (kind is tuple or kind is list):
            return tuple([item if type(item) in _AS_THEY_ARE else self._of(item, depth - 1) for item in value])
        if depth and kind in self._members:
            return self._of_object(value, depth)
        if isinstance(value, Tensor):
            needs_gradient = "requires_grad" in self._read and value.requires_grad
            return value.dtype, value.shape, value.stride(), value.data_ptr() & 15 == 0, needs_gradient
        if isinstance(value, Enum):
            return value
        if not depth or isinstance(value, ModuleType):
            return type(value).__name__
        if isinstance(value, tuple | list):
            return tuple([self._of(item, depth - 1) for item in value])
        if isinstance(value, dict):
            return tuple([(str(key), self._of(value[key], depth - 1)) for key in sorted(value, key=str)])
        if isinstance(value, FunctionType | KernelInterface | type):
            return _hash_of(value)
        if isinstance(value, torch.device):
            return value.type
        if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            return stable_text(value)
        return self._of_object(value, depth)

    def _of_object(self, value: Any, depth: int) -> Hashable:
        """Its class's code, and the attributes that are read."""
        kind: Any = type(value)
        if kind not in self._members:
            names = sorted(self._read | _names_in_methods(kind, self._names)[1])
            stored = _AS_THEY_ARE | {MemberDescriptorType, tuple, dict, Tensor}
            code = "ctx" if isinstance(value, FunctionCtx | UnpackedContext) else _hash_of(kind)
            self._members[kind] = code, frozenset(names), [n for n in names if type(getattr(kind, n, ...)) in stored]
        (code, read, of_class), own = self._members[kind], attributes_of(value)
        found = {n: getattr(value, n, None) for n in of_class} | {n: own[n] for n in sorted(read.intersection(own))}
        return code, *[(n, v if type(v) in _AS_THEY_ARE else self._of(v, depth - 1)) for n, v in found.items()]


def _aliases(tensors: list[Tensor]) -> tuple[tuple[int, int, int], ...]:
    """The pairs whose memory overlaps, as with `out=x`, each with its distance. A tile may be right only for those."""
    spans = [(t.data_ptr(), extent(t.shape, t.stride()) * t.itemsize) for t in tensors]
    pairs = combinations(enumerate(spans), 2)
    return tuple([(i, j, b - a) for (i, (a, length)), (j, (b, other)) in pairs if length and -other < b - a < length])


@lru_cache(maxsize=1024)
def _hash_of(code: Any) -> str:
    return f"{getattr(code, '__name__', '')}-{code_hash(code)}"


def _innermost(kernel: Any) -> Any:
    return kernel if inspect.isfunction(kernel.fn) else _innermost(kernel.fn)


def _reached(functions: Iterable[FunctionType]) -> Iterator[FunctionType]:
    """These, and the user's plain functions that they name."""
    waiting, seen = list(functions), set[CodeType]()
    while waiting:
        function = as_written(waiting.pop())
        if function.__code__ not in seen and not is_shared(function.__module__):
            seen.add(function.__code__)
            yield function
            called = (forward_of(value) or value for value in values_read(function) if not hasattr(value, "arg_names"))
            waiting += filter(None, map(function_of, called))


@lru_cache(maxsize=1024)
def _names_in_methods(kind: type, names: frozenset[str]) -> tuple[frozenset[str], frozenset[str]]:
    """`_attribute_names` of the methods and properties with these names, and of those that they name in turn."""
    called = {*names, "__call__", "forward"}
    members = [member for base in kind.__mro__ for name, member in vars(base).items() if name in called]
    inner = [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]
    functions = list(filter(None, map(function_of, inner)))
    inherited = [each for each in functions if is_torch_layer_method(each)]
    found = _attribute_names([*_reached(functions), *inherited])
    return found if found[0] <= names else _names_in_methods(kind, names | found[0])


def _attribute_names(functions: Iterable[FunctionType]) -> tuple[frozenset[str], frozenset[str]]:
    """Every name in their code, and the attributes that they read. A counter that is only added to is not read."""
    found = [_names_in(code) for function in functions for code in codes_in(function.__code__)]
    return frozenset().union(*(names for names, _ in found)), frozenset().union(*(read for _, read in found))


@cache
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    texts = {value for value in code.co_consts if type(value) is str and value.isidentifier()}  # for `getattr`
    steps = pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    loads = ("LOAD_ATTR", "LOAD_METHOD")
    read = {step.argval for before, step in steps if step.opname in loads and before.opname != "COPY"}
    return {*code.co_names, *texts}, {name for name in read | texts if not name.startswith("__")}


def _only_launched(definition: Definition) -> set[str]:
    """The variables that the function passes to kernels, and does nothing else with."""
    passed = {part for call in definition.launches for part in (*call.args, *(k.value for k in call.keywords))}
    others = {label_of(node) for node in syntax.nodes(definition.tree.body) if node not in passed}
    return {label for node in passed if (label := label_of(node)) and label not in others}
