"""Triton kernels as their authors launch them: bare, or under an autotuner."""

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction

from tuner.capture.hooks import Route, Run
from tuner.capture.launch_key import Role, facts, key_function, stable_text
from tuner.capture.launcher import LAUNCH_OPTIONS, Launcher, Recipe, as_value, pruned
from tuner.capture.site import ID, MAX_SHOWN, Args, Kwargs, Seen, Site, Untunable, digest
from tuner.capture.spaces import triton_space
from tuner.core.source_hash import source_hash
from tuner.core.task import Config, Shape
from tuner.core.template import RESERVED, module_name


class PlainSite(Site):
    """The host code may derive the grid and the buffers from any constant, so only launch options vary."""

    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        self._layers = [kernel]  # from the outside in
        while not inspect.isfunction(self._layers[-1].fn):
            self._layers.append(self._layers[-1].fn)
        function = self._layers[-1].fn
        self.name, self.module, self.arg_names = function.__name__, _module_of(function), kernel.arg_names
        self.interpreted = isinstance(self._layers[-1], InterpretedFunction)
        self._parameters = inspect.signature(function).parameters
        self._constants = {name for name, p in self._parameters.items() if "constexpr" in str(p.annotation)}
        self._integers = Role.DATUM  # launch options that suit one count or seed suit the next
        self._keys: dict[Hashable, Callable[..., Hashable]] = {}

    @cached_property
    def source(self) -> str:
        return source_hash(self._layers[-1])

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        values = (*args, *kwargs.values())
        form = (*kwargs, *map(type, values))
        if (function := self._keys.get(form)) is None:
            function = self._keys[form] = key_function(values, [*map(self._role, self.named(args, kwargs))])
        return function, function(*values)

    def _role(self, name: str) -> Role:
        if name == "grid":
            return Role.GRID
        return Role.CONSTANT if name in self._constants or name not in self._parameters else self._integers

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        known: dict[str, Any] = {name: facts(v, self._role(name)) for name, v in self.named(args, kwargs).items()}
        tensors = [value for value in self.named(args, kwargs).values() if isinstance(value, Tensor)]
        shape: Shape = {"size": "x".join(map(str, max(tensors, key=Tensor.numel).shape)) or "1"} if tensors else {}
        shown = list(dict.fromkeys([*getattr(self.kernel, "keys", ()), *self.arg_names]))
        shown = [name for name in shown if type(known.get(name)) is int and name.lower() not in ("size", ID, *RESERVED)]
        shape |= {name: known[name] for name in shown[:MAX_SHOWN]}
        return shape | {ID: digest(stable_text(sorted(known.items())), 10)}

    def prepare(self, args: Args, kwargs: Kwargs) -> None:
        if getattr(self._layers[-1], "is_gluon", bool)():
            raise Untunable("it is a Gluon kernel, whose layouts fix its launch options")
        if any(isinstance(layer, Autotuner) for layer in self._layers[1:]):
            raise Untunable("it has one autotuner inside another")

    def seen(self, args: Args, kwargs: Kwargs) -> Seen:
        # An option that the kernel also reads is a constant like any other.
        names = [name for name in LAUNCH_OPTIONS if name not in self._parameters and name != "num_ctas"]
        default = {name: as_value(kwargs.get(name, LAUNCH_OPTIONS[name])) for name in names}
        recipe = Recipe(Launcher(self.kernel), args, kwargs)
        return Seen(recipe, default, [default], self._given(args, kwargs), partial(triton_space, [default]))

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        return self._loaded(Launcher(self.kernel), config, self.run, args, kwargs)[1]

    def _loaded(self, launcher: Launcher, config: Config, run: Run, args: Args, kwargs: Kwargs) -> tuple[Any, Route]:
        for name in config.keys() - {
            *self.arg_names,
            *LAUNCH_OPTIONS,
            *(k for c in launcher.configs for k in c.kwargs),
        }:
            raise Untunable(f"the kernel has no parameter {name}")
        chosen = launcher.triton_config(config)
        launcher.load(chosen, run, args, kwargs)
        return chosen, launcher.bound(chosen, run)

    def _given(self, args: Args, kwargs: Kwargs) -> Config:
        named = self.named(args, kwargs)
        return {name: named[name] for name in named if name in self._constants and isinstance(named[name], int | str)}


