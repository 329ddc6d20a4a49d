"""Triton kernels as their authors launch them: bare, or under an autotuner."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction

from tuner.backends.launch_hooks import Args, Kwargs, Route, Run, thread
from tuner.backends.pinned_launch import repeating
from tuner.backends.triton_autotuner import PASSED_OVER, SkippedTuning
from tuner.capture.kernel_globals import KernelGlobals
from tuner.capture.launch_key import LaunchKeys, Role, Sizes, digest, facts, stable_text
from tuner.capture.launcher import (
    Launcher,
    Recipe,
    as_value,
    heuristics_of,
    most_like,
    pruned,
    with_heuristics,
)
from tuner.capture.seeds import seeds_of
from tuner.capture.site import ANY_SEED, ID, MAX_SHOWN, NOT_TUNED, LaunchInfo, Site, Untunable
from tuner.capture.spaces import triton_space
from tuner.core.source_hash import code_hash
from tuner.core.task import Config, Shape
from tuner.core.template import RESERVED, module_name
from tuner.formats.capture import LAUNCH_OPTIONS

_MAX_SITES, _MAX_BINARIES = 8192, 64
_sites: dict[int, "PlainSite"] = {}  # by the kernel's id, which the site's hold on the kernel keeps valid


class PlainSite(Site):
    """A kernel with no autotuner. The host code may derive the grid from any constant, so only launch options vary.

    A launch's id hashes its arguments. If the kernel reads other values, a hyphen and the hash of those follow.
    """

    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        self._layers = [kernel]  # from the outside in
        while not inspect.isfunction(self._layers[-1].fn):
            self._layers.append(self._layers[-1].fn)
        self.innermost, function = self._layers[-1], self._layers[-1].fn
        self.name, self.module, self.arg_names = function.__name__, module_of(function), kernel.arg_names
        self.interpreted = isinstance(self.innermost, InterpretedFunction)
        self._parameters = inspect.signature(function).parameters
        self.constants = {name for name, p in self._parameters.items() if "constexpr" in str(p.annotation)}
        self._integers = Role.DATUM  # launch options that suit one count or seed suit the next
        self._keys = LaunchKeys(self.arg_names, self._role)
        self._heuristics = heuristics_of(kernel.fn)  # those around the autotuner have made arguments already
        self._code = [self.innermost, *(heuristic for _, heuristic in self._heuristics)]
        self._first_globals = KernelGlobals(self._code)  # as they were when `source` was hashed
        self._readers = dict(self._first_globals.readers)
        self._first_reading = self._read_globals()

    @cached_property
    def source(self) -> str:
        return code_hash(self.innermost)

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        key = self._keys.latest(args, kwargs) or self._keys(args, kwargs)
        return (key, self._read_globals()) if self._readers else key

    def _read_globals(self) -> tuple[Hashable, ...]:
        return tuple([read() for read in self._readers.values()])

    def _role(self, name: str) -> Role:
        if name == "grid":
            return Role.GRID
        return Role.CONSTANT if name in self.constants or name not in self._parameters else self._integers

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        named = self.named(args, kwargs)
        known: dict[str, Any] = {name: facts(value, self._role(name)) for name, value in named.items()}
        tensors = [value for value in named.values() if isinstance(value, Tensor)]
        shape: Shape = {"size": "x".join(map(str, max(tensors, key=Tensor.numel).shape)) or "1"} if tensors else {}
        shown = list(dict.fromkeys([*getattr(self.kernel, "keys", ()), *self.arg_names]))
        shown = [name for name in shown if type(known.get(name)) is int and _may_show(name)]
        shape |= {name: known[name] for name in shown[:MAX_SHOWN]}
        id, others = digest(stable_text(sorted(known.items())), 10), self._other_values(named)
        return shape | {ID: f"{id}-{digest(repr(others), 6)}" if others else id}

    def sizes(self, args: Args, kwargs: Kwargs) -> Sizes:
        named = self.named(args, kwargs)
        varying, fixed = [], []
        for name, value in sorted(named.items()):
            if (role := self._role(name)) is Role.CONSTANT and not isinstance(value, Tensor):
                fixed.append((name, facts(value, role)))
            elif role is not Role.DATUM or type(value) is not int:
                varying.append((name, facts(value, role)))
        return Sizes.of(tuple(varying), (fixed, self._other_values(named)))

    def family(self, args: Args, kwargs: Kwargs) -> str:
        """With the kernel, as a host function's pin names a launch."""
        return f"{self.source}-{self.sizes(args, kwargs).family}"

    def _other_values(self, named: Kwargs) -> list[str]:
        """What the kernel reads besides its arguments."""
        now, first = self._globals(named), self._first_globals.helpers
        replaced = [] if now.helpers[: len(first)] == first else now.helpers  # `source` has the first ones
        return [*now.values, *replaced, *map(stable_text, self._heuristic_facts(named))]

    def _globals(self, named: Kwargs) -> KernelGlobals:
        """With those of the functions and objects that are passed as constants."""
        passed = [named[name] for name in sorted(self.constants & named.keys()) if _may_hold_values(named[name])]
        if not passed and not self._globals_changed():
            return self._first_globals
        now = KernelGlobals([*self._code, *passed])
        self._readers |= now.readers
        return now

    def _globals_changed(self) -> bool:
        return self._read_globals()[: len(self._first_reading)] != self._first_reading

    def _heuristic_facts(self, named: Kwargs) -> tuple[Hashable, ...]:
        return ()

    def find_pin(self, pins: Mapping[str, Config], id: str, args: Args, kwargs: Kwargs) -> str:
        """A pin whose id has no hash of the globals, though the kernel reads some, is from a capture that kept none.

        It is used if the source fixes their values, or if its constants are the author's, which suit any values.
        """
        if id in pins:
            return id
        bare = id.partition("-")[0]
        if bare in pins and not self._globals_changed():
            if self._globals(self.named(args, kwargs)).follow_from_source() or self._is_authors(
                pins[bare], args, kwargs
            ):
                return bare
            raise Untunable("its pin does not say which values of its globals it was tuned for; capture it again")
        tuned = any(other.partition("-")[0] == bare for other in pins)
        raise Untunable("tuned for other values of its globals or heuristics" if tuned else NOT_TUNED)

    def _is_authors(self, config: Config, args: Args, kwargs: Kwargs) -> bool:
        own = [config.all_kwargs() for config in self._launcher(args, kwargs).configs] or [{}]
        given = self.defaults() | self.named(args, kwargs)
        constants = [name for name in config if name in self._parameters]
        return any(all(as_value((given | each).get(name)) == config[name] for name in constants) for each in own)

    def defaults(self) -> Kwargs:
        return {name: p.default for name, p in self._parameters.items() if p.default is not p.empty}

    def prepare(self, args: Args) -> None:
        if getattr(self.innermost, "is_gluon", bool)():
            raise Untunable("it is a Gluon kernel, whose layouts fix its launch options")
        if any(isinstance(layer, Autotuner) for layer in self._layers[1:]):
            raise Untunable("it has one autotuner inside another")

    def info(self, args: Args, kwargs: Kwargs) -> LaunchInfo:
        # An option that the kernel also reads is a constant like any other.
        names = [name for name in LAUNCH_OPTIONS if name not in self._parameters and name != "num_ctas"]
        default = {name: as_value(kwargs.get(name, LAUNCH_OPTIONS[name])) for name in names}
        recipe = Recipe(self._launcher(args, kwargs), args, kwargs)
        return LaunchInfo(recipe, default, [default], self._given(args, kwargs), partial(triton_space, [default]))

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        launcher = self._launcher(args, kwargs)
        chosen = launcher.load(launcher.checked(config), self.run, args, kwargs)
        return self._repeating(self.kernel, chosen.all_kwargs(), launcher.bound(chosen, self.run))

    def authors(self, fastest: Sequence[Config], winner: Config, args: Args, kwargs: Kwargs) -> Route:
        return self._repeating(self.kernel, {}, super().authors(fastest, winner, args, kwargs))

    def _repeating(self, function: Any, settings: Kwargs, launch: Route) -> Route:
        return repeating(function, settings, launch) if self.repeats else launch

    def repeating_each(self, settings: Kwargs, launch: Route) -> Route:
        """For a route that takes launches of any shape: it repeats each binary's."""
        if not self.repeats:
            return launch
        keys, routes = LaunchKeys(self.arg_names, self._role, sizes=False), dict[Hashable, Route]()

        def route(args: Args, kwargs: Kwargs) -> Any:
            key = keys.latest(args, kwargs) or keys(args, kwargs), self._read_globals() if self._readers else ()
            if (found := routes.get(key)) is None:
                if len(routes) >= _MAX_BINARIES:
                    return launch(args, kwargs)
                found = routes[key] = repeating(self.kernel, settings, launch)
            return found(args, kwargs)

        return route

    def _launcher(self, args: Args, kwargs: Kwargs) -> Launcher:
        return Launcher(self.kernel)

    def _given(self, args: Args, kwargs: Kwargs) -> Config:
        named = self.named(args, kwargs)
        return {name: named[name] for name in named if name in self.constants and isinstance(named[name], int | str)}


