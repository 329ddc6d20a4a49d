"""A function's source, from which it is compiled again with calls to a hook added.

A *label* is what the source calls a value: a local variable, a module constant, or a dotted name such as `self.block`.
"""

import __future__

import ast
import builtins
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from tuner.core import syntax

_HOOK = "\0hook"  # a constant in the compiled code, which `with_hook` replaces
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension)
_MEASURES = ("shape", "ndim", "size", "stride", "numel", "dim", "len", "element_size")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Place = tuple[str, int, str]  # a function's file, first line and name
Edit = Callable[[int, Any], Any]  # takes a node's number and the node, and returns what to put there


class Definition:
    """The nodes are numbered in the order of `ast.walk`, which is the same in every process."""

    def __init__(self, code: CodeType, text: str) -> None:
        self.code, self.text = code, text
        self.tree = self._parse()
        self.nodes = list(ast.walk(self.tree))
        self.parameters = code.co_varnames[: sum(isinstance(node, ast.arg) for node in own_nodes(self.tree.args))]
        self.locals = {*code.co_varnames, *code.co_cellvars}

    @classmethod
    def of(cls, code: CodeType) -> "Definition | None":
        """None for a generator or a lambda, and if the source is lost or was edited after the import."""
        node = next(iter(syntax.definitions(syntax.tree_of(code.co_filename, {}), code)), None)
        if not isinstance(node, ast.FunctionDef) or code.co_flags & _SUSPENDS:
            return None
        found = cls(code, "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : node.end_lineno]))
        again = found.compiled(lambda number, node: node)
        # The running code may hold more, since pytest adds to its assertions.
        same = again.co_freevars == code.co_freevars and _vocabulary(again) <= _vocabulary(code)
        return found if same else None

    def _parse(self) -> ast.FunctionDef:
        indented = self.text[0].isspace()
        head = "\n" * (self.code.co_firstlineno - 1 - indented) + "if 1:\n" * indented
        return next(node for node in ast.walk(ast.parse(head + self.text)) if isinstance(node, ast.FunctionDef))

    def compiled(self, edit: Edit) -> CodeType:
        """The function's code after `edit` has seen each node of its body, the innermost first, and then itself."""
        tree, code = self._parse(), self.code
        tree = _Editor({node: number for number, node in enumerate(ast.walk(tree))}, edit).visit(tree)
        # The wrapping function supplies the closure's variables, and the class mangles private names.
        owner = next((part for part in code.co_qualname.split(".")[-2:-1] if part.isidentifier()), "_")
        scope = "pass" if owner in code.co_freevars else f"global {owner}"
        module: Any = ast.parse(f"def wrapper({', '.join(code.co_freevars)}):\n {scope}\n class {owner}: pass")
        module.body[0].body[1].body = [tree]
        flags = code.co_flags & __future__.annotations.compiler_flag
        found: CodeType = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
        for name in ("wrapper", owner, code.co_name):
            found = next(each for each in found.co_consts if isinstance(each, CodeType) and each.co_name == name)
        return found.replace(co_qualname=code.co_qualname)

    @cached_property
    def bindings(self) -> dict[int, list[str]]:
        """The local variables that each assignment sets, or sets an item of. Node 0 sets the parameters.

        A loop that only adjusts variables counts as one assignment. With a value forced inside, it might never end.
        """
        found, own = {0: list(self.parameters)}, set(own_nodes(self.tree.body))
        for number, node in enumerate(self.nodes):  # a loop comes before its statements
            if node in own and (names := _adjusted_by(node)) and self.locals.issuperset(names):
                found[number] = names
                own.difference_update(own_nodes(node))
            elif node in own:
                names = [name for target in _set_by(node) for name in _assigned(target) if name in self.locals]
                found |= {number: list(dict.fromkeys(names))} if names else {}
        return found

    @cached_property
    def numbered(self) -> dict[tuple[int, str], str]:
        """A label for one assignment alone: `BLOCK__2` is the second of those to `BLOCK`."""
        counts: dict[str, int] = defaultdict(int)
        found = {}
        for number in sorted(self.bindings, key=lambda number: getattr(self.nodes[number], "lineno", 0)):
            for name in self.bindings[number]:
                counts[name] += 1
                found[number, name] = f"{name}__{counts[name]}"
        return found

    @cached_property
    def reads(self) -> dict[int, str]:
        """The label of each expression that reads a value from outside: a global, a closure's, or an attribute."""
        body = list(syntax.nodes(self.tree.body))
        callees = {node.func for node in body if isinstance(node, ast.Call)}
        inner = {n.value for n in body if isinstance(n, ast.Attribute) and n not in callees}
        patterns = {part for node in body if isinstance(node, ast.pattern) for part in ast.walk(node)}
        usable = set(body) - callees - inner - patterns
        hidden = self.locals | {name for code in codes_in(self.code) for name in (*code.co_varnames, *code.co_cellvars)}
        labels = {number: label_of(node) for number, node in enumerate(self.nodes) if node in usable}
        return {
            n: label for n, label in labels.items() if label and label not in hidden and label not in vars(builtins)
        }

    @cached_property
    def labels(self) -> set[str]:
        assigned = {name for names in self.bindings.values() for name in names}
        return {*assigned, *self.numbered.values(), *self.reads.values()}

    @cached_property
    def launches(self) -> list[ast.Call]:
        return launches_in(self.tree)

    @cached_property
    def nested(self) -> dict[str, list[ast.AST]]:
        """The bodies of the functions that it defines, and of the lambdas that it assigns to a name."""
        found: dict[str, list[ast.AST]] = defaultdict(list)
        for node in own_nodes(self.tree.body):
            match node:
                case ast.FunctionDef(name, _, body):
                    found[name] += body
                case ast.Assign([ast.Name(name)], ast.Lambda(_, result)):
                    found[name].append(result)
        return dict(found)

    def place(self, number: int, label: str) -> str:
        """`file:line` of the assignment that gives a variable or a module constant its value, or of its item there."""
        node, (base, *path) = self.nodes[number], label.split(".")
        if number in self.reads and (setters := syntax.writers(syntax.tree_of(self.code.co_filename, {})).get(base)):
            node = setters[-1]
        inside = list(own_nodes(node)) if number else self.tree.args.args + self.tree.args.kwonlyargs
        wanted = [base, *path][-1]
        named = (each for each in inside if wanted in (getattr(each, "arg", None), getattr(each, "value", None)))
        return f"{self.code.co_filename}:{getattr(next(named, node), 'lineno', 0)}"

    def escaping(self, returns: bool) -> dict[str, str]:
        """The labels that any branch stores outside the function, or `returns`, each with a text that says where."""
        found: dict[str, str] = {}
        for node in own_nodes(self.tree.body):
            if isinstance(node, ast.Return) and returns:
                found |= dict.fromkeys(operands_of(node.value), "it is returned")
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                for target in (part for each in targets_of(node) for part in getattr(each, "elts", [each])):
                    base = target.value if isinstance(target, ast.Subscript) else target
                    if not isinstance(base, ast.Name) or base.id not in self.locals:
                        found |= dict.fromkeys(operands_of(node.value), f"it is stored in {ast.unparse(base)}")
        return found


class _Editor(ast.NodeTransformer):
    def __init__(self, numbers: dict[ast.AST, int], edit: Edit) -> None:
        self._numbers, self._edit = numbers, edit

    def visit(self, node: ast.AST) -> Any:
        edited = self._edit(self._numbers[node], self.generic_visit(node))
        for each in edited if isinstance(edited, list) else [edited]:
            if not hasattr(each, "lineno"):
                ast.copy_location(each, node)
        return edited


def hook_call(method: str, *arguments: Any) -> ast.Call:
    """Calls a method of the hook. Arguments that are no syntax are constants."""
    values = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Constant(_HOOK), method, ast.Load()), values, [])


