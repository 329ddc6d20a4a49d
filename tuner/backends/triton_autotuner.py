"""Skipping an autotuner's benchmarks while keeping what its tuning does to a launch's tensors.

Tuning calls the author's hooks, which zero `reset_to_zero`, and programs count on that. When it does so depends on
Triton's version, the pruners and the disk cache, so a copy of the installed autotuner is run to find out.
"""

import copy
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from tuner.backends.launch_hooks import Args, Kwargs, Run

PASSED_OVER = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # tuning goes on to the next config
_ENOUGH_WARPS = 8


class _Stop(Exception):
    """Ends a dry run before it launches, or writes its made-up timings to Triton's disk cache."""


class SkippedTuning:
    """The keys that an autotuner would have tuned by now, each with the configs that it could have chosen."""

    def __init__(self, autotuner: Any, run: Run) -> None:
        self._autotuner, self._run = autotuner, run
        self.skips_all = False  # if so, `run` takes a config that is quick to compile for each new key
        # Kept on the autotuner, beside its cache, so that a forked child inherits both.
        self._skipped: dict[Hashable, Any] = vars(autotuner).setdefault("_tuner_skipped", {})
        self._alternatives: dict[Hashable, list[Any]] = vars(autotuner).setdefault("_tuner_alternatives", {})

    def skip(self, args: Args, kwargs: Kwargs, rank: Callable[[list[Any]], list[Any]]) -> None:
        """If this launch would tune, calls the hooks as tuning would. `rank` orders configs in place of timing them."""
        known = self._skipped | self._autotuner.cache
        after, offered = _dry_run(self._autotuner, known, args, kwargs)
        for key in after.keys() - known.keys():
            self._skipped[key], *self._alternatives[key] = map(copy.copy, rank(offered) or [after[key]])

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The author's launch. It does not tune a skipped key: that would zero a sum later than the program expects."""
        if self.skips_all:
            self.skip(args, kwargs, _quick_to_compile_first)
        while self._skipped:
            self._autotuner.cache.setdefault(*self._skipped.popitem())
        try:
            return self._run(*args, **kwargs)
        except PASSED_OVER:
            for key, others in self._alternatives.items():
                if others and self._autotuner.cache.get(key) is self._autotuner.best_config:
                    self._autotuner.cache[key] = others.pop(0)
                    return self.run(*args, **kwargs)
            raise


def _quick_to_compile_first(configs: list[Any]) -> list[Any]:
    """A thread's code grows with its share of the tile. FLA's kernels compile 3 times faster with 8 warps than 2."""
    return sorted(configs, key=lambda config: -min(config.num_warps, _ENOUGH_WARPS))


def _dry_run(autotuner: Any, known: dict[Hashable, Any], args: Args, kwargs: Kwargs) -> tuple[Any, list[Any]]:
    """The autotuner's cache as this launch would leave it, and the configs that it would time."""
    dry: Any = object.__new__(_stopping_at_best_config(autotuner.__class__))
    vars(dry).update(vars(autotuner), cache=dict(known), do_bench=lambda call, quantiles: call())
    dry.fn = SimpleNamespace(fn=autotuner.fn, run=lambda *args, **kwargs: None)
    offered: list[Any] = []

    def bench(*args: Any, config: Any, **kwargs: Any) -> list[float]:
        if autotuner.user_defined_post_hook and not offered:  # it may be what zeroes a sum, so it runs once
            hookless = copy.copy(config)
            hookless.pre_hook = None
            Autotuner._bench(dry, *args, config=hookless, **kwargs)
        offered.append(config)
        return [0.0, 0.0, 0.0]

    def pre_hook(arguments: Kwargs, **options: Any) -> None:
        autotuner.pre_hook(arguments, **options)
        if options.get("reset_only"):
            raise _Stop

    dry._bench, dry.pre_hook = bench, pre_hook
    with suppress(_Stop):
        Autotuner.run(dry, *args, **kwargs)
    return dry.cache, offered


@cache
def _stopping_at_best_config(kind: type) -> type:
    """`run` sets `best_config` between tuning and launching."""

    def stop(*_: object) -> NoReturn:
        raise _Stop

    return type(kind.__name__, (kind,), {"best_config": property(fset=stop)})


def load_binary(binary: Any) -> None:
    """Loads a compiled kernel onto the card, which raises `OutOfResources` if it does not fit."""
    binary._init_handles()
