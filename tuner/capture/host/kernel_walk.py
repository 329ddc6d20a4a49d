"""Follows a Triton kernel's source in order, with a description in place of each value."""

import ast
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

from tuner.capture.kernel_text import KernelText, is_shared
from tuner.capture.site import Untunable

UNKNOWN: Any = object()
NONE: frozenset[Any] = frozenset()
_MAX_DEPTH = 8
_MAX_STATEMENTS = 20_000  # each loop is followed twice, so deep nests would take minutes


@dataclass(frozen=True)
class Described:
    constant: Any = UNKNOWN
    items: tuple[Any, ...] = ()  # of a tuple


V = TypeVar("V", bound=Described)


class KernelWalk(ABC, Generic[V]):
    """It goes into the user's functions that the kernel calls, and passes over branches that constants rule out."""

    def __init__(self) -> None:
        self.values: dict[str, V] = {}
        self._kernels: list[Any] = []
        self._returned: V | None = None
        self._statements = 0

    @abstractmethod
    def literal(self, value: Any) -> V: ...

    @abstractmethod
    def joined(self, values: Iterable[V]) -> V:
        """Describes a value that is made of these."""

    @abstractmethod
    def operation(self, node: ast.AST, op: ast.operator, left: V, right: V) -> V: ...

    @abstractmethod
    def builtin(self, call: ast.Call, name: str, args: list[V], keywords: dict[str, V]) -> V:
        """The `args` of a method begin with its owner."""

    @abstractmethod
    def loop(self, loop: ast.For | ast.While) -> None: ...

    def other(self, node: ast.expr, parts: list[V]) -> V:
        """A comparison, a subscript, an attribute or the like, and the values of the expressions in it."""
        return self.joined(parts)

    def tested(self, test: ast.expr) -> V:
        return self.value(test)

    def run(self, kernel: Any, values: dict[str, V]) -> V:
        outer = self.values, self._returned
        self.values, self._returned = values, None
        self._kernels.append(kernel)
        self.block(_body(KernelText.source_of(kernel)[0]))
        self._kernels.pop()
        result, (self.values, self._returned) = self._returned, outer
        return result or self.joined([])

    def block(self, statements: list[ast.stmt]) -> None:
        self._statements += len(statements)
        if self._statements > _MAX_STATEMENTS:
            raise Untunable("a kernel's loops are nested too deeply to follow")
        for statement in statements:
            match statement:
                case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self.update(target, value)
                case ast.AugAssign(target, op, value):
                    self.update(target, ast.BinOp(target, op, value))
                case ast.If(test, body, orelse):
                    known = self.tested(test).constant
                    self.branches([body, orelse] if known is UNKNOWN else [body if known else orelse])
                case ast.For() | ast.While():
                    self.loop(statement)
                case ast.Return(ast.expr() as value):
                    result = self.value(value)
                    self._returned = self.either(self._returned or result, result)
                case ast.With(body=body):
                    self.block(body)
                case ast.Expr(value):
                    self.value(value)

    def update(self, target: ast.expr, value: ast.expr) -> None:
        self.assign(target, self.value(value))

    def assign(self, target: ast.expr, value: V) -> None:
        if isinstance(target, ast.Name):
            self.values[target.id] = value
        parts = getattr(target, "elts", [])
        for position, part in enumerate(parts):
            self.assign(part, value.items[position] if len(value.items) == len(parts) else value)

    def branches(self, blocks: list[list[ast.stmt]]) -> None:
        before, after = self.values, dict[str, V]()
        for block in blocks:
            self.values = dict(before)
            self.block(block)
            after |= {name: self.either(after.get(name, value), value) for name, value in self.values.items()}
        self.values = after

    def either(self, one: V, other: V) -> V:
        if one is other or one == other:
            return one
        items = tuple(map(self.either, one.items, other.items)) if len(one.items) == len(other.items) else ()
        return replace(self.joined([one, other]), items=items)

    def value(self, node: ast.expr) -> V:
        match node:
            case ast.Constant(value):
                return self.literal(value)
            case ast.Name(name):
                return self.values.get(name) or self.joined([])
            case ast.BinOp(left, op, right):
                return self.operation(node, op, self.value(left), self.value(right))
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse):
                if (known := self.tested(test).constant) is UNKNOWN:
                    return self.either(self.value(body), self.value(orelse))
                return self.value(body if known else orelse)
            case ast.Tuple(elements) | ast.List(elements):
                items = tuple(map(self.value, elements))
                return replace(self.joined(items), items=items)
        parts = [self.value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        result = self.other(node, parts)
        if isinstance(node, ast.Compare | ast.BoolOp | ast.UnaryOp):
            return replace(result, constant=self._folded(node, parts))
        return result

    def _folded(self, node: ast.expr, parts: list[V]) -> Any:
        """An expression's value, if constants decide it."""
        known = [part.constant for part in parts if part.constant is not UNKNOWN]
        if isinstance(node, ast.BoolOp):
            deciding = isinstance(node.op, ast.Or)
            return deciding if deciding in map(bool, known) else not deciding if len(known) == len(parts) else UNKNOWN
        if len(known) == len(parts):
            with suppress(Exception):
                return eval(_with_operands(node), {"operands": known})
        return UNKNOWN

    def _call(self, call: ast.Call) -> V:
        args = [self.value(argument) for argument in call.args]
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in call.keywords}
        if (helper := self._helper(call.func)) and len(self._kernels) <= _MAX_DEPTH:
            parameters = inspect.signature(helper.fn).parameters
            values = {name: self.literal(each.default) for name, each in parameters.items()}
            return self.run(helper, values | dict(zip(parameters, args, strict=False)) | keywords)
        if isinstance(call.func, ast.Attribute) and self._global(call.func.value) is None:
            args = [self.value(call.func.value), *args]
        return self.builtin(call, getattr(call.func, "attr", None) or getattr(call.func, "id", ""), args, keywords)

    def _helper(self, callee: ast.expr) -> Any:
        """The user's Triton function that this names, if any."""
        found = self._global(callee)
        function = getattr(found, "fn", None)
        return found if inspect.isfunction(function) and not is_shared(function.__module__) else None

    def _global(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value), node.attr, None)
        if not isinstance(node, ast.Name) or node.id in self.values:
            return None
        function = self._kernels[-1].fn
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return cells[node.id].cell_contents if node.id in cells else function.__globals__.get(node.id)


@lru_cache(maxsize=256)
def _body(text: str) -> list[ast.stmt]:
    """The same nodes each time, since they name loops and indices."""
    definition: Any = ast.parse(text).body[0]
    return list(definition.body)


def _with_operands(node: Any) -> str:
    """The text of a comparison or a unary operation, on the items of `operands`."""
    first, *others = (ast.Name(f"operands[{n}]") for n in range(1 + len(getattr(node, "ops", ()))))
    return ast.unparse(ast.Compare(first, node.ops, [*others]) if others else ast.UnaryOp(node.op, first))