def with_hook(code: CodeType, hook: object, like: FunctionType) -> FunctionType:
    """A function of the edited code, with the globals, closure and defaults of the one that it stands for."""

    def bound(code: CodeType) -> CodeType:
        inner = (bound(each) if isinstance(each, CodeType) else each for each in code.co_consts)
        return code.replace(co_consts=tuple(hook if type(each) is str and each == _HOOK else each for each in inner))

    return with_code(bound(code), like)


def with_code(code: CodeType, like: FunctionType) -> FunctionType:
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, like.__closure__)
    function.__kwdefaults__, function.__module__ = like.__kwdefaults__, like.__module__
    return function


def place_of(code: CodeType) -> Place:
    return code.co_filename, code.co_firstlineno, code.co_name


def label_of(node: ast.AST) -> str | None:
    """`a.b.c`, if that is all that the expression reads."""
    is_read = isinstance(getattr(node, "ctx", None), ast.Load)
    return (".".join(syntax.dotted_name(node)) or None) if is_read else None


def item_label(key: object) -> str:
    """What follows the dot in `config.BLOCK` and `tiles.item0`."""
    return key if isinstance(key, str) else f"item{key}"


def own_nodes(tree: Any) -> Iterator[ast.AST]:
    """As `syntax.nodes`, without what is inside nested functions and comprehensions."""
    for node in tree if isinstance(tree, list) else [tree]:
        yield node
        if not isinstance(node, _SCOPES) and not hasattr(node, "generators"):
            yield from own_nodes(list(ast.iter_child_nodes(node)))


