"""Arithmetic and logic over parameters and dimensions. The text is parsed and walked; it never runs as code.

An expression works on whole columns of configs at once. Numbers are float64: exact up to 2^53, and no text can
make one grow without bound. `bind` gives the same answers for one config, some fifty times faster than NumPy.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from tuner.core.errors import TunerError, choices

MAX_CHARACTERS = 2000
MAX_DEPTH = 50


def _bitwise(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a.astype(np.int64), b.astype(np.int64))


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: lambda a, b: a * 2**b,
    ast.RShift: lambda a, b: a // 2**b,
    ast.BitAnd: _bitwise(operator.and_),
    ast.BitOr: _bitwise(operator.or_),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda a, b, *rest: reduce(np.minimum, (a, b, *rest)),
    "max": lambda a, b, *rest: reduce(np.maximum, (a, b, *rest)),
    "abs": lambda a: np.abs(a),
    "cdiv": lambda a, b: -(-a // b),
    "log2": lambda a: np.log2(a),
    "next_power_of_2": lambda a: 2 ** np.ceil(np.log2(np.maximum(a, 1))),
}
# For Python's floats. Where one of these raises, NumPy gives the answer.
_SCALAR: dict[type | str, Callable[..., Any]] = {
    **_OPERATORS,  # type: ignore[dict-item]
    ast.Pow: math.pow,
    ast.BitAnd: lambda a, b: float(int(a) & int(b)),
    ast.BitOr: lambda a, b: float(int(a) | int(b)),
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
    "min": min,
    "max": max,
    "abs": abs,
    "cdiv": _FUNCTIONS["cdiv"],
    "log2": math.log2,
    "next_power_of_2": lambda a: 2.0 ** math.ceil(math.log2(max(a, 1))),
}
_EQUALITY = (ast.Eq, ast.NotEq, ast.In, ast.NotIn, ast.Is, ast.IsNot)
_STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Name, ast.Load, ast.Tuple, ast.List)
_ALLOWED = (*_OPERATORS, *_EQUALITY, *_STRUCTURE, ast.And, ast.Or, ast.Not)

Bound = Callable[[Mapping[str, Any]], Any]


class Expression:
    def __init__(self, text: str, dotted: Collection[str] = ()) -> None:
        """`dotted` are the names with dots that it may use, such as `kernel.num_warps`."""
        self._dotted = dotted
        if not isinstance(text, str):
            raise TunerError(f"a rule or feature must be text, such as 'BLOCK >= N', not {text!r}")
        if len(text) > MAX_CHARACTERS:
            raise TunerError(f"{text[:40]!r}... is longer than {MAX_CHARACTERS} characters")
        self.text = " ".join(text.split())
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise TunerError(f"cannot parse {self.text!r}: {getattr(error, 'msg', error)}") from None
        self.names = frozenset(self._vet(self._tree, 0))

    def _vet(self, node: ast.AST, depth: int) -> set[str]:
        """Refuse what the language lacks, and return the names in use."""
        if depth > MAX_DEPTH:
            raise TunerError(f"{self.text[:40]!r}... nests deeper than {MAX_DEPTH} levels")
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name(id=name):
                return {name}
            case ast.Attribute() if ast.unparse(node) in self._dotted:
                return {ast.unparse(node)}
            case ast.Constant(value=bool() | int() | float() | str() | None):
                return set()
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                if name not in _FUNCTIONS:
                    raise TunerError(f"{self.text!r} calls unknown function {name}; {choices(name, _FUNCTIONS)}")
                children = list(node.args)
            case _ if not isinstance(node, _ALLOWED):
                raise TunerError(
                    f"{self.text!r} may hold only names, numbers, strings, arithmetic, comparisons, "
                    f"and, or, not, and {', '.join(_FUNCTIONS)}; found {ast.unparse(node) or type(node).__name__}"
                )
        return set().union(*(self._vet(child, depth + 1) for child in children))

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for scalars, or for columns of equal length."""
        for name in sorted(self.names - values.keys()):
            raise TunerError(f"{self.text!r} uses unknown name {name}; {choices(name, values)}")
        try:
            with np.errstate(all="ignore"):
                return _walk(self._tree, values)
        except (TypeError, ValueError, OverflowError) as error:
            raise TunerError(f"cannot evaluate {self.text!r}: {error}") from None

    def holds(self, values: Mapping[str, Any]) -> Any:
        return _truth(self.evaluate(values))

    def text_with(self, known: Mapping[str, Any]) -> str:
        """The text with these names' values in their place."""

        class Substitute(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return ast.parse(repr(known[node.id]), mode="eval").body if node.id in known else node

        return ast.unparse(Substitute().visit(ast.parse(self.text, mode="eval")))

    def bind(self, known: Mapping[str, Any]) -> Any:
        """The value if `known` decides it. Else a function of the other names' values, as `as_floats` gives them.

        Only `evaluate` is sure to report a mistake in the text.
        """
        if not callable(fast := _fold(self._tree, known)):
            return fast

        def value(others: Mapping[str, Any]) -> Any:
            try:
                return fast(others)
            except (ArithmeticError, KeyError, TypeError, ValueError):
                return self.evaluate({**others, **known})

        return value


def as_floats(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(value) if type(value) is int else value for name, value in values.items()}


def _truth(value: Any) -> Any:
    return np.asarray(value).astype(bool)


def _number(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind == "U":
        raise TypeError("it does arithmetic on text")
    return array.astype(np.float64, copy=False)  # None becomes NaN, which fails every ordering


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if not isinstance(op, _EQUALITY):
        return _OPERATORS[type(op)](_number(left), _number(right))
    if isinstance(op, ast.In | ast.NotIn) != isinstance(right, tuple):
        raise TypeError("`in` takes a list of values, and nothing else does")
    found = reduce(np.logical_or, (left == item for item in (right if isinstance(right, tuple) else (right,))), False)
    return np.logical_not(found) if isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot) else found


def _walk(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return values[node.id]
        case ast.Attribute():
            return values[ast.unparse(node)]
        case ast.Tuple() | ast.List():
            return tuple(_walk(item, values) for item in node.elts)
        case ast.UnaryOp(op=ast.Not()):
            return ~_truth(_walk(node.operand, values))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](_number(_walk(node.operand, values)))
        case ast.BinOp():
            return _OPERATORS[type(node.op)](_number(_walk(node.left, values)), _number(_walk(node.right, values)))
        case ast.BoolOp():
            combine = np.logical_and if isinstance(node.op, ast.And) else np.logical_or
            return reduce(combine, (_truth(_walk(item, values)) for item in node.values))
        case ast.Compare():
            terms = [_walk(term, values) for term in (node.left, *node.comparators)]
            return reduce(np.logical_and, map(_compare, node.ops, terms, terms[1:]))
        case ast.IfExp():
            return np.where(_truth(_walk(node.test, values)), _walk(node.body, values), _walk(node.orelse, values))
        case ast.Call(func=ast.Name(id=name)):
            return _FUNCTIONS[name](*(_number(_walk(item, values)) for item in node.args))
    raise AssertionError(f"{type(node).__name__} passed the vetting")


def _fold(node: ast.expr, known: Mapping[str, Any]) -> Any:
    """The node's value if `known` decides it, and else a function of the other names."""
    match node:
        case ast.Constant() | ast.Name() if isinstance(node, ast.Constant) or node.id in known:
            value = _walk(node, known)
            return float(value) if type(value) is int else value
        case ast.Name():
            return operator.itemgetter(node.id)
        case ast.Tuple() | ast.List():
            return _apply(lambda *items: items, [_fold(item, known) for item in node.elts])
        case ast.UnaryOp():
            return _apply(_SCALAR[type(node.op)], [_fold(node.operand, known)])
        case ast.BinOp():
            return _apply(_SCALAR[type(node.op)], [_fold(node.left, known), _fold(node.right, known)])
        case ast.BoolOp():
            return _connect(isinstance(node.op, ast.Or), [_fold(item, known) for item in node.values])
        case ast.Compare():
            pairs = pairwise(_fold(term, known) for term in (node.left, *node.comparators))
            return _connect(False, [_apply(_SCALAR[type(op)], pair) for op, pair in zip(node.ops, pairs, strict=True)])
        case ast.IfExp():
            test, *sides = (_fold(part, known) for part in (node.test, node.body, node.orelse))
            then, otherwise = map(_function, sides)
            return (lambda v: then(v) if test(v) else otherwise(v)) if callable(test) else sides[not test]
        case ast.Call(func=ast.Name(id=name)):
            return _apply(_SCALAR[name], [_fold(item, known) for item in node.args])
    raise AssertionError(f"{type(node).__name__} passed the vetting")


def _function(folded: Any) -> Bound:
    return folded if callable(folded) else lambda v: folded


def _apply(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if not any(map(callable, operands)):
        with suppress(ArithmeticError, TypeError, ValueError):
            return function(*operands)
    match operands:
        case [a, b] if callable(a):
            return (lambda v: function(a(v), b(v))) if callable(b) else lambda v: function(a(v), b)
        case [a, b] if callable(b):
            return lambda v: function(a, b(v))
    parts = list(map(_function, operands))
    return lambda v: function(*[part(v) for part in parts])


def _connect(is_or: bool, operands: Sequence[Any]) -> Any:
    """`or` or `and`, which here give a boolean."""
    if any(bool(operand) is is_or for operand in operands if not callable(operand)):
        return is_or
    parts = list(filter(callable, operands))

    def connected(values: Mapping[str, Any]) -> bool:
        for part in parts:
            if bool(part(values)) is is_or:
                return is_or
        return not is_or

    return connected if parts else not is_or
