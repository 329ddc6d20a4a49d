"""Which arguments a kernel's text stores to and loads from. It is a guess from the syntax alone."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence

_STORES = ("store", "scatter")
_LOADS = ("load", "gather", "atomic_")


def argument_of(label: str) -> str:
    """The argument that a tensor is, or is a member of: `pair` for `pair[0]`."""
    return label.partition("[")[0]


def stored_and_loaded(text: str, *helpers: str) -> tuple[set[str], set[str]]:
    """`helpers` are the functions that it may pass its pointers to."""
    kernel, *others = (node for each in (text, *helpers) for node in ast.parse(each).body)
    functions = [node for node in others if isinstance(node, ast.FunctionDef)]
    return _reached(kernel, _STORES, functions), _reached(kernel, _LOADS, functions)


def _reached(function: ast.AST, verbs: tuple[str, ...], helpers: Sequence[ast.FunctionDef]) -> set[str]:
    sources: dict[str, set[str]] = defaultdict(set)  # the names that each variable is made from
    found: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _addresses(target):
                    sources[name].update(_addresses(node.value))
        elif isinstance(node, ast.Call):
            found.update(name for pointer in _pointers(node, verbs, helpers) for name in _addresses(pointer))
    while more := {source for name in found for source in sources[name]} - found:
        found |= more
    return found


def _pointers(call: ast.Call, verbs: tuple[str, ...], helpers: Sequence[ast.FunctionDef]) -> Iterator[ast.AST]:
    keywords = [(keyword.arg, keyword.value) for keyword in call.keywords]
    if _verb(call).startswith(verbs):
        yield from (call.func, *call.args[:1], *(value for name, value in keywords if name == "pointer"))
    called = call.func.id if isinstance(call.func, ast.Name) else _verb(call)
    for helper in helpers:
        if helper.name == called:
            inside = _reached(helper, verbs, [other for other in helpers if other is not helper])
            given = [*zip((parameter.arg for parameter in helper.args.args), call.args, strict=False), *keywords]
            yield from (value for name, value in given if name in inside)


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
