"""Where host code lets the values in its tensors meet a variable. The gate sees only the recorded values."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from tuner.capture.host.definition import Definition, is_measure, label_of, operands_of, own_nodes
from tuner.core import syntax

_READERS = ("item", "tolist", "equal", "allclose")
_LIMITS = ("min", "max", "minimum", "maximum", "clamp", "clamp_", "clamp_max", "clamp_min", "clip", "remainder")


class DataUses:
    """Is told what one call of a function assigns, tests and launches."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._executed: set[ast.AST] = set()
        self._tensors: set[str] = set()  # by label
        # Variables that may differ between calls of one shape: at first those outside that the function sets.
        declared = (node for node in definition.nodes if isinstance(node, ast.Global | ast.Nonlocal))
        self._varying = {name for node in declared for name in node.names}
        self._branches_on_data = False

    def holds(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._tensors.add(label)

    def executed(self, node: Any, names: Iterable[str] = ()) -> None:
        """A call, a `return`, or a statement that assigned to these names."""
        self._executed.add(node)
        if names and not isinstance(node, ast.FunctionDef) and self._is_read_back(getattr(node, "value", node)):
            self._varying.update(names)

    def tested(self, test: ast.expr, value: Any) -> None:
        self._branches_on_data |= isinstance(value, Tensor) or self._is_read_back(test)

    def decides(self, expression: ast.AST) -> bool:
        """Whether the values in tensors bear on an expression, or on which statements have run."""
        return self._branches_on_data or self._is_read_back(expression)

    def waits(self, statement: Any) -> bool:
        """Whether an assignment or a test makes the host wait for a tensor's value."""
        if test := getattr(statement, "test", None):
            return self._is_tensor(test) or self._is_read_back(test)
        return self._is_read_back(getattr(statement, "value", None) or ast.Pass())

    def _is_read_back(self, expression: Any) -> bool:
        """Whether it holds a Python value that came from a tensor."""
        for node in ast.walk(expression):
            match node:
                case ast.Name(name) if name in self._varying:
                    return True
                case ast.Call(ast.Attribute(_, method)) if method in _READERS:
                    return True
                case ast.Call(ast.Name("int" | "float" | "bool"), [argument]) if self._is_tensor(argument):
                    return True
        return False

    def _is_tensor(self, node: ast.AST) -> bool:
        """Whether it uses a tensor for more than its sizes, dtype or device."""
        if label := label_of(node):
            return label in self._tensors
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return not is_measure(node) and any(map(self._is_tensor, [node.func.value, *node.args]))
        return not is_measure(node) and any(map(self._is_tensor, ast.iter_child_nodes(node)))

    def reasons(self, follows: Callable[[ast.AST], bool]) -> dict[str, str]:
        """By label, why another value may be wrong on other data. `follows` tells the data that changes with it."""
        found = dict.fromkeys(self._skipped(), "a branch that only other data takes uses it too")
        for node in own_nodes(self._definition.tree.body):
            parts = list(_combined(node))
            for data in parts:
                if (self._is_tensor(data) or self._is_read_back(data)) and not follows(data):
                    labels = (label for part in parts if part is not data for label in operands_of(part))
                    found |= dict.fromkeys(labels, f"it scales or limits values, in {ast.unparse(node):.80}")
        return found

    def _skipped(self) -> set[str]:
        """The labels in the assignments, calls and returns that did not run, if data may have decided that."""
        definition, own = self._definition, list(own_nodes(self._definition.tree.body))
        loops = (getattr(n, "iter", None) or getattr(n, "test", n) for n in own if isinstance(n, ast.For | ast.While))
        if not self._branches_on_data and not any(self._is_tensor(each) or self._is_read_back(each) for each in loops):
            return set()
        assignments = (definition.nodes[number] for number in definition.bindings if number)
        calls = (node.value for node in own if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
        returns = (node for node in own if isinstance(node, ast.Return))
        steps = (*assignments, *definition.launches, *calls, *returns)
        skipped = syntax.nodes([node for node in steps if node not in self._executed])
        return set(filter(None, (getattr(node, "id", None) or label_of(node) for node in skipped)))


def _combined(node: ast.AST) -> Iterator[ast.expr]:
    """The operands of a product, a remainder, a quotient that is rounded down, a comparison or a limit."""
    match node:
        case ast.BinOp(left, ast.Mult() | ast.Mod() | ast.BitAnd(), right):
            yield from (left, right)
        case ast.BinOp(left, ast.FloorDiv(), right) if not isinstance(left, ast.BinOp | ast.UnaryOp):
            yield from (left, right)
        case ast.Compare(left, _, others):
            yield from (left, *others)
        case ast.Call(callee, args, keywords) if getattr(callee, "attr", getattr(callee, "id", None)) in _LIMITS:
            yield from (*args, *(keyword.value for keyword in keywords))
            yield from [callee.value] if isinstance(callee, ast.Attribute) else []
