"""Questions about Python syntax trees, for the source hash. The answers are the same on every version of Python."""

import ast
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

_UNSTABLE_FIELDS = {"ctx", "kind", "type_comment"}
_MUTATING = ("add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "sort", "update")


def text_of(file: str, scope: dict[str, Any]) -> str:
    """That of a file or a notebook cell. It is empty if Python did not keep it."""
    return "".join(linecache.getlines(file, scope))


def tree_of(file: str, scope: dict[str, Any]) -> ast.Module:
    return parse(text_of(file, scope))


@lru_cache(maxsize=32)
def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # edited since it was imported
        return ast.parse("")


def nodes(tree: Any) -> Iterator[ast.AST]:
    """Every node of a tree or of a list of trees, depth first."""
    waiting = [tree]
    while waiting:
        if isinstance(item := waiting.pop(), ast.AST):
            yield item
            waiting += [getattr(item, name, None) for name in item._fields[::-1]]
        elif isinstance(item, list):
            waiting += item[::-1]


def dump(tree: Any) -> str:
    """Like `ast.dump`, whose output differs between Python versions, and without docstrings."""
    if isinstance(tree, list):
        return "".join(map(dump, tree))
    if not isinstance(tree, ast.AST):
        return "" if tree is None else f"{tree!a},"
    if isinstance(tree, ast.Expr) and isinstance(tree.value, ast.Constant):
        return ""
    fields = {name: value for name, value in ast.iter_fields(tree) if name not in _UNSTABLE_FIELDS}
    if isinstance(tree, ast.JoinedStr):  # some versions pad f-strings with empty pieces
        fields["values"] = [part for part in tree.values if getattr(part, "value", None) != ""]
    dumped = ((name, dump(value)) for name, value in sorted(fields.items()))
    return f"{type(tree).__name__}({''.join(f'{name}={text}' for name, text in dumped if text)})"


def first_line(node: ast.stmt | ast.Lambda) -> int:
    """That of its first decorator, if it has one, as a function's code has it."""
    return [*getattr(node, "decorator_list", ()), node][0].lineno


def functions_at(module: ast.Module, line: int) -> list[ast.FunctionDef | ast.Lambda]:
    """Those that start on this line, breadth first. Only the statements around the line are looked through."""
    around: list[ast.AST] = [module]
    for node in around:  # it grows on the way
        around += [
            child
            for child in ast.iter_child_nodes(node)
            if not isinstance(child, ast.stmt) or first_line(child) <= line <= (child.end_lineno or line)
        ]
    return [node for node in around if isinstance(node, ast.FunctionDef | ast.Lambda) and first_line(node) == line]


def definitions(module: ast.Module, code: CodeType) -> list[ast.FunctionDef | ast.Lambda]:
    """Several, if lambdas share its line."""
    found = functions_at(module, code.co_firstlineno)
    return [node for node in found if getattr(node, "name", "<lambda>") == code.co_name]


def parts(definition: ast.FunctionDef | ast.Lambda, decorators: bool) -> list[Any]:
    return [part for name, part in ast.iter_fields(definition) if decorators or name != "decorator_list"]


@lru_cache(maxsize=32)
def assigned_values(module: ast.Module) -> dict[str, list[ast.expr | None]]:
    """For each name, the right-hand sides of the module's own assignments whose left-hand side holds it."""
    found: dict[str, list[ast.expr | None]] = {}
    for statement in module.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for name in names(statement.targets if isinstance(statement, ast.Assign) else statement.target):
                found.setdefault(name, []).append(statement.value)
    return found


def last_constant(module: ast.Module, name: str) -> Any:
    """The constant in the module's last assignment to `name`, such as 64 for `tl.constexpr(64)`, or None."""
    for statement in reversed(module.body):
        match statement:
            case ast.Assign(targets=[ast.Name(id=found)]) | ast.AnnAssign(target=ast.Name(id=found)) if found == name:
                value = statement.value
                if isinstance(value, ast.Call) and value.args and ast.unparse(value.func).endswith("constexpr"):
                    value = value.args[0]
                return value.value if isinstance(value, ast.Constant) else None
    return None


def declared_global(tree: Any) -> set[str]:
    return {name for node in nodes(tree) if isinstance(node, ast.Global) for name in node.names}


def environment_names(tree: Any) -> Iterator[str]:
    """The environment variables that the code reads by a literal name."""
    for node in nodes(tree):
        match node:
            case (
                ast.Call(func=reader, args=[ast.Constant(value=str(name)), *_])
                | ast.Subscript(value=reader, slice=ast.Constant(value=str(name)), ctx=ast.Load())
            ) if ast.unparse(reader).endswith(("environ", "environ.get", "getenv")):
                yield name


@lru_cache(maxsize=32)
def writers(module: ast.Module) -> dict[str, list[ast.stmt]]:
    """For each global, the statements that set or change it while the module is imported."""
    functions = {node.name: changed_names(node) for node in module.body if isinstance(node, ast.FunctionDef)}
    found: dict[str, list[ast.stmt]] = {}
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) or _is_main_block(statement):
            continue
        inner = list(nodes(statement))
        changed = {node.id for node in inner if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        changed |= {chain[-1] for chain in _changed_chains(statement)}
        for node in inner:
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # such as `register("relu", 4)`
                changed.update(functions.get(ast.unparse(node.value.func), ()))
        for name in changed:
            found.setdefault(name, []).append(statement)
    return found


def is_plain_assignment(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign) and not any(_changed_chains(statement))


def changed_names(tree: Any) -> set[str]:
    """The variables and attributes whose contents the code changes: `cache` for `self.cache[key] = value`."""
    return {chain[0] for chain in _changed_chains(tree)}


def changed_names_in_bytecode(code: CodeType) -> set[str]:
    """As `changed_names`, for a function whose text is lost. `cache[key] = value` starts where `cache` does."""
    steps = [(step, step.positions[::2]) for step in dis.get_instructions(code) if step.positions]
    starts = {start for step, start in steps if step.opname == "STORE_SUBSCR" or step.argrepr.endswith(_MUTATING)}
    return {step.argval for step, start in steps if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and start in starts}


def _changed_chains(tree: Any) -> Iterator[list[str]]:
    """For each change in place, the names that lead to it, last first: ["b", "a"] for `a.b[0] = 1`."""
    for node in nodes(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATING:
            node = node.func.value
        elif not isinstance(node, ast.Subscript | ast.Attribute) or isinstance(node.ctx, ast.Load):
            continue
        chain = []
        while isinstance(node, ast.Subscript | ast.Attribute):
            chain += [node.attr] if isinstance(node, ast.Attribute) else []
            node = node.value
        if isinstance(node, ast.Name):
            yield [*chain, node.id]


def names(tree: Any) -> set[str]:
    return {node.id for node in nodes(tree) if isinstance(node, ast.Name)}


def dotted_name(node: ast.AST) -> tuple[str, ...]:
    """("a", "b") for `a.b`, and nothing for a node that is no name."""
    if isinstance(node, ast.Attribute) and (owner := dotted_name(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def lookup(name: tuple[str, ...], scope: dict[str, Any]) -> Any:
    """The value of a global's name, or of a dotted name through modules."""
    value = scope.get(name[0]) if name else None
    for attribute in name[1:]:
        value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
    return value


def imported_module(statement: ast.ImportFrom) -> str:
    return "." * statement.level + (statement.module or "")


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in names(statement.test)
