"""Where host code lets a tile meet the values in its tensors. The gate sees only the recorded values.

A tile may size new buffers, and their partial results may be merged. Any other use on a tensor counts against it.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tuner.capture.host.definition import Definition, is_measure, label_of, own_nodes
from tuner.capture.host.kernel_uses import Storage, storage_of
from tuner.core import syntax

Follows = Callable[[ast.AST], bool]  # whether an expression changes with the tile
Held = str | ast.AST  # a label, or the call of a helper
Partial = Mapping[Storage | None, frozenset[str]]  # the storages that hold its partial results, with their kinds

_READERS = ("item", "tolist", "equal", "allclose", "nonzero", "unique", "masked_select")
_CHANGING = ("random.", "np.random.", "numpy.random.", "time.")
_MAKERS = ("arange", "linspace", "tensor", "eye", "ones", "zeros", "full")
_ALLOCATIONS = {f"{new}{name}" for new in ("", "new_") for name in ("empty", "zeros", "ones", "full", "empty_strided")}
_VIEWS = {"view", "reshape", "narrow", "flatten", "unflatten", "squeeze", "unsqueeze", "t", "transpose", "permute"}
# With the kinds of partial results that each can merge.
_MERGES: dict[str, tuple[str, ...]] = {"sum": ("sum",), "mean": ("sum",), "logsumexp": ()}
_MERGES |= dict.fromkeys(["max", "amax", "argmax"], ("max",))
_MERGES |= dict.fromkeys(["min", "amin", "argmin", "all"], ("min",))
_MERGES |= dict.fromkeys(["any", "gather", "take_along_dim"], ("sum", "max", "min"))
# These leave one partial result for each tile.
_KEEPS = {"to", "float", "double", "long", "contiguous", "clone", "cumsum", "cat", "pad", "zero_", "fill_"}
_KEEPS |= {"empty_like", "zeros_like", *_VIEWS, *_ALLOCATIONS}


class DataUses:
    """Is told what one call of a function assigns, tests and launches."""

    def __init__(self, definition: Definition, scope: dict[str, Any]) -> None:
        self._definition = definition
        self._executed: dict[ast.AST, None] = {}
        self._operators: set[ast.AST] = set()  # the calls that may compute on tensors
        self._tensors: dict[Held, set[Storage]] = defaultdict(set)
        # Variables that may differ between calls of one shape: at first those outside that the function changes.
        declared = (node for node in definition.nodes if isinstance(node, ast.Global | ast.Nonlocal))
        self._varying = {name for node in declared for name in node.names}
        changed = syntax.changed_names(definition.tree) - definition.locals
        self._varying |= {name for name in changed if not isinstance(scope.get(name), ModuleType)}
        self.decided: set[ast.AST] = set()  # the branches that data decides

    def holds(self, label: Held, value: Any, varies: bool = False) -> None:
        if isinstance(value, Tensor):
            is_plain = type(value) is Tensor and value.layout is torch.strided
            self._tensors[label].update([storage_of(value)] if is_plain else [])
        elif varies:
            self._varying.add(str(label))

    def executed(self, node: Any) -> None:
        """A call, a `return`, an assignment, or one side of a conditional expression."""
        self._executed[node] = None

    def calls(self, call: ast.Call, callee: Any) -> None:
        """A call that is no launch, and that is not followed."""
        owner = getattr(callee, "__self__", None)
        module = getattr(callee, "__module__", None) or type(owner).__module__
        if isinstance(owner, Tensor) or not (isinstance(callee, type) or module.startswith(("builtins", "triton"))):
            self._operators.add(call)

    def may_change(self, test: ast.expr, value: Any) -> bool:
        """Whether a test may come out otherwise in a later call."""
        return isinstance(value, Tensor) or self._is_read_back(test)

    def decides(self, expression: ast.AST) -> bool:
        """Whether the values in tensors bear on an expression, or on which statements have run."""
        return bool(self.decided) or self._is_read_back(expression)

    def waits(self, statement: Any) -> bool:
        """Whether an assignment or a test makes the host wait for a tensor's value."""
        if test := getattr(statement, "test", None):
            return self._is_tensor(test) or self._is_read_back(test)
        return self._is_read_back(getattr(statement, "value", None) or ast.Pass())

    def varies(self, node: ast.AST) -> bool:
        """Whether this node itself gives a Python value from a tensor, a counter or a generator."""
        match node:
            case ast.Name(name):
                return name in self._varying
            case ast.Call(ast.Name("int" | "float" | "bool"), [argument]):
                return self._is_tensor(argument)
            case ast.UnaryOp(ast.Not()) | ast.BoolOp():
                return any(map(self._has_values, ast.iter_child_nodes(node)))
            case ast.Call(ast.Name("next"), [argument]):
                return bool(label_of(argument))
            case ast.Call(ast.Attribute(_, method) as callee):
                return method in _READERS or (label_of(callee) or "").startswith(_CHANGING)
        return False

    def _has_values(self, node: ast.AST) -> bool:
        """Whether it is a tensor, and no question about one such as `x is None` or `x.is_contiguous()`."""
        if isinstance(node, ast.Call):
            return _name(node) in _MERGES and self._is_tensor(node)
        if isinstance(node, ast.Compare | ast.Subscript | ast.BinOp) and not _is_identity(node):
            return any(map(self._has_values, ast.iter_child_nodes(node)))
        return label_of(node) in self._tensors

    def _is_read_back(self, expression: Any) -> bool:
        return any(map(self.varies, ast.walk(expression)))

    def _is_tensor(self, node: ast.AST, labels: Collection[Held] | None = None) -> bool:
        """Whether it uses a tensor for more than its sizes, dtype or device. With `labels`, one of those, unmerged."""
        if (label := label_of(node)) or node in self._tensors:
            return (label.removesuffix(".T") if label else node) in (self._tensors if labels is None else labels)
        if is_measure(node) or isinstance(node, ast.Lambda) or (labels is not None and _name(node) in _MERGES):
            return False
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            makes = labels is None and label_of(node.func.value) == "torch" and node.func.attr in _MAKERS
            return makes or any(self._is_tensor(each, labels) for each in (node.func.value, *node.args))
        return any(self._is_tensor(child, labels) for child in ast.iter_child_nodes(node))

    def objection(self, follows: Follows, partial: Partial) -> str | None:
        """Why another tile may be wrong on other data."""
        unmerged = self._unmerged(partial)
        for node in own_nodes(self._definition.tree.body):
            if self._meets_data(node, follows, unmerged):
                return f"it acts on a tensor's values, in {ast.unparse(node):.80}"
            if unmerged and self._alters(node, unmerged):
                return f"its partial results are not simply merged, in {ast.unparse(node):.80}"
        return None

    def _meets_data(self, node: ast.AST, follows: Follows, unmerged: Collection[Held]) -> bool:
        def any_follows(parts: Iterable[ast.AST]) -> bool:
            numbers = (n for part in parts for n in _flattened(part) if not self._is_tensor(n))
            return any(follows(each) for each in numbers if getattr(each, "attr", None) not in ("dtype", "device"))

        match node:
            case ast.Call(callee, args, keywords) if node in self._operators and self._is_tensor(node):
                sizes = _name(node) in {*_ALLOCATIONS, "pad"} or (
                    _name(node) in _VIEWS and self._is_tensor(callee, unmerged)
                )
                return not sizes and any_follows([*args, *(each.value for each in keywords)])
            case ast.Subscript(owner, index) if self._is_tensor(owner):
                return not follows(owner) and any_follows([index])
            case ast.BinOp() | ast.Compare() | ast.AugAssign() if self._is_tensor(node):
                return any_follows(each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        parts = list(_combined(node))
        return any(self._is_read_back(each) and not follows(each) for each in parts) and any_follows(parts)

    def _unmerged(self, partial: Partial) -> dict[Held, frozenset[str]]:
        """The kinds of the variables with those storages, and of what is computed from them without a merge."""
        found = {label: partial[each] for label, own in self._tensors.items() for each in own if each in partial}
        names = {self._definition.nodes[number]: names for number, names in self._definition.bindings.items()}
        for node in self._executed:
            if node in names and (value := getattr(node, "value", None)) and self._is_tensor(value, found):
                found |= dict.fromkeys(self._tensors.keys() & names[node], self._kinds(value, found))
        return found

    def _kinds(self, node: ast.AST, unmerged: Mapping[Held, frozenset[str]]) -> frozenset[str]:
        return frozenset().union(*(kinds for label, kinds in unmerged.items() if self._is_tensor(node, [label])))

    def _alters(self, node: ast.AST, unmerged: Mapping[Held, frozenset[str]]) -> bool:
        """Whether it does more to partial results than merge them by their own kind of reduction."""
        if isinstance(node, ast.Compare):
            return not _is_identity(node) and self._is_tensor(node, unmerged)
        if not isinstance(node, ast.Call) or node not in self._operators or _name(node) in _KEEPS or is_measure(node):
            return False
        operands = ast.Tuple([getattr(node.func, "value", node.func), *node.args])
        if not self._is_tensor(operands, unmerged):
            return False
        kinds = self._kinds(operands, unmerged)
        if len(kinds) != 1:  # a softmax's are rescaled first
            return _name(node) not in {*_MERGES, "exp", "exp2", "log", "softmax"}
        return not (kinds.issubset(_MERGES.get(_name(node), ())) or (_name(node) in ("exp", "exp2") and "max" in kinds))

    def skipped(self) -> dict[str, str]:
        """The labels in the code that did not run, if data may have decided that."""
        definition, own = self._definition, list(own_nodes(self._definition.tree.body))
        loops = {
            n: getattr(n, "iter", None) or getattr(n, "test", n) for n in own if isinstance(n, ast.For | ast.While)
        }
        decided = [*self.decided, *(n for n, end in loops.items() if self._is_tensor(end) or self._is_read_back(end))]
        inside = set(syntax.nodes(decided))
        inside.update(own if any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in inside) else ())
        assignments = (definition.nodes[number] for number in definition.bindings if number)
        calls = (node.value for node in own if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
        returns = (node for node in own if isinstance(node, ast.Return))
        sides = (side for node in self.decided if isinstance(node, ast.IfExp) for side in (node.body, node.orelse))
        steps = (*assignments, *definition.launches, *calls, *returns, *sides)
        skipped = syntax.nodes([node for node in steps if node in inside and node not in self._executed])
        labels = filter(None, (getattr(node, "id", None) or label_of(node) for node in skipped))
        return dict.fromkeys(labels, "a branch that only other data takes uses it too")


def _name(node: ast.AST) -> str:
    """That of the function or the method that a call calls."""
    callee = getattr(node, "func", None)
    return getattr(callee, "attr", "") or getattr(callee, "id", "")


def _is_identity(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)


def _flattened(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Tuple | ast.List):
        yield from (inner for each in node.elts for inner in _flattened(each))
    else:
        yield node


def _combined(node: ast.AST) -> Iterator[ast.expr]:
    """The operands of a product, a remainder, a quotient that is rounded down, a comparison or a limit."""
    match node:
        case ast.BinOp(left, ast.Mult() | ast.Mod() | ast.BitAnd(), right):
            yield from (left, right)
        case ast.BinOp(left, ast.FloorDiv(), right) if not isinstance(left, ast.BinOp | ast.UnaryOp):
            yield from (left, right)
        case ast.Compare(left, _, others):
            yield from (left, *others)
        case ast.Call(ast.Name("min" | "max" | "divmod"), args):
            yield from args
