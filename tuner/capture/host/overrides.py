"""Runs a host function with other values. A replay and a pin both go through it, so a pin runs what was gated.

A config's names say where each value goes, and need nothing but the function's source:

    BLOCK, self.block       every assignment to that variable, or every read of that constant or attribute
    BLOCK__2                the second assignment alone
    config.BLOCK            an item of a dict in such a variable; `tiles.item0` for a tuple
    helper.BLOCK            any of those in a function that it calls
    kernel.BLOCK            an argument or an option of that kernel's launches; of every kernel's, without `kernel.`

None leaves a value as it is written.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

from triton.runtime.autotuner import Autotuner

from tuner.backends.launch_hooks import Args, Kwargs, Route, Run, offer_launches, thread, unrouted
from tuner.backends.torch_objects import forward_of, with_forward
from tuner.capture.host.data_flow import uncached
from tuner.capture.host.definition import Definition, hook_call, item_label, label_of, own_nodes, with_hook
from tuner.capture.host.entry import definition_of
from tuner.capture.host.grid_literals import grid_literals
from tuner.capture.kernel_text import is_shared
from tuner.capture.launcher import Launcher, as_value
from tuner.capture.triton_sites import site_of
from tuner.core import syntax
from tuner.core.task import Config
from tuner.formats.capture import LAUNCH_OPTIONS

Definitions = Callable[[FunctionType], Definition | None]
Targets = dict[str, dict[tuple[str, ...], str]]  # for each label, the config's name for each path of items in it
Outcomes = tuple[tuple[int, Any], ...]  # by the number of a statement: what it assigned, or how its test came out
Literals = tuple[tuple[int, int], ...]  # by the number of a literal: its new value


class Overridden:
    """One function with one config."""

    repeats = False  # as in `Site`

    def __init__(
        self,
        function: FunctionType,
        definition: Definition,
        config: Config,
        definitions: Definitions = definition_of,
        outcomes: Outcomes = (),
        contexts: list[dict[str, Any]] | None = None,
    ) -> None:
        """Statements that the config has no bearing on are replaced by their `outcomes`, for a run without a card.

        What each `autograd.Function` that the function applies has saved is added to `contexts`.
        """
        offer_launches()
        self.config, self.contexts, self.launched = config, contexts, 0
        self.observe: Callable[[Any, Run, Args, Kwargs], None] | None = None  # sees each launch's arguments first
        self.applied: set[str] = set()  # the names that a variable has taken, which no launch then takes too
        self._root, self._module, self._definitions = definition, function.__module__, definitions
        self._names = tuple(name for name, value in config.items() if value is not None)
        self._follows = contexts is not None or any(_may_be_in_helper(definition, name) for name in self._names)
        self._helpers: dict[FunctionType, FunctionType] = {}
        self._wrapped: dict[Any, Any] = {}
        self._routes: dict[Hashable, Route] = {}
        targets = targets_in(definition, {name: name for name in self._names})
        self.function = self._edited(function, definition, _with_aliases(definition, self._names, targets), outcomes)

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        outer, thread.call = thread.call, self._launch
        try:
            return self.function(*args, **kwargs)
        finally:
            thread.call = outer

    def _edited(
        self, function: FunctionType, definition: Definition, targets: Targets, known: Outcomes
    ) -> FunctionType:
        keywords = {name: self.config[name] for name in self._names if name not in self._root.labels}
        code = _overriding(definition, frozenset(targets), _literals(definition, keywords), self._follows, known)
        return with_hook(code, _Hook(self, targets), function)

    def callee(self, callee: Any) -> Any:
        if forward := forward_of(callee):
            if callee not in self._wrapped:
                self._wrapped[callee] = with_forward(callee, self.callee(forward), self.contexts)
            return self._wrapped[callee]
        if inner := uncached(callee):  # it gets a cache of its own, so that the program's keeps the author's values
            if callee not in self._wrapped:
                is_varied = any(name.startswith(f"{callee.__name__}.") for name in self._names)
                self._wrapped[callee] = lru_cache(self.callee(inner)) if is_varied else callee
            return self._wrapped[callee]
        function = callee.__func__ if type(callee) is MethodType else callee
        if type(function) is not FunctionType:
            return callee
        helper = self._helpers.get(function) or self._helper(function)
        return helper if function is callee else MethodType(helper, callee.__self__)

    def _helper(self, function: FunctionType) -> FunctionType:
        helper = function
        if not is_shared(function.__module__) and (definition := self._definitions(function)):
            prefix, same_module = f"{function.__code__.co_name}.", function.__module__ == self._module
            names = {n: n for n in self._names if same_module and is_common(n, definition, self._root)}
            names |= {name.removeprefix(prefix): name for name in self._names if name.startswith(prefix)}
            helper = self._edited(function, definition, targets_in(definition, names), ())
        if "<locals>" not in function.__qualname__ or len(self._helpers) < 256:  # a closure may be new at each call
            self._helpers[function] = helper
        return helper

    def _launch(self, kernel: Any, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if self.observe:
            self.observe(kernel, run, args, kwargs)
        thread.inside = True  # a pin of the launch alone must not apply too
        try:
            key = site_of(kernel, run).key(args, kwargs) if isinstance(kernel, Autotuner) else kwargs.get("maxnreg")
            if (route := self._routes.get((id(kernel), key))) is None:
                route = self._routes[id(kernel), key] = self._route(kernel, run, args, kwargs)
            result = route(args, kwargs)
        finally:
            thread.inside = False
        self.launched += 1
        return result

    def _route(self, kernel: Any, run: Run, args: Args, kwargs: Kwargs) -> Route:
        site, authors = site_of(kernel, run), getattr(kernel, "configs", [])
        known = {*site.arg_names, *LAUNCH_OPTIONS, *(name for config in authors for name in config.kwargs)}
        bare = known - self._root.labels - self.applied
        settings = {name: self.config[name] for name in self._names if name in bare}
        settings |= {name: self.config[full] for name in known if (full := f"{site.name}.{name}") in self._names}
        run, site.repeats = unrouted(run), self.repeats
        if not settings and authors:
            return lambda args, kwargs: site.run(*args, **kwargs)
        if not settings:
            return site.repeating_each({}, lambda args, kwargs: run(*args, **kwargs))
        if len(authors) == 1:
            settings = {name: as_value(value) for name, value in authors[0].all_kwargs().items()} | settings
        if authors:
            return site.pinned(settings, args, kwargs)
        launcher = Launcher(kernel)
        chosen = launcher.triton_config({"maxnreg": kwargs.get("maxnreg")} | settings)
        return site.repeating_each(chosen.all_kwargs(), launcher.bound(chosen, run))


class _Hook:
    """The edited code calls its methods."""

    def __init__(self, owner: Overridden, targets: Targets) -> None:
        self._owner, self._targets, self.callee = owner, targets, owner.callee

    def value(self, label: str, value: Any) -> Any:
        for path, name in self._targets[label].items():
            value = _replaced(value, path, self._owner.config[name]) if path else self._owner.config[name]
            if name == label:
                self._owner.applied.add(name)
        return value


def _replaced(value: Any, path: tuple[str, ...], new: Any) -> Any:
    """A container is copied, since the program may hold it."""
    if not path:
        return new
    if type(value) not in (dict, tuple, list):
        return value
    if len(path) == 1 and isinstance(value, dict) and path[0] in value:  # the usual case, and at every call
        return {**value, path[0]: new}
    items = dict(value if isinstance(value, dict) else enumerate(value))
    items |= {key: _replaced(item, path[1:], new) for key, item in items.items() if item_label(key) == path[0]}
    return items if isinstance(value, dict) else type(value)(items.values())


def targets_in(definition: Definition, names: Mapping[str, str]) -> Targets:
    """`names` maps what this function calls each value to what the config calls it."""
    found: Targets = defaultdict(dict)
    for own, name in names.items():
        parts = own.split(".")
        length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in definition.labels), 0)
        if length:
            found[".".join(parts[:length])][tuple(parts[length:])] = name
    return found


def is_common(name: str, helper: Definition, root: Definition) -> bool:
    """Whether a name means the same in a helper of the same module: a global, or an attribute of a method's `self`."""
    base, dot, _ = name.partition(".")
    if dot and "." in helper.code.co_qualname and (base,) == helper.parameters[:1] == root.parameters[:1]:
        return True
    return base not in {*helper.locals, *helper.code.co_freevars, *root.locals, *root.code.co_freevars}


