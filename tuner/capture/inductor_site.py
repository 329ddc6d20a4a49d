"""The kernels that `torch.compile` generates.

A recording holds one as a plain Triton kernel, typed and specialised as Inductor has it, so that the binary that is
gated and timed is the one that a pin runs.
"""

import re
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from tuner.backends.inductor import GeneratedKernel
from tuner.backends.launch_hooks import Args, Kwargs, Route, Run
from tuner.capture.kernel_text import ExpressionGrid, KernelText
from tuner.capture.launcher import Launcher, Recipe
from tuner.capture.site import ID, MAX_SHOWN, LaunchInfo, Site, Untunable, digest
from tuner.capture.spaces import inductor_space
from tuner.core.task import Config, Shape
from tuner.formats.capture import INDUCTOR


class InductorSite(Site):
    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        self._generated = GeneratedKernel(kernel)
        self._full_name = kernel.fn.__name__
        self.name = re.sub(r"_\d+$", "", self._full_name)  # the number is its place in one graph
        self.module, self.interpreted = INDUCTOR, self._generated.interpreted
        self.arg_names = list(kernel.fn.arg_names)
        kinds = enumerate(map(self._generated.signature.get, self.arg_names))
        self._sizes = [index for index, kind in kinds if kind in ("i32", "i64")]

    @cached_property
    def source(self) -> str:
        """Stored pins are found by this, so the text that is hashed must not change."""
        text, kernel = KernelText.source_of(self.kernel.fn)[0].replace(self._full_name, self.name), self._generated
        return digest(f"[{text!r}, _Meta(signature={kernel.signature}, aligned={kernel.aligned}), {kernel.size_hints}]")

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        return tuple([args[index] for index in self._sizes if index < len(args)])  # its text fixes all else

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        sizes = {self.arg_names[index]: args[index] for index in self._sizes if index < len(args)}
        sizes = {name: value for name, value in sizes.items() if type(value) is int}
        return dict(list(sizes.items())[-MAX_SHOWN:]) | {ID: digest(repr(sizes), 10)}

    def prepare(self, args: Args) -> None:
        if reason := self._generated.why_untunable():
            raise Untunable(reason)
        if not self.interpreted:
            self._generated.autotune(args)

    def info(self, args: Args, kwargs: Kwargs) -> LaunchInfo:
        kernel = self._generated
        default, *authors = kernel.configs()
        limits = kernel.block_limits(default)
        looped = any(name.startswith("R") for name in limits)
        rows = [hint for prefix, hint in kernel.size_hints.items() if prefix.startswith("r") and not looped]
        space = inductor_space([default, *authors], limits, max(rows, default=1))
        keywords = kernel.compile_options() | {"grid": ExpressionGrid(kernel.grid_text(default)), "warmup": False}
        return LaunchInfo(Recipe(Launcher(self._text()), args, keywords), default, authors, {}, lambda _: space)

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        kernel = self._generated
        if reason := kernel.why_untunable():  # the pin was made without strict numerics or deterministic mode
            raise Untunable(reason)
        blocks = {name: value for name, value in config.items() if name not in ("num_warps", "num_stages")}
        if self.interpreted:
            function, grid = self.kernel.fn, ExpressionGrid(kernel.grid_text(config))
            return lambda args, kwargs: function[grid(self.named(args, config))](*args, **blocks)
        if kernel.saves_binary:
            raise Untunable("Inductor's C++ wrapper launches it")
        launcher = kernel.launcher(blocks, config["num_warps"], config["num_stages"])
        return lambda args, kwargs: launcher(*args, **kwargs)

    def _text(self) -> KernelText:
        kernel = self._generated
        passed = {name: kind for name, kind in kernel.signature.items() if kind != "constexpr"}
        types = {name: kind for name, kind in passed.items() if not kind.startswith("*")}
        return KernelText.of(kernel.function()).typed(types, [name for name in passed if name not in kernel.aligned])
