"""Follows a call of a host function and of its helpers, to learn where each launch's arguments come from.

The function runs once, for real. It reports the values that it assigns and reads, and the branches that it takes. The
source of each executed statement says what its value was made of.
"""

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Generator
from triton.runtime.jit import KernelInterface

from tuner.backends.torch_objects import forward_of, takes_context, with_forward
from tuner.capture.host.data_uses import DataUses
from tuner.capture.host.definition import (
    Definition,
    Place,
    division_of,
    hook_call,
    is_measure,
    item_label,
    label_of,
    own_nodes,
    place_of,
    targets_of,
    with_hook,
)
from tuner.capture.host.entry import definition_of
from tuner.capture.kernel_text import is_shared
from tuner.core import syntax
from tuner.core.errors import summary
from tuner.core.task import Value

_MAX_ITEMS = 32  # of a dict or a tuple whose items are followed one by one
_MAX_FOLLOWED = 500  # calls of helpers
_UNSET: Any = object()


@dataclass(eq=False)
class Flow:
    """Where one value comes from. One with a `label` is a variable, which can be given another value."""

    sources: frozenset[tuple["Flow", int]] = frozenset()  # variables, with -1 for those that it is divided by
    items: dict[Any, "Flow"] = field(default_factory=dict)
    measured: bool = False  # it follows from the sizes of tensors alone
    value: Any = _UNSET
    label: str | None = None
    frame: "Frame | None" = None
    node: int = 0  # the number of the statement or expression that gives the variable its value
    copy_of: "Flow | None" = None

    def chain(self) -> list["Flow"]:
        """The variables that held this very value, the first one first."""
        return [*(self.copy_of.chain() if self.copy_of else []), *([self] if self.label else [])]

    def reaching(self) -> frozenset[tuple["Flow", int]]:
        """Its sources, itself, and those of its items."""
        own = [(self, 1)] if self.label and type(self.value) is int else []
        return self.sources.union(own, *(item.reaching() for item in self.items.values()))

    @property
    def varies(self) -> bool:
        return any(source is VARYING for source, _ in self.reaching())

    def vary(self) -> "Flow":
        self.sources |= {(VARYING, 1)}
        for item in self.items.values():
            item.vary()
        return self


VARYING = Flow()  # a source of whatever may differ between calls of one shape, such as `length.item()`


def _made_of(parts: Iterable[Flow], measured: bool = False) -> Flow:
    return Flow(frozenset().union(*(part.reaching() for part in parts)), measured=measured)


def _quotient(dividend: Flow, divisor: Flow) -> frozenset[tuple[Flow, int]]:
    return dividend.reaching() - divisor.reaching() | {(flow, -sign) for flow, sign in divisor.reaching()}


def uses_missing(kind: str) -> str:
    return f"it uses a {kind}, which cannot be copied to another process"


class Trace:
    """What one call did. A fault in following it sets `failure`, and never reaches the program."""

    def __init__(self, missing: Sequence[Any]) -> None:
        """A replay would lack the `missing` objects."""
        self.missing = missing
        self.variables: list[Flow] = []  # in the order in which they got their values
        self.definitions: dict[Place, Definition] = {}
        self.frames: list[Frame] = []
        self.contexts: list[dict[str, Any]] = []  # what each `autograd.Function` that it applied has saved
        self.failure: str | None = None
        self.launching: tuple[Frame, ast.Call] | None = None  # the call in the source that is under way
        self.kernel: Any = None  # as that call names it, with any heuristics around it
        self.root: Frame
        self._followed = 0

    def run(self, function: FunctionType, definition: Definition, args: Any, kwargs: Any) -> Any:
        self.root = Frame(self, function, definition, {})
        return self.root.function(*args, **kwargs)

    def may_follow(self, function: Any) -> Definition | None:
        if not isinstance(function, FunctionType) or is_shared(function.__module__) or self.failure:
            return None
        self._followed += 1
        return definition_of(function) if self._followed <= _MAX_FOLLOWED else None

    def note_use(self, value: Any) -> None:
        if any(value is each for each in self.missing):
            self.failure = self.failure or uses_missing(type(value).__name__)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or f"its data flow cannot be followed: {summary(error)}"


