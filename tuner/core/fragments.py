"""Pieces of a file's code, reduced to what the source hash needs. They hold no syntax tree, so they can be cached."""

import ast
from collections.abc import Callable
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from tuner.core import parse_cache, syntax

T = TypeVar("T")


class Import(NamedTuple):
    """One name of an import statement. `import a.b` has the module "a.b" and no name."""

    module: str  # with leading dots if it is relative
    name: str | None


class Fragment(NamedTuple):
    dump: str
    # In the order of the code: its imports, and the dotted names, such as ("tl", "load"), that it does not assign.
    uses: list[Import | tuple[str, ...]]
    attributes: list[str]  # the names of all those that it reads

    @classmethod
    def of(cls, tree: Any) -> "Fragment":
        nodes = list(syntax.nodes(tree))
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        uses: list[Import | tuple[str, ...]] = []
        for node in nodes:
            if isinstance(node, ast.Import):
                uses += [Import(alias.name, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                uses += [Import(syntax.imported_module(node), alias.name) for alias in node.names]
            elif (name := syntax.dotted_name(node)) and name[0] not in stored:
                uses.append(name)
        attributes = dict.fromkeys(node.attr for node in nodes if isinstance(node, ast.Attribute))
        return cls(syntax.dump(tree), uses, list(attributes))


class SourceFile:
    """The text of a file or a notebook cell. With `use_cache`, it is parsed only for what no process has asked yet."""

    def __init__(self, text: str, use_cache: bool = False) -> None:
        self._text, self._use_cache = text, use_cache

    @cached_property
    def tree(self) -> ast.Module:
        return syntax.parse(self._text)

    def definitions(self, code: CodeType, decorators: bool) -> list[Fragment]:
        """Of this function. There are several if lambdas share its line."""
        return self.answer(
            (code.co_name, code.co_firstlineno, decorators),
            lambda tree: [Fragment.of(syntax.parts(node, decorators)) for node in syntax.definitions(tree, code)],
        )

    def assignments(self, name: str) -> Fragment | None:
        """The right-hand sides of the module's own assignments to a global, if it has any."""
        if name not in self._assigned:
            return None
        return self.answer(("assignments", name), lambda tree: Fragment.of(syntax.assigned_values(tree)[name]))

    @cached_property
    def _assigned(self) -> set[str]:
        return self.answer("assigned", lambda tree: set(syntax.assigned_values(tree)))

    def answer(self, question: object, compute: Callable[[ast.Module], T]) -> T:
        """What `compute` finds in the tree. Its result must follow from the tree and the `question` alone."""
        if not self._use_cache:
            return compute(self.tree)
        return parse_cache.cached(self._text.encode(errors="backslashreplace"), question, lambda: compute(self.tree))