class AutotunedSite(PlainSite):
    """A kernel under `triton.autotune`. The constants that its configs set may vary too."""

    _seeds: Collection[str] = ()  # parameters whose values do not count. Only its `_seedless` copy has any.

    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        # A launch option that the kernel reads is a constant too.
        constants = any(config.kwargs for config in kernel.configs) or LAUNCH_OPTIONS.keys() & self._parameters
        resets = kernel.reset_to_zero or kernel.user_defined_pre_hook
        self._integers = Role.SIZE if constants or resets else Role.DATUM
        self._has_hooks = bool(resets or kernel.user_defined_post_hook)  # so tuning may change what a launch is given
        self._ranked: dict[str, list[Any]] = {}  # the configs, by those that were preferred
        self.tunes = len(kernel.configs) > 1
        self._tuning = SkippedTuning(kernel, run)
        self.run = self._tuning.run

    @cached_property
    def source(self) -> str:
        """With the configs and all that bears on them, since an author may drop one for being wrong."""
        configs = self.kernel.configs
        hooks = tuple(dict.fromkeys(config.pre_hook for config in configs))
        listed = stable_text([sorted(config.all_kwargs().items()) for config in configs])
        return code_hash(*self._code, *hooks, self.kernel.early_config_prune, listed)

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        key = PlainSite.key(self, args, kwargs)
        if not self._has_hooks and not self._heuristics:
            return key
        named = self.named(args, kwargs)
        # The hooks run for each new value of the autotuner's `key`, a float's too.
        return key, self._heuristic_facts(named), self._has_hooks and tuple(map(named.get, self.kernel.keys))

    def _role(self, name: str) -> Role:
        return Role.DATUM if name in self._seeds else super()._role(name)

    @cached_property
    def _seedless(self) -> "AutotunedSite | None":
        """A copy for which seeds do not count. There is none if a pruner or a hook could read one."""
        autotuner = self.kernel
        is_read = self._has_hooks or autotuner.early_config_prune or any(each.pre_hook for each in autotuner.configs)
        if is_read or self._integers is Role.DATUM:
            return None
        site = copy.copy(self)
        site._seeds = seeds_of(self.innermost) - {*autotuner.keys, *self.constants}
        site._keys = LaunchKeys(self.arg_names, site._role)
        return site if site._seeds else None

    def seedless_key(self, args: Args, kwargs: Kwargs) -> Hashable:
        site, kwargs = self._without_seeds(args, kwargs)
        return site.key(args, kwargs)

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        site, kwargs = self._without_seeds(args, kwargs)
        shape = PlainSite.shape(site, args, kwargs)
        id = shape.pop(ID)
        return shape | {name: ANY_SEED for name in sorted(site._seeds) if _may_show(name)} | {ID: id}

    def sizes(self, args: Args, kwargs: Kwargs) -> Sizes:
        site, kwargs = self._without_seeds(args, kwargs)
        return PlainSite.sizes(site, args, kwargs)

    def seeded_id(self, args: Args, kwargs: Kwargs) -> str | None:
        return str(super().shape(args, kwargs)[ID]) if self._seedless else None

    def _without_seeds(self, args: Args, kwargs: Kwargs) -> tuple["AutotunedSite", Kwargs]:
        """The site and keywords that describe this launch. Seeds count after all if its grid cannot be computed.

        An offset into the random stream may size the grid too. So the grid counts, with tiles of 1 to avoid rounding.
        """
        if site := self._seedless:
            with suppress(Exception):
                if callable(grid := kwargs["grid"]):
                    named = dict(zip(self.arg_names, args, strict=False)) | kwargs | self._unit_tiles
                    grid = grid(with_heuristics(self._heuristics, named))
                return site, kwargs | {"grid": tuple(map(int, grid))}
        return self, kwargs

    @cached_property
    def _unit_tiles(self) -> Kwargs:
        """The first config, with 1 for each integer constant."""
        first = self.kernel.configs[0]
        return dict(first.all_kwargs()) | {name: 1 for name, value in first.kwargs.items() if type(value) is int}

    def _heuristic_facts(self, named: Kwargs) -> tuple[Hashable, ...]:
        """What the heuristics give with the first config. They may read anything, such as a float or a file."""
        try:
            values = with_heuristics(self._heuristics, named | self.kernel.configs[0].all_kwargs())
        except Exception:  # that config is one that the pruner drops
            return ()
        return tuple(facts(values[name], self._role(name)) for name, _ in self._heuristics)

    def run_recorded(self, args: Args, kwargs: Kwargs, save: Callable[[], None]) -> Callable[[], Any]:
        """If tuning may zero a tensor, the inputs are saved after it, just before the launch that counts."""
        if not self._has_hooks:
            return super().run_recorded(args, kwargs, save)
        hooks, pending = self.innermost.pre_run_hooks, [save]

        def save_once(*args: Any, **kwargs: Any) -> None:
            if pending and thread.inside and not thread.benchmarking:
                pending.pop()()

        def launch() -> Any:
            hooks.append(save_once)
            try:
                return self.run(*args, **kwargs)
            finally:
                hooks.remove(save_once)

        return launch

    def info(self, args: Args, kwargs: Kwargs) -> LaunchInfo:
        launcher, best = self._launcher(args, kwargs), self.kernel.best_config
        every = [best, *launcher.configs, *self.kernel.configs]
        if any(config.ir_override for config in every):
            raise Untunable("its configs replace its code, through ir_override")
        names = dict.fromkeys([*(name for config in every for name in config.kwargs), *LAUNCH_OPTIONS])
        if all(config.num_ctas == 1 for config in every):
            del names["num_ctas"]
        fallbacks = LAUNCH_OPTIONS | self.defaults() | kwargs
        default, *others = ({n: as_value((fallbacks | c.all_kwargs()).get(n)) for n in names} for c in every)
        recipe = Recipe(launcher, args, kwargs, self.kernel.early_config_prune, self.kernel.reset_to_zero)
        authors, space = others[: len(launcher.configs)], partial(triton_space, [default, *others])
        return LaunchInfo(recipe, default, authors, self._given(args, kwargs), space)

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        launcher = self._launcher(args, kwargs)
        return self._route(
            launcher, launcher.load(launcher.checked(config), self.kernel.fn.run, args, kwargs), args, kwargs
        )

    def allows(self, config: Config, args: Args, kwargs: Kwargs) -> bool:
        every, pruner = self.kernel.configs, self.kernel.early_config_prune
        ours = self._launcher(args, kwargs).triton_config(config)
        if ours.pre_hook is not Launcher(self.kernel.fn, every).triton_config(config).pre_hook:
            return False  # the pruner has dropped the configs whose hook it needs
        try:
            kept = pruned(pruner if self.tunes else None, [*every, ours], self.arg_names, args, kwargs)
        except Exception:  # it knows only the author's values
            return False
        return any(each.all_kwargs() == ours.all_kwargs() for each in kept)

    def authors(self, fastest: Sequence[Config], winner: Config, args: Args, kwargs: Kwargs) -> Route:
        launcher, preferred = self._launcher(args, kwargs), fastest or [winner]
        if (ranked := self._ranked.get(key := repr(preferred))) is None:
            ranked = launcher.ranked(preferred)
            if not self.kernel.early_config_prune:
                self._ranked[key] = ranked
        for config in ranked:
            with suppress(*PASSED_OVER):
                return self._route(launcher, launcher.load(config, self.kernel.fn.run, args, kwargs), args, kwargs)
        return Site.authors(self, fastest, winner, args, kwargs)

    def never_tune(self) -> None:
        self._tuning.skips_all = True

    def _route(self, launcher: Launcher, chosen: Any, args: Args, kwargs: Kwargs) -> Route:
        autotuner = self.kernel
        launch: Route = launcher.bound(chosen)
        if chosen.pre_hook is None:
            launch = self._repeating(autotuner.fn, chosen.all_kwargs(), launch)
        self._tuning.skip(args, kwargs, partial(most_like, chosen.all_kwargs()))

        def route(args: Args, kwargs: Kwargs) -> Any:
            autotuner.best_config = chosen  # host code may read it, to learn how many blocks wrote
            return launch(args, kwargs)

        return route

    def _launcher(self, args: Args, kwargs: Kwargs) -> Launcher:
        autotuner = self.kernel
        pruner = autotuner.early_config_prune if len(autotuner.configs) > 1 else None  # one config is never pruned
        return Launcher(autotuner.fn, pruned(pruner, autotuner.configs, self.arg_names, args, kwargs))


def site_of(kernel: Any, run: Run) -> PlainSite:
    """For a launch inside a host function that is being recorded or varied."""
    if id(kernel) not in _sites:
        if len(_sites) >= _MAX_SITES:
            _sites.clear()
        _sites[id(kernel)] = (AutotunedSite if isinstance(kernel, Autotuner) else PlainSite)(kernel, run)
    return _sites[id(kernel)]


def _may_show(parameter: str) -> bool:
    """Whether it can be the name of a dimension."""
    return parameter.lower() not in ("size", ID, *RESERVED)


def _may_hold_values(constant: Any) -> bool:
    """Whether it is, or holds, a function or an object of the program's, whose text does not show what is in it."""
    if isinstance(constant, tuple | list):
        return any(map(_may_hold_values, constant))
    if type(constant).__name__ == "constexpr":
        return _may_hold_values(constant.value)
    to_text: object = type(constant).__repr__
    return callable(constant) or to_text is object.__repr__


def module_of(function: Any) -> str:
    """A script goes by its file's name, in a spawned child too."""
    name = function.__module__
    is_script = name in ("__main__", "__mp_main__") or name not in sys.modules
    return module_name(Path(function.__code__.co_filename))[1] if is_script else str(name)