class Frame:
    """One call of one function. The edited code calls the public methods."""

    def __init__(self, trace: Trace, function: FunctionType, definition: Definition, given: dict[str, Flow]) -> None:
        self.definition, self.module, self.result = definition, function.__module__, Flow()
        self.outcomes: dict[int, Any] = {}  # what each statement assigned and each test gave, if always the same
        self.function = with_hook(_reporting(definition), self, function)
        self._trace, self._given = trace, given
        self._values: dict[str, Flow] = {}  # by label
        self._calls: dict[ast.AST, Flow] = {}
        self._taken: dict[ast.AST, bool] = {}
        self._decided: set[str] = set()  # the names that are assigned under a test that data decides
        self.data = DataUses(definition, function.__globals__)
        trace.definitions[place_of(definition.code)] = definition
        trace.frames.append(self)

    def assigned(self, number: int, *values: Any) -> None:
        with self._trace.guarded():
            statement: Any = self.definition.nodes[number]
            if isinstance(statement, ast.For):  # only the value at which it stops counts
                self._trace.variables[:] = [v for v in self._trace.variables if (v.frame, v.node) != (self, number)]
            if isinstance(statement, ast.While | ast.For):
                flows = dict.fromkeys(
                    self.definition.bindings[number], self.flow(getattr(statement, "iter", statement))
                )
            else:
                flows = self._assignments(statement) if number else self._given
            for name, value in zip(self.definition.bindings[number], values, strict=True):
                self._values[name] = self._variable(name, value, flows.get(name) or Flow(), number)
                if name in self._decided:
                    self._values[name].vary()
                self.data.holds(name, value, self._values[name].varies and not self._values[name].items)
                if isinstance(value, Generator):  # torch would refuse its stand-in with a long message
                    self._trace.note_use(value)
            self.data.executed(statement)
            is_replayable = not isinstance(statement, ast.For | ast.NamedExpr) and all(map(_is_constant, values))
            self._note(number, values if is_replayable else _UNSET)

    def named(self, number: int, value: Any) -> Any:
        """The value of `name := value`."""
        self.assigned(number, value)
        return value

    def read(self, number: int, value: Any) -> Any:
        with self._trace.guarded():
            label, node = self.definition.reads[number], self.definition.nodes[number]
            known = self._values.get(label)
            self.data.holds(label, value)
            self._trace.note_use(value)
            if not is_measure(node) and (known is None or (type(value) is int and known.value != value)):
                owner = self._values.get(label.partition(".")[0]) or Flow()
                self._values[label] = self._variable(label, value, _made_of([owner]), number)
        return value

    def tested(self, number: int, value: Any) -> bool:
        node: Any = self.definition.nodes[number]
        self._taken[node] = taken = bool(value)
        with self._trace.guarded():
            if self.data.may_change(node.test, value) or self.flow(node.test).varies:
                self._decide(node)
            if isinstance(node, ast.IfExp):
                self.data.executed(node.body if taken else node.orelse)
        self._note(number, taken)
        return taken

    def _decide(self, branch: ast.If | ast.IfExp) -> None:
        """Data decides it, and so the variables that either side assigns."""
        inside, definition = set(own_nodes(branch)), self.definition
        names = {name for n, names in definition.bindings.items() if definition.nodes[n] in inside for name in names}
        self._decided |= names
        self.data.decided.add(branch)
        for name in names & self._values.keys():
            self._values[name].vary()

    def returned(self, number: int, value: Any) -> Any:
        with self._trace.guarded():
            statement: Any = self.definition.nodes[number]
            self.result = self.flow(statement.value)
            if any(isinstance(node, ast.Return) for node in syntax.nodes([*self.data.decided])):
                self.result.vary()
            self.data.executed(statement)
        return value

    def callee(self, number: int, callee: Any) -> Any:
        """What to call in its place: a helper reports as this function does, and a launch is noted."""
        call: Any = self.definition.nodes[number]
        function = callee.__func__ if isinstance(callee, MethodType) else callee
        module = getattr(function, "__module__", None) if inspect.isroutine(function) else None
        self.data.executed(call)
        with self._trace.guarded():
            if module and module.startswith("torch.distributed") and not function.__name__.startswith(("get_", "is_")):
                self._trace.failure = f"it calls {module}.{function.__name__}, which needs other processes"
            elif module == "triton.runtime.jit" or isinstance(getattr(callee, "__self__", None), KernelInterface):
                return self._noting(call, callee)
            elif definition := self._trace.may_follow(forward := forward_of(callee)):
                following = self._following(call, forward, definition, skipped=takes_context(callee))
                return with_forward(callee, following, self._trace.contexts)
            elif definition := self._trace.may_follow(uncached(callee)):
                return _if_constant(callee, self._following(call, uncached(callee), definition))
            elif definition := self._trace.may_follow(function):
                return self._following(call, callee, definition)
            self.data.calls(call, callee)
        return callee

    def _noting(self, call: ast.Call, launch: Callable[..., Any]) -> Callable[..., Any]:
        held = [getattr(launch, "__self__", None), *(c.cell_contents for c in getattr(launch, "__closure__", ()) or ())]
        kernel = next((each for each in held if isinstance(each, KernelInterface)), None)

        @wraps(launch)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._trace.launching, self._trace.kernel = (self, call), kernel
            try:
                return launch(*args, **kwargs)
            finally:
                self._trace.launching = None

        return noted

    def _following(self, call: ast.Call, callee: Any, definition: Definition, skipped: int = 0) -> Callable[..., Any]:
        """The first `skipped` arguments are not in the source's call, as autograd's `ctx` is not."""
        owner = [callee.__self__] if isinstance(callee, MethodType) else []

        def followed(*args: Any, **kwargs: Any) -> Any:
            given: dict[str, Flow] = {}
            with self._trace.guarded():
                positional, given = self.arguments(call, len(args) - skipped)
                names = definition.parameters[len(owner) + skipped : definition.code.co_argcount]
                args_of, rest = definition.tree.args, dict(enumerate(positional[len(names) :]))
                starred = (args_of.vararg, Flow(items=rest)), (args_of.kwarg, Flow(items=given))
                given = given | dict(zip(names, positional, strict=False)) | {a.arg: flow for a, flow in starred if a}
            frame = Frame(self._trace, callee.__func__ if owner else callee, definition, given)
            result = frame.function(*owner, *args, **kwargs)
            self._calls[call] = frame.result
            with self._trace.guarded():
                self.data.holds(call, result)
            return result

        return followed

    def arguments(self, call: ast.Call, count: int) -> tuple[list[Flow], dict[str, Flow]]:
        """The flows of a call's `count` positional arguments, and of its keywords."""
        flows = [self.flow(argument) for argument in call.args]
        if stars := [position for position, each in enumerate(call.args) if isinstance(each, ast.Starred)]:
            head, middle, tail = flows[: stars[0]], flows[stars[0] : stars[-1] + 1], flows[stars[-1] + 1 :]
            missing, items = count - len(head) - len(tail), list(middle[0].items.values())
            flows = [*head, *(items if len(items) == missing else [_made_of(middle)] * missing), *tail]
        return flows, self._keywords([(keyword.arg, keyword.value) for keyword in call.keywords])

    def _keywords(self, pairs: Iterable[tuple[Any, ast.expr]]) -> dict[Any, Flow]:
        found: dict[Any, Flow] = {}
        for key, value in pairs:
            found |= self.flow(value).items if key is None else {key: self.flow(value)}
        return found

    def _note(self, number: int, outcome: Any) -> None:
        self.outcomes[number] = outcome if self.outcomes.get(number, outcome) == outcome else _UNSET

    def steady_outcomes(self) -> dict[int, Any]:
        return {number: outcome for number, outcome in self.outcomes.items() if outcome is not _UNSET}

    def waiting(self) -> list[int]:
        """The statements that wait for a tensor's value, and call no helper."""
        nodes = {number: self.definition.nodes[number] for number in self.outcomes if number}
        parts = {number: ast.walk(getattr(node, "test", node)) for number, node in nodes.items()}
        return [n for n, node in nodes.items() if self.data.waits(node) and self._calls.keys().isdisjoint(parts[n])]

    def _assignments(self, statement: Any) -> dict[str, Flow]:
        if isinstance(statement, ast.Expr):  # `config.update(...)`
            call: Any = statement.value
            old = self.flow(call.func.value)
            new = self.flow(ast.Call(ast.Name("dict"), call.args, call.keywords))
            return {call.func.value.id: Flow(old.sources, old.items | new.items)}
        found: dict[str, Flow] = {}

        def assign(target: ast.expr, flow: Flow) -> None:
            if isinstance(target, ast.Name):
                found[target.id] = flow
            elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
                old = self.flow(target.value)
                found[target.value.id] = Flow(old.sources, old.items | {getattr(target.slice, "value", None): flow})
            for position, part in enumerate(parts := getattr(target, "elts", [])):
                assign(part, flow.items[position] if [*flow.items] == [*range(len(parts))] else _part_of(flow))

        value: Any = statement.value
        value = ast.BinOp(statement.target, statement.op, value) if isinstance(statement, ast.AugAssign) else value
        for target in targets_of(statement):
            assign(target, self.flow(value))
        return found

    def _variable(self, label: str, value: Any, flow: Flow, number: int, depth: int = 2) -> Flow:
        if depth and type(value) in (dict, tuple, list) and len(value) <= _MAX_ITEMS:
            items = {
                key: self._variable(f"{label}.{item_label(key)}", item, part, number, depth - 1)
                for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
                for part in [flow.items.get(key) or Flow(flow.sources, measured=flow.measured)]
                if item_label(key).isidentifier()
            }
            return Flow(flow.sources, items, flow.measured)
        if not isinstance(value, Value):
            return _part_of(flow)
        same = flow if flow.label and type(flow.value) is type(value) and flow.value == value else None
        self._trace.variables.append(Flow(flow.reaching(), {}, flow.measured, value, label, self, number, same))
        return self._trace.variables[-1]

    def flow(self, node: ast.AST) -> Flow:
        found = self._flow(node)
        return found.vary() if node in self.data.decided or self.data.varies(node) else found

    def _flow(self, node: ast.AST) -> Flow:
        if nested := self.definition.nested.get(getattr(node, "id", "")):  # such as a grid, which reads variables late
            return _made_of(self.flow(part) for part in nested if syntax.names(part).isdisjoint(self.definition.nested))
        if known := self._calls.get(node) or self._values.get(getattr(node, "id", None) or label_of(node) or ""):
            return known
        match node:
            case ast.IfExp(_, body, orelse) if node in self._taken:
                return self.flow(body if self._taken[node] else orelse)
            case ast.NamedExpr(ast.Name(name)) if name in self._values:
                return self._values[name]
            case ast.Tuple(elements) | ast.List(elements) if not any(isinstance(e, ast.Starred) for e in elements):
                return Flow(items=dict(enumerate(map(self.flow, elements))))
            case ast.Dict(keys, values):
                return Flow(
                    items=self._keywords(zip([k and getattr(k, "value", k) for k in keys], values, strict=True))
                )
            case ast.Call(ast.Name("dict"), args, keywords):
                return Flow(items=self._keywords([*((None, a) for a in args), *((k.arg, k.value) for k in keywords)]))
            case ast.Starred(inner) | ast.Call(ast.Attribute(inner, "copy"), []) | ast.Call(ast.Name("int"), [inner]):
                return self.flow(inner)
            case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "pop" | "get"), [key, *_]):
                whole = self.flow(owner)
                if isinstance(key, ast.Constant):
                    return whole.items.get(key.value) or _part_of(whole)
                return _made_of([whole, self.flow(key)], whole.measured)  # perhaps `kernel[grid]`
            case ast.BinOp(left, op, right):
                return self._operation(left, op, right)
            case ast.Call() if operands := division_of(node):
                return Flow(_quotient(*map(self.flow, operands)))
            case ast.Tuple(elements):
                return _part_of(Flow(items=dict(enumerate(map(self.flow, elements)))))
        return _made_of(map(self.flow, ast.iter_child_nodes(node)), measured=is_measure(node))

    def _operation(self, left: ast.expr, op: ast.operator, right: ast.expr) -> Flow:
        a, b = self.flow(left), self.flow(right)
        if isinstance(op, ast.BitOr) and (a.items or b.items):
            return Flow(items=a.items | b.items)
        variable = [flow for node, flow in ((left, a), (right, b)) if not isinstance(node, ast.Constant)]
        measured = bool(variable) and all(flow.measured for flow in variable)
        if isinstance(op, ast.FloorDiv | ast.Div | ast.RShift):  # the author chose `4096 // x.element_size()`
            return Flow(_quotient(a, b), measured=measured and not isinstance(left, ast.Constant))
        return Flow(a.reaching() | b.reaching(), measured=measured)


