"""The kernels that `torch.compile` generates.

A recording holds one as a plain Triton kernel, typed and specialised as Inductor has it, so that the binary that is
gated and timed is the one that a pin runs. What Inductor generates and caches is never changed.
"""

import pickle
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tuner.backends import inductor_shortcuts
from tuner.backends.inductor import GeneratedKernel, as_config
from tuner.backends.inductor_templates import GRID_ARGUMENTS, TemplateKernel, is_template
from tuner.backends.launch_hooks import Args, Kwargs, Route, Run
from tuner.backends.pinned_launch import direct_launch
from tuner.capture.inductor_text import TemplateText, texts_in
from tuner.capture.inductor_tiles import Tiles
from tuner.capture.kernel_text import ExpressionGrid, KernelText
from tuner.capture.launch_key import Sizes, digest
from tuner.capture.launcher import Launcher, Recipe, most_like
from tuner.capture.pickling import pickle_recipe
from tuner.capture.site import ID, MAX_SHOWN, LaunchInfo, Site, Untunable
from tuner.capture.spaces import inductor_space
from tuner.core.task import Config, Shape
from tuner.formats.capture import INDUCTOR

_SPLIT_SIZE = "RSPLIT_SIZE"  # with dynamic shapes it follows the first sizes, and no hash holds it


def site_of(kernel: Any, run: Run) -> Site:
    return (TemplateSite if is_template(kernel) else InductorSite)(kernel, run)


class InductorSite(Site):
    """A pointwise kernel or a reduction. Its blocks are parameters already."""

    _kind, tunes = GeneratedKernel, True
    _has_other_hints = False  # than its pins were tuned with

    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        self._generated = self._kind(kernel)
        self._full_name = kernel.fn.__name__
        self.name = re.sub(r"_\d+$", "", self._full_name)  # the number is its place in one graph
        self.module, self.interpreted = INDUCTOR, self._generated.interpreted
        self.arg_names = list(kernel.fn.arg_names)
        kinds = enumerate(map(self._generated.signature.get, self.arg_names))
        self._sizes = [index for index, kind in kinds if kind in ("i32", "i64")]

    @cached_property
    def source(self) -> str:
        """Stored pins are found by this, so the text that is hashed must not change."""
        return digest(f"[{self._code}, {self._generated.size_hints}]")

    @cached_property
    def _code(self) -> str:
        """All that makes the binary, but for the config."""
        text, kernel = KernelText.source_of(self.kernel.fn)[0].replace(self._full_name, self.name), self._generated
        return f"{text!r}, _Meta(signature={kernel.signature}, aligned={kernel.aligned})"

    def adopt(self, sources: Mapping[str | None, str], args: Args, kwargs: Kwargs) -> None:
        """With dynamic shapes, the size hints in the hash are those of whichever sizes a program met first."""
        if source := sources.get(self.sizes(args, kwargs).family):
            vars(self)["source"], self._has_other_hints = source, True

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        if self._generated.is_benchmarked():
            raise Untunable("it is no launch of the program's")
        return tuple([args[index] for index in self._key_places(args)])

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        sizes = self._integers(args)
        return dict(list(sizes.items())[-MAX_SHOWN:]) | {ID: digest(repr(sizes), 10)}

    def sizes(self, args: Args, kwargs: Kwargs) -> Sizes:
        return Sizes.of(tuple(self._integers(args).values()), digest(self._code))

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
        if config.get(_SPLIT_SIZE) != kernel.own_configs[0].kwargs.get(_SPLIT_SIZE):
            raise Untunable(f"Inductor has sized a buffer by another {_SPLIT_SIZE}")
        blocks = {name: value for name, value in config.items() if name not in ("num_warps", "num_stages")}
        grid = ExpressionGrid(kernel.grid_text(config))
        if self.interpreted:
            function = self.kernel.fn
            return lambda args, kwargs: function[grid(self.named(args, config))](*args, **blocks)
        if kernel.saves_binary:
            raise Untunable("Inductor's C++ wrapper launches it")
        if (launcher := kernel.chosen_launcher(config)) is None:
            # Inductor's own compile has another key in Triton's cache than the search's had, so it comes second.
            with suppress(Exception):
                return self._direct(grid(self.named(args, config)), args, kernel.compile_options() | config)
            launcher = kernel.launcher(blocks, config["num_warps"], config["num_stages"])
        return lambda args, kwargs: launcher(*args, **kwargs)

    def authors(self, fastest: Sequence[Config], winner: Config, args: Args, kwargs: Kwargs) -> Route:
        """Inductor itself runs one config at all sizes."""
        if fastest and not self._has_other_hints:
            with suppress(Untunable):
                return self.pinned(fastest[0], args, kwargs)
        own = most_like(fastest[0] if fastest else winner, self._generated.own_configs)[0]
        return self.pinned(as_config(own), args, kwargs)

    def add_shortcut(self, counts: Any, counter: int, route: Route | None, args: Args, for_all: bool) -> None:
        if not self.interpreted:
            launcher = self._generated.final_launcher() or self.run
            shortcut = inductor_shortcuts.Shortcut(counts, counter, route, self.run, launcher)
            inductor_shortcuts.add(self.kernel, [] if for_all else self._key_places(args), args, shortcut)

    def _key_places(self, args: Args) -> list[int]:
        """Its text fixes all but these arguments."""
        return [index for index in self._sizes if index < len(args)]

    def _direct(self, grid: tuple[int, ...], args: Args, settings: Kwargs) -> Route:
        key = (file := self._generated.file_hash) and f"{file} {self._full_name} {self._code}"
        return direct_launch(lambda: self._function, key, grid, args, settings)

    def _integers(self, args: Args) -> dict[str, int]:
        sizes = {self.arg_names[index]: args[index] for index in self._sizes if index < len(args)}
        return {name: value for name, value in sizes.items() if type(value) is int}

    @cached_property
    def _function(self) -> Any:
        """Made as a search makes it, so that both have the same binary."""
        pickled, _ = pickle_recipe(Recipe(Launcher(self._replayed_text()), (), {"grid": None}))
        return pickle.loads(pickled)[0].launcher.kernel

    def _replayed_text(self) -> KernelText:
        return self._text()

    def _text(self) -> KernelText:
        kernel = self._generated
        passed = {name: kind for name, kind in kernel.signature.items() if kind != "constexpr"}
        types = {name: kind for name, kind in passed.items() if not kind.startswith("*")}
        return KernelText.of(kernel.function()).typed(types, [name for name in passed if name not in kernel.aligned])


