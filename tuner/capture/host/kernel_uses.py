"""Which of a kernel's integer arguments it uses as tiles, read from its source.

A tile scales an index, and the number of programs or of turns of a loop falls as it grows.
"""

import ast
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tuner.capture.host.kernel_walk import NONE, UNKNOWN, Described, KernelWalk

Signed = tuple[str, int]  # an argument, and 1 if a value grows with it or -1 if it falls
Storage = weakref.ref[Any]
_SCHEDULING = ("num_stages", "loop_unroll_factor")


def storage_of(tensor: torch.Tensor) -> Storage:
    """A key that outlives the storage, since a weak reference keeps the hash that it once gave."""
    hash(reference := weakref.ref(tensor.untyped_storage()))
    return reference


@dataclass(frozen=True)
class Argument:
    """What a launch passed, without keeping a tensor alive."""

    constant: Any = UNKNOWN  # if it is compiled in
    number: int | None = None
    is_pointer: bool = False
    dtype: torch.dtype | None = None
    storage: Storage | None = None  # None for a descriptor

    @classmethod
    def of(cls, value: Any, compiled_in: bool) -> "Argument":
        if isinstance(value, torch.Tensor):
            return cls(is_pointer=True, dtype=value.dtype, storage=storage_of(value))
        if hasattr(value, "data_ptr") or hasattr(value, "block_shape") or (type(value) is tuple and not compiled_in):
            return cls(is_pointer=True)
        return cls(value if compiled_in or value is None else UNKNOWN, value if type(value) is int else None)


@dataclass
class KernelUses:
    kernel: Any
    arguments: dict[str, Argument]
    extents: set[str] = field(default_factory=set)  # the length of an `arange`, or a side of a block
    steps: set[Signed] = field(default_factory=set)  # scale an index, or advance in a loop
    counts: set[Signed] = field(default_factory=set)  # decide how many turns a loop takes, or divide an index
    logarithms: set[str] = field(default_factory=set)  # are the exponent in `1 << LOG`

    @classmethod
    def of(cls, kernel: Any, arguments: Mapping[str, Any], constants: Collection[str]) -> "KernelUses":
        """Branches that the launch's `constants` rule out are passed over."""
        uses = cls(kernel, {name: Argument.of(given, name in constants) for name, given in arguments.items()})
        values = {
            name: _Value(each.constant, sizes=NONE if each.number is None else frozenset([(name, 1)]))
            for name, each in uses.arguments.items()
        }
        _Walk(uses).run(kernel, values)
        return uses


@dataclass(frozen=True)
class _Value(Described):
    sizes: frozenset[Signed] = NONE  # the arguments, if it is made of nothing else
    fixed: bool = True  # the same in every program, at every turn of a loop
    indexed: bool = False  # it holds a program's or a loop's index

    @property
    def factors(self) -> frozenset[str]:
        return frozenset(name for name, sign in self.sizes if sign > 0)


class _Walk(KernelWalk[_Value]):
    def __init__(self, uses: KernelUses) -> None:
        super().__init__()
        self._uses, self._loops = uses, 0

    def literal(self, value: Any) -> _Value:
        return _Value(value)

    def joined(self, values: Iterable[_Value]) -> _Value:
        parts = list(values)
        fixed = all(part.fixed for part in parts)
        sizes = NONE.union(*(part.sizes for part in parts)) if fixed else NONE
        return _Value(sizes=sizes, fixed=fixed, indexed=any(part.indexed for part in parts))

    def other(self, node: ast.expr, parts: list[_Value]) -> _Value:
        result = self.joined(parts)
        return _Value(fixed=result.fixed) if isinstance(node, ast.Compare | ast.BoolOp) else result

    def update(self, target: ast.expr, value: ast.expr) -> None:
        super().update(target, value)
        if self._loops and (step := _step(target, value)):
            self._uses.steps |= self.value(step).sizes
            self.assign(target, replace(self.value(target), fixed=False, sizes=NONE))

    def loop(self, loop: ast.For | ast.While) -> None:
        if isinstance(loop, ast.For):
            self._note_range(loop.iter)
            self.assign(loop.target, _Value(fixed=False, indexed=True))
        else:  # whatever such a loop adds to its variables decides when it ends
            added = [self.value(node.value) for node in loop.body if isinstance(node, ast.AugAssign)]
            self._uses.counts |= {(name, -sign) for each in added for name, sign in each.sizes}
        self._loops += 1
        for _ in range(2):  # the second turn sees what the first assigned
            self.branches([loop.body, []])
        self._loops -= 1

    def _note_range(self, call: ast.expr) -> None:
        given = [self.value(argument) for argument in getattr(call, "args", [])]
        hints = [self.value(k.value) for k in getattr(call, "keywords", []) if k.arg in _SCHEDULING]
        for each in (*given[2:3], *hints):
            self._uses.steps |= each.sizes
            self._uses.counts |= {(name, -sign) for name, sign in each.sizes}
        self._uses.counts |= self.joined(given[:2][-1:]).sizes

    def operation(self, node: ast.AST, op: ast.operator, left: _Value, right: _Value) -> _Value:
        result = self.joined([left, right])
        if isinstance(op, ast.LShift | ast.Pow):
            self._uses.logarithms |= right.factors
        if isinstance(op, ast.Mult | ast.LShift) and left.fixed != right.fixed and result.indexed:
            self._uses.steps |= left.sizes | right.sizes
        inverse = frozenset((name, -sign) for name, sign in right.sizes)
        if isinstance(op, ast.FloorDiv | ast.RShift):
            self._uses.counts |= inverse
        if isinstance(op, ast.FloorDiv | ast.Div | ast.RShift) and result.fixed:
            return replace(result, sizes=left.sizes - right.sizes | inverse)
        return result

    def builtin(self, call: ast.Call, name: str, args: list[_Value], keywords: dict[str, _Value]) -> _Value:
        args = [*args, *keywords.values()]
        first = self.joined(args[:1])
        if name == "program_id":
            return _Value(fixed=False, indexed=True)
        if name in ("arange", "zeros", "full"):
            self._uses.extents |= (self.joined(args) if name == "arange" else first).factors
            return _Value(fixed=False)
        if name in ("load", "gather") or name.startswith("atomic_"):
            return _Value(fixed=False)
        if name == "cdiv" and len(args) == 2:
            return self.operation(call, ast.FloorDiv(), *args)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            position = 4 if name == "make_block_ptr" else 3
            self._uses.extents |= keywords.get("block_shape", self.joined(args[position : position + 1])).factors
            return first
        if name == "advance":
            self._uses.steps |= self.joined(args[1:]).sizes
        if name == "where":
            return self.joined(args[1:])
        return args[0] if args and name in ("to", "cast", "multiple_of", "max_contiguous") else self.joined(args)


def _step(target: ast.expr, value: ast.expr) -> ast.expr | None:
    """The `step` in `x += step` or `x = x + step`."""
    match target, value:
        case ast.Name(name), ast.BinOp(ast.Name(own), ast.Add() | ast.Sub(), step) if own == name:
            return step
    return None
