"""Launching someone else's Triton kernel with a config of ours: one way for a replay and for a pin."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton

from tuner.capture.launch_key import stable_text
from tuner.core.task import Config, Value

# With the values that Triton takes when it is given none.
LAUNCH_OPTIONS: Config = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}


def as_value(value: Any) -> Value:
    """A parameter's value as a config file holds it. A dtype or a tuple goes by its text."""
    return value if isinstance(value, Value) else stable_text(value)


@dataclass(frozen=True)
class Launcher:
    kernel: Any  # what the autotuner would call, with any heuristics that follow from the config
    configs: Sequence[Any] = ()  # the author's that are valid for this launch

    def triton_config(self, config: Config) -> Any:
        """With the hook of the most similar config of the author's."""
        originals = {(name, as_value(value)): value for own in self.configs for name, value in own.kwargs.items()}
        values = {name: originals.get((name, value), value) for name, value in config.items()}
        options = {name: values.get(name) for name in LAUNCH_OPTIONS}
        hook = self.most_like(values)[0].pre_hook if self.configs else None
        return triton.Config({k: v for k, v in values.items() if k not in options}, **options, pre_hook=hook)

    def most_like(self, values: dict[str, Any]) -> list[Any]:
        """The author's configs, the most similar first."""

        def likeness(own: Any) -> tuple[int, int]:
            same = [name for name, value in own.all_kwargs().items() if name in values and values[name] == value]
            return sum(name not in LAUNCH_OPTIONS for name in same), len(same)

        return sorted(self.configs, key=likeness, reverse=True)

    def bound(self, chosen: Any, run: Callable[..., Any] | None = None) -> Callable[[Sequence[Any], Any], Any]:
        """A launch from its arguments and keywords, among which are `grid` and `warmup`."""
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

    def load(self, chosen: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises what the compiler or the card refuses, while there is a way back."""
        if (binary := self.bound(chosen, run)(args, kwargs | {"warmup": True})) is not None:
            binary._init_handles()


@dataclass(frozen=True)
class Recipe:
    """A launch, less its tensors' data."""

    launcher: Launcher
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    pruner: Callable[..., Any] | None = None
    zeroed: Sequence[str] = field(default_factory=tuple)  # arguments that the author says are added to


def pruned(pruner: Any, configs: Sequence[Any], names: Sequence[str], args: Sequence[Any], kwargs: Any) -> list[Any]:
    """What the author's `early_config_prune` keeps. It gets copies, since some edit what they are given."""
    if pruner is None:
        return list(configs)
    copies = [copy.copy(config) for config in configs]
    for config in copies:
        config.kwargs = dict(config.kwargs)
    return list(pruner(copies, dict(zip(names, args, strict=False)), **kwargs))