def _may_be_in_helper(root: Definition, name: str) -> bool:
    base, dot, _ = name.partition(".")
    is_local = base.partition("__")[0] in root.locals and not (dot and (base,) == root.parameters[:1])
    return not is_local and name.rpartition(".")[2] not in LAUNCH_OPTIONS


def _with_aliases(definition: Definition, names: Collection[str], targets: Targets) -> Targets:
    """A launch's keyword also sets the variable that is passed for it, so that the grid follows."""
    passed = [pair for call in definition.launches for pair in _keywords(call)]
    for name in names:
        kernel, _, keyword = name.rpartition(".")
        if name in definition.labels or keyword in LAUNCH_OPTIONS:
            continue
        for launched, given, label in passed:
            shared = kernel and any(other != launched and each == label for other, _, each in passed)
            if given in (keyword, None) and (not kernel or kernel in launched) and not shared:
                for found, paths in targets_in(definition, {label if given else f"{label}.{keyword}": name}).items():
                    targets[found] |= paths
    return targets


def _literals(definition: Definition, config: Config) -> Literals:
    """A launch's keyword also sets the same number in its grid."""
    found: dict[int, int] = {}
    for launch in definition.launches:
        prefixes = ["", *(f"{kernel}." for kernel in _kernel_names(launch))]
        for literal in grid_literals(definition, launch):
            values = (config.get(prefix + keyword) for keyword in literal.keywords for prefix in prefixes)
            if size := next((value for value in values if type(value) is int), None):
                found |= {definition.nodes.index(node): size + offset for node, offset in literal.offsets.items()}
    return tuple(found.items())


