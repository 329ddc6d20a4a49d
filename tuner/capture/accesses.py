"""Which arguments a kernel's own text stores to and loads from. It is a guess, which decides only what to probe."""

import ast
from collections import defaultdict
from collections.abc import Iterator

_STORES = ("store", "scatter")
_LOADS = ("load", "gather", "atomic_")


def stored_and_loaded(text: str) -> tuple[set[str], set[str]]:
    nodes = list(ast.walk(ast.parse(text)))
    sources: dict[str, set[str]] = defaultdict(set)  # the names that each variable is made from
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _addresses(target):
                    sources[name].update(_addresses(node.value))

    def reached_by(verbs: tuple[str, ...]) -> set[str]:
        found: set[str] = set()
        for call in nodes:
            if isinstance(call, ast.Call) and _verb(call).startswith(verbs):
                pointers = [call.func, *call.args[:1], *(k.value for k in call.keywords if k.arg == "pointer")]
                found.update(name for pointer in pointers for name in _addresses(pointer))
        while more := {source for name in found for source in sources[name]} - found:
            found |= more
        return found

    return reached_by(_STORES), reached_by(_LOADS)


def _verb(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _addresses(node: ast.AST) -> Iterator[str]:
    """The names in an expression that may give it an address. A loaded value and a dtype have none."""
    loaded = isinstance(node, ast.Call) and _verb(node).startswith(_LOADS)
    if isinstance(node, ast.Name):
        yield node.id
    elif not loaded and not (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        for child in ast.iter_child_nodes(node):
            yield from _addresses(child)