def uncached(callee: Any) -> Any:
    """The function inside `functools.cache`, if that is what this is."""
    return callee.__wrapped__ if type(callee) is type(_reporting) else None


def _if_constant(cached: Callable[..., Any], followed: Callable[..., Any]) -> Callable[..., Any]:
    """A cached helper that gives a tuple of numbers is run once more, to learn how they follow from each other."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = cached(*args, **kwargs)
        if type(result) is tuple and _is_constant(result):
            followed(*args, **kwargs)
        return result

    return call


def _part_of(flow: Flow) -> Flow:
    return _made_of([flow], flow.measured or (bool(flow.items) and any(item.measured for item in flow.items.values())))


def _is_constant(value: Any) -> bool:
    return type(value) in (int, float, bool, str, type(None)) or (
        type(value) is tuple and all(map(_is_constant, value))
    )


@cache
def _reporting(definition: Definition) -> CodeType:
    """The function's code, with calls to a `Frame`."""
    own = set(own_nodes(definition.tree.body))

    def edit(number: int, node: Any) -> Any:
        if number in definition.bindings:
            names = [ast.Name(name, ast.Load()) for name in definition.bindings[number]]
            report = ast.Expr(hook_call("assigned", number, *names))
            if isinstance(node, ast.NamedExpr):
                node.value = hook_call("named", number, node.value)
                return node
            if number and not isinstance(node, ast.For):
                return [node, report]
            node.body.insert(0, report)
        elif definition.nodes[number] in own:  # a grid or a closure that outlives the call must not hold the frame
            if number in definition.reads:
                return hook_call("read", number, node)
            if isinstance(node, ast.If | ast.IfExp):
                node.test = hook_call("tested", number, node.test)
            elif isinstance(node, ast.Return) and node.value:
                node.value = hook_call("returned", number, node.value)
            elif isinstance(node, ast.Call):
                node.func = hook_call("callee", number, node.func)
        return node

    return definition.compiled(edit)