def _kernel_names(launch: ast.Call) -> frozenset[str]:
    kernel = getattr(launch.func, "value", None)
    return frozenset(getattr(node, "attr", None) or getattr(node, "id", "") for node in syntax.nodes(kernel))


def _keywords(launch: ast.Call) -> Iterator[tuple[frozenset[str], str | None, str]]:
    """For each keyword that is given a variable: the kernel's names, the keyword or None for `**`, and the label."""
    names = _kernel_names(launch)
    for keyword in launch.keywords:
        match keyword.value:
            case ast.Subscript(owner, ast.Constant(key)) if label := label_of(owner):
                yield names, keyword.arg, f"{label}.{item_label(key)}"
            case value if label := label_of(value):
                yield names, keyword.arg, label


@lru_cache(maxsize=1024)
def _overriding(
    definition: Definition, labels: frozenset[str], literals: Literals, follows: bool, outcomes: Outcomes
) -> CodeType:
    """The function's code, with calls to a `_Hook`."""
    known = _unaffected(definition, labels, follows, dict(outcomes)) if outcomes else {}
    sizes = dict(literals)

    def edit(number: int, node: Any) -> Any:
        if number in sizes:
            return ast.Constant(sizes[number])
        if number in known:
            node = _replayed(node, known[number], definition.bindings.get(number, []))
        if number in definition.bindings:
            names = definition.bindings[number]
            return _with_values(
                node, [(n, k) for n in names for k in (n, definition.numbered[number, n]) if k in labels]
            )
        if definition.reads.get(number) in labels:
            return hook_call("value", definition.reads[number], node)
        if follows and isinstance(node, ast.Call) and _may_call_helper(definition, node.func):
            node.func = hook_call("callee", node.func)
        return node

    return definition.compiled(edit)


def _with_values(binding: Any, labels: list[tuple[str, str]]) -> Any:
    """Has the hook replace what is assigned to some names, each of which comes with its label."""
    if isinstance(binding, ast.NamedExpr):
        for _, label in labels:
            binding.value = hook_call("value", label, binding.value)
        return binding
    added = [
        ast.Assign([ast.Name(name, ast.Store())], hook_call("value", label, ast.Name(name, ast.Load())))
        for name, label in labels
    ]
    if not isinstance(binding, ast.FunctionDef | ast.For):
        return [binding, *added]
    binding.body[:0] = added
    return binding


def _may_call_helper(definition: Definition, callee: ast.expr) -> bool:
    """Not a method of a local variable, such as `x.stride`, unless that is `self`."""
    base, dot, _ = (label_of(callee) or "").partition(".")
    is_method = "." in definition.code.co_qualname and (base,) == definition.parameters[:1]
    return bool(base) and (not dot or is_method or base not in definition.locals)


def _unaffected(definition: Definition, labels: Collection[str], follows: bool, outcomes: Any) -> dict[int, Any]:
    """The outcomes of the statements that read nothing which the labels bear on. Such assertions hold."""
    affected = {label.partition(".")[0].partition("__")[0] for label in labels}
    own = set(own_nodes(definition.tree.body))
    statements = {number: node for number, node in enumerate(definition.nodes) if node in own}
    if follows:
        calls = (node.func for node in own if isinstance(node, ast.Call))
        affected |= {call.id for call in calls if isinstance(call, ast.Name) and call.id not in vars(builtins)}

    def reads_affected(node: Any) -> bool:
        read = list(
            syntax.nodes(getattr(node, "test", None) or getattr(node, "iter", None) or getattr(node, "value", None))
        )
        acts = any(isinstance(each, ast.NamedExpr) or getattr(each, "attr", None) == "pop" for each in read)
        return acts or any(getattr(each, "id", None) in affected for each in read)

    count = -1
    while count != (count := len(affected)):
        for node in filter(reads_affected, (each for each in own if isinstance(each, ast.stmt))):
            inside = set(own_nodes(node))
            affected.update(*(names for n, names in definition.bindings.items() if definition.nodes[n] in inside))
    outcomes |= {number: True for number, node in statements.items() if isinstance(node, ast.Assert)}
    return {n: outcomes[n] for n, node in statements.items() if n in outcomes and not reads_affected(node)}


def _replayed(node: Any, outcome: Any, names: list[str]) -> Any:
    if isinstance(node, ast.If | ast.IfExp | ast.Assert):
        node.test = ast.Constant(outcome)
        return node
    targets = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
    return ast.copy_location(ast.Assign([targets], ast.Constant(outcome)), node)
