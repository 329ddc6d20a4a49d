"""The kernels that `torch.compile` generates.

A recording holds one as a plain Triton kernel, typed and specialised as Inductor has it, so that the binary that is
gated and timed is the one that a pin runs.
"""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import triton
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.runtime.triton_heuristics import GridExpr

from tuner.capture.hooks import Route, Run
from tuner.capture.kernel_text import ExpressionGrid, KernelText
from tuner.capture.launcher import Launcher, Recipe
from tuner.capture.site import ID, MAX_SHOWN, Args, Kwargs, Seen, Site, Untunable, digest
from tuner.capture.spaces import inductor_space
from tuner.core.task import Config, Shape
from tuner.formats.capture import INDUCTOR

_TUNED = ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION")
_OTHERS = {
    "TEMPLATE": "Inductor wrote its block sizes into its text",
    "USER_AUTOTUNE": "it is a hand-written kernel that torch.compile has taken over; capture it uncompiled",
}
_BLOCK_GRIDS = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow")
_SPLIT_GRID = "MixOrderReductionGrid"  # follows RSPLIT_SIZE, by which the host code sizes a buffer
_OPTIONS = ("debug", "sanitize_overflow", "enable_fp_fusion", "launch_pdl", "enable_reflect_ftz")


@dataclass(frozen=True)
class _Meta:
    signature: Mapping[str, str]
    aligned: list[str]  # the arguments that the binary takes for multiples of 16


class InductorSite(Site):
    def __init__(self, kernel: Any, run: Run) -> None:
        super().__init__(kernel, run)
        self._full_name = kernel.fn.__name__
        self.name = re.sub(r"_\d+$", "", self._full_name)  # the number is its place in one graph
        self.module, self.interpreted = INDUCTOR, kernel.triton_interpret
        meta = kernel.triton_meta
        aligned = sorted(kernel.fn.arg_names[path[0]] for path, hints in meta["configs"][0].items() if hints)
        self._meta = _Meta(meta["signature"], aligned)
        self.arg_names = list(kernel.fn.arg_names)
        kinds = enumerate(map(meta["signature"].get, self.arg_names))
        self._sizes = [index for index, kind in kinds if kind in ("i32", "i64")]
        self._authors = list(kernel.configs or [result.config for result in kernel.compile_results])

    @cached_property
    def source(self) -> str:
        text = KernelText.source_of(self.kernel.fn)[0].replace(self._full_name, self.name)
        return digest(repr([text, self._meta, self.kernel.size_hints]))

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        return tuple([args[index] for index in self._sizes if index < len(args)])  # its text fixes all else

    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        sizes = {self.arg_names[index]: args[index] for index in self._sizes if index < len(args)}
        sizes = {name: value for name, value in sizes.items() if type(value) is int}
        return dict(list(sizes.items())[-MAX_SHOWN:]) | {ID: digest(repr(sizes), 10)}

    def prepare(self, args: Args, kwargs: Kwargs) -> None:
        kernel, meta, kind = self.kernel, self.kernel.inductor_meta, self.kernel.heuristic_type.name
        if kind not in _TUNED or meta.get("grid_type") not in (*_BLOCK_GRIDS, _SPLIT_GRID) or not kernel.size_hints:
            raise Untunable(_OTHERS.get(kind, "it is no plain pointwise or reduction kernel of Inductor's"))
        if kind != "POINTWISE" and kernel.deterministic_mode:
            raise Untunable("Inductor's deterministic mode fixes the order of its sums")
        special = ("tma_min_block_sizes", "host_tma_descriptor_args", "extra_launcher_args")
        if any(map(meta.get, special)) or kernel.triton_meta.get("native_matmul"):
            raise Untunable("Inductor ties its blocks to a descriptor or a matrix product")
        if not self.interpreted:  # as its first launch would, which is then quick enough to be timed
            if not kernel.launchers:
                kernel.precompile()
            self._authors = [launcher.config for launcher in kernel.launchers] + self._authors
            if len(kernel.launchers) > 1:
                kernel.autotune_to_one_config(*args)

    def seen(self, args: Args, kwargs: Kwargs) -> Seen:
        kernel = self.kernel
        best = kernel.configs[0] if self.interpreted else kernel.launchers[0].config
        default, *authors = (
            {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
            for config in (best, *self._authors)
        )
        limits = self._limits(default)
        looped = any(name.startswith("R") for name in limits)
        rows = [hint for prefix, hint in kernel.size_hints.items() if prefix.startswith("r") and not looped]
        space = inductor_space([default, *authors], limits, max(rows, default=1))
        given = {} if self.interpreted else kernel._create_compile_options(best, kernel._create_compile_meta(best))
        options = {name: given[name] for name in _OPTIONS if name in given}
        recipe = Recipe(Launcher(self._text()), args, {**options, "grid": self._grid(default), "warmup": False})
        return Seen(recipe, default, authors, {}, lambda _: space)

    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        blocks = {name: value for name, value in config.items() if name not in ("num_warps", "num_stages")}
        if self.interpreted:
            function, grid = self.kernel.fn, self._grid(config)
            return lambda args, kwargs: function[grid(self.named(args, config))](*args, **blocks)
        if self.kernel.inductor_meta.get("store_cubin"):
            raise Untunable("Inductor's C++ wrapper launches it")  # and needs this launch to save its binary
        chosen = triton.Config(blocks, num_warps=config["num_warps"], num_stages=config["num_stages"])
        # Not one of Inductor's own launchers: it unloads the losers when another shape makes it tune.
        with self.kernel.lock:
            self._load_function()
            launcher = self.kernel._precompile_config(chosen).make_launcher()
        return lambda args, kwargs: launcher(*args, **kwargs)

    def _load_function(self) -> None:
        """A kernel that a worker compiled, or that came from a cache, has lost its Python function."""
        if self.kernel.fn.fn is None:
            self.kernel.fn = self.kernel._reload_kernel().fn

    def _limits(self, default: Config) -> dict[str, tuple[int, int]]:
        """Inductor leaves out a mask where its largest block divides the size, so no block may be larger."""
        meta, limits = self.kernel.inductor_meta, {}
        for prefix, hint in self.kernel.size_hints.items():
            if (name := f"{prefix.upper()}BLOCK") in default:
                least = meta.get(f"min_{prefix[0]}block") or 1
                limits[name] = (
                    least,
                    min(hint, TRITON_MAX_BLOCK[prefix.upper()], int(default.get("RSPLIT_SIZE") or hint)),
                )
        return limits

    def _grid(self, config: Config) -> ExpressionGrid:
        meta = self.kernel.inductor_meta
        symbols: Any = config if meta["grid_type"] == _SPLIT_GRID else {name: name for name in config}
        grid = GridExpr.from_meta(meta, symbols)
        return ExpressionGrid("\n".join([*grid.prefix, f"grid = {grid.x_grid}, {grid.y_grid}, {grid.z_grid}"]))

    def _text(self) -> KernelText:
        self._load_function()
        signature, aligned = self._meta.signature, self._meta.aligned
        passed = [name for name, kind in signature.items() if kind != "constexpr"]
        types = {name: signature[name] for name in passed if not signature[name].startswith("*")}
        return KernelText.of(self.kernel.fn).typed(types, [name for name in passed if name not in aligned])