class TemplateSite(InductorSite):
    """FlexAttention or a matrix product. It is recorded and pinned as a kernel that takes its tiles as parameters."""

    _kind, tunes = TemplateKernel, False

    @cached_property
    def _template(self) -> TemplateText:
        return TemplateText(self._text())

    @cached_property
    def source(self) -> str:
        """Without the tiles, so that a pin still serves when Inductor's own autotuning chooses others."""
        text = "".join(texts_in(self._template.with_parameters)).replace(self._full_name, self.name)
        return digest(repr((text, dict(self._generated.signature), self._generated.aligned)))

    def _key_places(self, args: Args) -> list[int]:
        return [*super()._key_places(args), *range(-GRID_ARGUMENTS, 0)]  # a batch's size may be only in the grid

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        tiles = self._tiles(args)
        shown = tiles.sizes or dict(zip(("grid_x", "grid_y", "grid_z"), args[-GRID_ARGUMENTS:], strict=True))
        return {**shown, ID: digest(repr((self._integers(args), tiles.axes)), 10)}

    def sizes(self, args: Args, kwargs: Kwargs) -> Sizes:
        return Sizes.of((*self._integers(args).values(), *args[-GRID_ARGUMENTS:]), self.source)

    def authors(self, fastest: Sequence[Config], winner: Config, args: Args, kwargs: Kwargs) -> Route:
        return Site.authors(self, fastest, winner, args, kwargs)  # its text holds its one config

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        return dict(zip(self.arg_names, args, strict=False)) | kwargs

    def prepare(self, args: Args) -> None:
        if reason := self._generated.why_untunable() or self._tiles(args).why_untunable():
            raise Untunable(reason)

    def info(self, args: Args, kwargs: Kwargs) -> LaunchInfo:
        tiles = self._tiles(args)
        default = tiles.inductors | self._generated.configs()[0]
        keywords = self._generated.compile_options() | {"grid": tiles.grid, "warmup": False}
        recipe = Recipe(Launcher(self._template.with_parameters), args, keywords)
        return LaunchInfo(recipe, default, tiles.first(default), {}, lambda _: tiles.space(default))

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        self.prepare(args)
        if self._generated.saves_binary:
            raise Untunable("Inductor's C++ wrapper launches it")
        tiles, count = self._tiles(args), len(self.arg_names)
        grid, settings = tiles.grid(config), self._generated.compile_options() | config
        if self.interpreted:
            function = self._function
            return lambda args, kwargs: function.run(*args[:count], grid=grid, warmup=False, **settings)
        return self._direct(grid, args[:count], settings)

    def _replayed_text(self) -> KernelText:
        return self._template.with_parameters

    def _tiles(self, args: Args) -> Tiles:
        return Tiles(self._template, self._integers(args), args[-GRID_ARGUMENTS:])