class AutotunedSite(PlainSite):
    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        # A launch option that the kernel reads is a constant too, and what is reset is reset for each new key.
        constants = any(config.kwargs for config in kernel.configs) or LAUNCH_OPTIONS.keys() & self._parameters
        resets = kernel.reset_to_zero or kernel.user_defined_pre_hook
        self._integers = Role.SIZE if constants or resets else Role.DATUM
        self._authors_run, self.run = run, self._unpinned
        # By the keys that the autotuner would have tuned but for a pin: the configs that it might have chosen.
        self._skipped: dict[Hashable, list[Any]] = {}

    @cached_property
    def source(self) -> str:
        """With the configs and all that bears on them, since an author may drop one for being wrong."""
        configs = self.kernel.configs
        hooks = tuple(dict.fromkeys(config.pre_hook for config in configs))
        heuristics = [function for layer in self._layers[1:] for function in getattr(layer, "values", {}).values()]
        listed = stable_text([sorted(config.all_kwargs().items()) for config in configs])
        return source_hash(self._layers[-1], *heuristics, *hooks, self.kernel.early_config_prune, listed)

    def prepare(self, args: Args, kwargs: Kwargs) -> None:
        super().prepare(args, kwargs)
        if self._would_tune(args, kwargs):
            self._reset(self._launcher(args, kwargs).configs, args, kwargs)

    def seen(self, args: Args, kwargs: Kwargs) -> Seen:
        launcher, best = self._launcher(args, kwargs), self.kernel.best_config
        every = [best, *launcher.configs, *self.kernel.configs]
        if any(config.ir_override for config in every):
            raise Untunable("its configs replace its code, through ir_override")
        names = dict.fromkeys([*(name for config in every for name in config.kwargs), *LAUNCH_OPTIONS])
        if all(config.num_ctas == 1 for config in every):
            del names["num_ctas"]
        fallbacks = {name: p.default for name, p in self._parameters.items() if p.default is not p.empty}
        fallbacks = LAUNCH_OPTIONS | fallbacks | kwargs
        default, *others = ({n: as_value((fallbacks | c.all_kwargs()).get(n)) for n in names} for c in every)
        recipe = Recipe(launcher, args, kwargs, self.kernel.early_config_prune, self.kernel.reset_to_zero)
        authors, space = others[: len(launcher.configs)], partial(triton_space, [default, *others])
        return Seen(recipe, default, authors, self._given(args, kwargs), space)

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        autotuner, launcher = self.kernel, self._launcher(args, kwargs)
        chosen, launch = self._loaded(launcher, config, autotuner.fn.run, args, kwargs)
        if self._would_tune(args, kwargs):
            configs = launcher.most_like(chosen.all_kwargs())
            self._reset(configs, args, kwargs)
            self._skipped[self._tuning_key(args, kwargs)] = configs

        def route(args: Args, kwargs: Kwargs) -> Any:
            autotuner.best_config = chosen  # host code may read it, to learn how many blocks wrote
            return launch(args, kwargs)

        return route

    def _unpinned(self, /, *args: Any, **kwargs: Any) -> Any:
        """Tuning zeroes and overwrites tensors, so it must not happen later than the program expects it."""
        if self._skipped:
            for config in self._skipped.pop(key := self._tuning_key(args, kwargs), ()):
                with suppress(Exception):
                    Launcher(self.kernel.fn).load(config, self.kernel.fn.run, args, kwargs)
                    self.kernel.cache.setdefault(key, config)
                    break
        return self._authors_run(*args, **kwargs)

    def _tuning_key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """As `Autotuner.run` makes it."""
        named = {name: value for name, value in self.named(args, kwargs).items() if name in self.arg_names}
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        return *(named[name] for name in self.kernel.keys if name in named), *dtypes

    def _would_tune(self, args: Args, kwargs: Kwargs) -> bool:
        if len(self.kernel.configs) == 1:
            return False
        key = self._tuning_key(args, kwargs)
        return key not in self.kernel.cache and key not in self._skipped

    def _reset(self, configs: Sequence[Any], args: Args, kwargs: Kwargs) -> None:
        """As the autotuner does between tuning and launching. A program may count on it for `reset_to_zero`."""
        if len(configs) > 1:
            self.kernel.pre_hook(self.named(args, kwargs) | configs[0].all_kwargs(), reset_only=True)

    def _launcher(self, args: Args, kwargs: Kwargs) -> Launcher:
        autotuner = self.kernel
        pruner = autotuner.early_config_prune if len(autotuner.configs) > 1 else None  # as Triton has it
        return Launcher(autotuner.fn, pruned(pruner, autotuner.configs, self.arg_names, args, kwargs))


def _module_of(function: Any) -> str:
    """A script goes by its file's name, in a spawned child too."""
    name = function.__module__
    is_script = name in ("__main__", "__mp_main__") or name not in sys.modules
    return module_name(Path(function.__code__.co_filename))[1] if is_script else str(name)
