"""Launches a captured Triton kernel with a given config. A replay and a pin both go through it."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton

from tuner.backends.pinned_launch import search_cache
from tuner.backends.triton_autotuner import load_binary
from tuner.capture.launch_key import stable_text
from tuner.core.errors import TunerError
from tuner.core.task import Config, Value
from tuner.formats.capture import LAUNCH_OPTIONS, constants_of

_UNLIKE = 100.0  # the distance of two unequal values that are no sizes, which outweighs any ratio of sizes

Heuristics = list[tuple[str, Callable[[dict[str, Any]], Any]]]


def as_value(value: Any) -> Value:
    """A parameter's value as a config file holds it. A dtype or a tuple goes by its text."""
    return value if isinstance(value, Value) else stable_text(value)


@dataclass(frozen=True)
class Launcher:
    kernel: Any  # what the autotuner would call, with any heuristics that follow from the config
    configs: Sequence[Any] = ()  # the author's that are valid for this launch

    def triton_config(self, config: Config) -> Any:
        """The `triton.Config` for these values, with the `pre_hook` that they need."""
        originals = {(name, as_value(value)): value for own in self.configs for name, value in own.kwargs.items()}
        values = {name: originals.get((name, value), value) for name, value in config.items()}
        options = {name: values.get(name) for name in LAUNCH_OPTIONS}
        hook = _pre_hook_for(values, self.configs) if any(own.pre_hook for own in self.configs) else None
        return triton.Config({k: v for k, v in values.items() if k not in options}, **options, pre_hook=hook)

    def bound(self, chosen: Any, run: Callable[..., Any] | None = None) -> Callable[[Sequence[Any], Any], Any]:
        """A function that launches with this config, given the arguments and keywords, `grid` and `warmup` included."""
        names, run, hook = self.kernel.arg_names, run or self.kernel.run, chosen.pre_hook
        settings = chosen.all_kwargs()
        uncapped = "maxnreg" not in settings
        first = min((names.index(name) for name in settings if name in names), default=len(names))

        def launch(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            kwargs = {**kwargs, **settings}
            if uncapped and "maxnreg" in kwargs:
                del kwargs["maxnreg"]
            if len(args) > first:  # the host code gives by position a constant that the space takes over
                args = [*(kwargs.pop(name, arg) for name, arg in zip(names, args, strict=False)), *args[len(names) :]]
            if hook is not None:
                hook(dict(zip(names, args, strict=False)) | kwargs)
            return run(*args, **kwargs)

        return launch

    def checked(self, config: Config) -> Any:
        """As `triton_config`, for values that may come from an edited file."""
        known = {*self.kernel.arg_names, *LAUNCH_OPTIONS, *(name for own in self.configs for name in own.kwargs)}
        for name in config.keys() - known:
            raise TunerError(f"the kernel has no parameter {name}")
        return self.triton_config(config)

    def ranked(self, preferred: Sequence[Config]) -> list[Any]:
        """The author's configs: the `preferred` in their order, and then those most like the first of them."""
        wanted = [{k: v for k, v in config.items() if v is not None} for config in preferred]

        def place(own: Any) -> int:
            values = {name: as_value(value) for name, value in own.all_kwargs().items()}
            same = (at for at, each in enumerate(wanted) if all(each.get(k, v) == v for k, v in values.items()))
            return next(same, len(wanted))

        return sorted(most_like(self.triton_config(preferred[0]).all_kwargs(), self.configs), key=place)

    def load(self, chosen: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compiles and loads the kernel without launching it, so that a failure does no harm. Returns the config."""
        compiled = copy.copy(chosen)
        if not _has_descriptor([*args, *kwargs.values()]):  # whose block is all that a hook changes of a binary
            compiled.pre_hook = None
        with search_cache():
            if (binary := self.bound(compiled, run)(args, kwargs | {"warmup": True})) is not None:
                load_binary(binary)
        return chosen


def _has_descriptor(values: Iterable[Any]) -> bool:
    return any(_has_descriptor(v) if isinstance(v, tuple | list) else hasattr(v, "block_shape") for v in values)


def most_like(values: dict[str, Any], configs: Iterable[Any], names: Iterable[str] | None = None) -> list[Any]:
    """The configs, nearest to these values first: by constants, then by launch options. Sizes compare by ratio."""
    compared = list(values if names is None else names)

    def distance(config: Any) -> tuple[float, ...]:
        own = config.all_kwargs()
        constants = [_distance(values[name], own.get(name)) for name in compared if name not in LAUNCH_OPTIONS]
        options = [_distance(values[name], own.get(name)) for name in compared if name in LAUNCH_OPTIONS]
        return sum(constants), sum(options)

    return sorted(configs, key=distance)


def changed_tiles(config: Config, authors: Sequence[Config]) -> list[tuple[int, int]]:
    """Each integer constant that differs, with the author's value, from their config that differs in the fewest."""

    def changes(own: Config) -> list[tuple[int, int]]:
        pairs = ((value, own.get(n)) for n, value in constants_of(config).items())
        return [(a, b if type(b) is int and b > 0 else 1) for a, b in pairs if type(a) is int and a > 0 and a != b]

    return min(map(changes, authors or [{}]), key=len)


def _distance(ours: Any, theirs: Any) -> float:
    if all(type(value) in (int, float) and value > 0 for value in (ours, theirs)):
        return abs(math.log2(ours / theirs))
    return 0.0 if ours == theirs else _UNLIKE


def _pre_hook_for(values: dict[str, Any], configs: Sequence[Any]) -> Any:
    """The hook of the nearest config, judged first by the parameters whose value decides the author's hook.

    If the author zeroes the output whenever `SPLIT_K` exceeds 1, a new config with a larger one needs that hook,
    whichever config its blocks are like. Where parameters disagree, a hook goes before none.
    """
    ranked = most_like(values, configs)
    if not ranked or all(values.get(name) == value for name, value in ranked[0].all_kwargs().items()):
        return ranked[0].pre_hook if ranked else None
    votes = []
    for name in values:
        pairs = {(as_value(own.all_kwargs().get(name)), own.pre_hook) for own in configs}
        if len(pairs) == len(dict(pairs)):  # each value of it goes with one hook
            votes.append(most_like(values, ranked, [name])[0])
    hooked = [own for own in ranked if own.pre_hook and any(own is vote for vote in votes)]
    return (hooked or votes or ranked)[0].pre_hook


def heuristics_of(kernel: Any) -> Heuristics:
    """Those of the `triton.heuristics` around a kernel, in the order in which they run."""
    inner = heuristics_of(kernel.fn) if hasattr(kernel, "fn") else []
    return [*getattr(kernel, "values", {}).items(), *inner]


def with_heuristics(heuristics: Heuristics, arguments: dict[str, Any]) -> dict[str, Any]:
    for name, heuristic in heuristics:
        arguments = arguments | {name: heuristic(dict(arguments))}
    return arguments


@dataclass(frozen=True)
class Recipe:
    """All that it takes to repeat a launch, except its tensors' data. Stored captures hold it by this name."""

    launcher: Launcher
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    pruner: Callable[..., Any] | None = None
    zeroed: Sequence[str] = field(default_factory=tuple)  # arguments that the author says are added to

    def has_empty_grid(self, config: Config, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether no program runs, as on an empty batch. `args` and `kwargs` are the recipe's, with tensors in them."""
        kernel, grid = self.launcher.kernel, kwargs["grid"]
        try:
            if callable(grid):
                named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
                grid = grid(with_heuristics(heuristics_of(kernel), named | config))
            return 0 in map(int, grid)
        except Exception:  # it reads a tensor's data, or a default argument
            return False


def pruned(pruner: Any, configs: Sequence[Any], names: Sequence[str], args: Sequence[Any], kwargs: Any) -> list[Any]:
    """What the author's `early_config_prune` keeps. It gets copies, since some edit what they are given."""
    if pruner is None:
        return list(configs)
    copies = [copy.copy(config) for config in configs]
    for config in copies:
        config.kwargs = dict(config.kwargs)
    return list(pruner(copies, dict(zip(names, args, strict=False)), **kwargs))
