"""Which parameters of a kernel only feed Triton's random number generator: its seeds, and offsets into their streams.

A program may change those at every step. They bear on no address, mask or loop, except through the random numbers.
"""

import ast
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any

from tuner.capture.kernel_globals import function_of
from tuner.capture.kernel_text import KernelText
from tuner.core import syntax

_GENERATOR = "triton.language.random"
_DRAWS = frozenset(["rand", "randn", "randint", "rand4x", "randn4x", "randint4x", "philox"])
_MAX_DEPTH = 8  # of helpers that call helpers


@lru_cache(maxsize=256)  # a helper may be called many times, and by itself
def seeds_of(kernel: Any, depth: int = _MAX_DEPTH) -> frozenset[str]:
    """`kernel` is a Triton function, with no autotuner or heuristic around it."""
    if not _may_draw(kernel, depth):
        return frozenset()
    body = list(syntax.nodes(ast.parse(KernelText.source_of(kernel)[0])))
    calls = (node for node in body if isinstance(node, ast.Call))
    drawn = {name for call in calls for value in _seed_arguments(call, kernel, depth) for name in _operands(value)}
    reads = [node for node in body if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    assigned_to = dict(pair for node in body for pair in _assigned_to(node))
    # Every variable is a seed until one of its reads is seen to go anywhere else.
    seeds = {read.id for read in reads}
    while others := {r.id for r in reads if r.id in seeds and r not in drawn and assigned_to.get(r) not in seeds}:
        seeds -= others
    return frozenset(seeds.intersection(kernel.arg_names))


def _may_draw(kernel: Any, depth: int) -> bool:
    """Found without parsing, which would slow the first launch of every kernel."""
    names, scope = kernel.fn.__code__.co_names, kernel.fn.__globals__
    modules = [vars(scope[name]) for name in names if isinstance(scope.get(name), ModuleType)]
    scopes = [scope, *(each for each in modules if each["__name__"].partition(".")[0] != "triton")]
    helpers = (each[name] for each in scopes for name in names if _is_kernel(each.get(name)))
    return depth > 0 and (not _DRAWS.isdisjoint(names) or any(_may_draw(each, depth - 1) for each in helpers))


def _is_kernel(value: Any) -> bool:
    return function_of(value) is not None and "arg_names" in vars(value)


def _seed_arguments(call: ast.Call, kernel: Any, depth: int) -> list[ast.expr]:
    """The arguments of a call to the generator, or those of a helper's that are its seeds."""
    name, code = syntax.dotted_name(call.func), kernel.fn.__code__
    is_global = {*code.co_varnames, *code.co_freevars}.isdisjoint(name[:1])
    callee: Any = syntax.lookup(name, kernel.fn.__globals__) if is_global else None
    if not _is_kernel(callee) or any(isinstance(value, ast.Starred) for value in call.args):
        return []
    given = dict(zip(callee.arg_names, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    seeds = callee.arg_names if callee.fn.__module__ == _GENERATOR else seeds_of(callee, depth - 1)
    return [value for name, value in given.items() if name in seeds]


def _assigned_to(statement: ast.AST) -> Iterator[tuple[ast.Name, str]]:
    """Each read that becomes part of a variable, with that variable's name."""
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
            yield from ((read, name) for read in _operands(value))
        case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield from ((read, name) for read in _operands(value))


def _operands(value: ast.expr) -> list[ast.Name]:
    """The reads that arithmetic, broadcasting and casts make this value of. The address of a load is not one."""
    match value:
        case ast.Name():
            return [value]
        case ast.BinOp(left, _, right):
            return _operands(left) + _operands(right)
        case ast.Call(ast.Attribute(_, "cast"), [inner, _]):
            return _operands(inner)
        case ast.UnaryOp(_, inner) | ast.Subscript(inner) | ast.Call(ast.Attribute(inner, "to")):
            return _operands(inner)
    return []
