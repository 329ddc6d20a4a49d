"""Finds a tile that is written twice, as in `kernel[(cdiv(n, 1024),)](x, n, BLOCK=1024)`."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.capture.host.definition import Definition, division_of, own_nodes, targets_of
from tuner.core import syntax

_MAX_DEPTH = 3  # of the variables through which a grid is followed


@dataclass(frozen=True)
class GridLiteral:
    """A number that a launch's grid divides by, and that the launch also passes."""

    keywords: list[str]  # those that it may stand for
    division: ast.AST
    offsets: dict[ast.expr, int]  # where it is written: 0 for the number itself, and -1 for the 1023 in `n + 1023`


def grid_literals(definition: Definition, launch: ast.Call) -> Iterator[GridLiteral]:
    """Several equal divisors go with the keywords of their value in order. The gate refuses a wrong pair."""
    passed = {each.arg: size for each in launch.keywords if each.arg and (size := _size(each.value))}
    divisions = [(node, *parts) for node in _grid_nodes(definition, launch) if (parts := division_of(node))]
    for size in dict.fromkeys(passed.values()):
        keywords = [keyword for keyword, value in passed.items() if value == size]
        own = [each for each in divisions if _size(each[2]) == size]
        for position, (division, dividend, divisor) in enumerate(own):
            sums = (n for n in ast.walk(dividend) if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Add))
            offsets = {n.right: _size(n.right) - size for n in sums if _size(n.right) in (size, size - 1)}
            paired = [keywords[position]] if 1 < len(own) <= len(keywords) else keywords
            yield GridLiteral(paired, division, {divisor: 0, **offsets})


def _size(node: ast.AST) -> int:
    """A literal's value if it may be a tile, and else 0."""
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int and node.value > 2 else 0


def _grid_nodes(definition: Definition, launch: ast.Call) -> list[ast.AST]:
    """Those of the grid, and of what is assigned to the variables in it."""
    assignments = [node for node in own_nodes(definition.tree.body) if isinstance(node, ast.Assign | ast.AnnAssign)]
    nodes = list(syntax.nodes(getattr(launch.func, "slice", None)))
    for _ in range(_MAX_DEPTH):
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        values = [each.value for each in assignments if not names.isdisjoint(syntax.names(targets_of(each)))]
        nodes = list(dict.fromkeys([*nodes, *syntax.nodes(values)]))
    return nodes