def launches_in(function: ast.FunctionDef) -> list[ast.Call]:
    """The calls that look like `kernel[grid](...)`, in one step or in two, or like `kernel.run(..., grid=grid)`."""
    own = list(own_nodes(function.body))
    assignments = [node for node in own if isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript)]
    bound = {getattr(target, "id", "") for node in assignments for target in node.targets}
    return [
        call
        for call in own
        if isinstance(call, ast.Call)
        if isinstance(call.func, ast.Subscript)
        or getattr(call.func, "id", None) in bound
        or (getattr(call.func, "attr", None) == "run" and any(each.arg == "grid" for each in call.keywords))
    ]


def division_of(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The dividend and the divisor of `a // b`, `a / b` or a call such as `triton.cdiv(a, b)`."""
    match node:
        case ast.BinOp(left, ast.FloorDiv() | ast.Div(), right):
            return left, right
        case ast.Call(callee, [left, right]) if "div" in (label_of(callee) or "").rpartition(".")[2]:
            return left, right
    return None


def is_measure(node: ast.AST) -> bool:
    """Whether it asks for a tensor's size or stride."""
    named = node.func if isinstance(node, ast.Call) else node
    return getattr(named, "attr", None) in _MEASURES or (named is not node and getattr(named, "id", None) == "len")


def targets_of(statement: ast.Assign | ast.AnnAssign | ast.AugAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _adjusted_by(loop: ast.AST) -> list[str]:
    """The variables of a loop that does no more than `while block < n: block *= 2`."""
    names = []
    for node in own_nodes(loop) if isinstance(loop, ast.While) else ():
        match node:
            case ast.AugAssign(ast.Name(name)):
                names.append(name)
            case ast.Assign([ast.Name(name)], value) if name in syntax.names(value):
                names.append(name)
            case ast.stmt() if not isinstance(node, ast.While | ast.If | ast.Break):
                return []
    return list(dict.fromkeys(names))


def _set_by(node: ast.AST) -> list[ast.expr]:
    """The targets of an assignment, of `:=`, of a dict's `update`, or of a loop that only picks one of some values."""
    match node:
        case ast.Assign() | ast.AnnAssign(value=ast.expr()) | ast.AugAssign():
            return targets_of(node)
        case ast.NamedExpr(target) | ast.Expr(ast.Call(ast.Attribute(ast.Name() as target, "update"))):
            return [target]
        case ast.For(target, _, body):
            statements = [type(each) for each in own_nodes(body) if isinstance(each, ast.stmt)]
            return [target] if ast.Break in statements and {*statements} <= {ast.If, ast.Break, ast.Continue} else []
    return []


def _assigned(target: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Tuple | ast.List):
        yield from (name for part in target.elts for name in _assigned(part))
    elif isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Starred | ast.Subscript) and isinstance(target.value, ast.Name):
        yield target.value.id


def operands_of(node: ast.AST | None) -> Iterator[str]:
    """The labels in an expression, outside calls and subscripts."""
    if node and (label := label_of(node)):
        yield label
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.BinOp | ast.UnaryOp | ast.IfExp):
        yield from (label for child in ast.iter_child_nodes(node) for label in operands_of(child))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in codes_in(each))


def _vocabulary(code: CodeType) -> set[object]:
    """Its names and numbers."""
    parts = (part for each in codes_in(code) for part in (*each.co_names, *each.co_varnames))
    return {*parts, *(value for each in codes_in(code) for value in each.co_consts if type(value) in (int, float))}
