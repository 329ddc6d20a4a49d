"""A kernel that Inductor generated: every use of its `CachingAutotuner`'s private parts."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._inductor.virtualized import NullHandler, _graph, threadlocal

from tuner.backends.launch_hooks import Args, Run
from tuner.core.task import Config

_TUNED = ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION")
_OTHERS = {"USER_AUTOTUNE": "it is a hand-written kernel that torch.compile has taken over; capture it uncompiled"}
_BLOCK_GRIDS = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow")
_SPLIT_GRID = "MixOrderReductionGrid"  # follows RSPLIT_SIZE, by which the host code sizes a buffer
_OPTIONS = ("debug", "sanitize_overflow", "enable_fp_fusion", "launch_pdl", "enable_reflect_ftz")


def as_config(config: Any) -> Config:
    return {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}


class GeneratedKernel:
    def __init__(self, autotuner: Any) -> None:
        self._autotuner, self._meta = autotuner, autotuner.inductor_meta
        self.interpreted: bool = autotuner.triton_interpret
        self.size_hints: Mapping[str, int] = autotuner.size_hints
        self.signature: Mapping[str, str] = autotuner.triton_meta["signature"]
        hints = autotuner.triton_meta["configs"][0]
        # The arguments that the binary takes for multiples of 16.
        self.aligned = sorted(autotuner.fn.arg_names[path[0]] for path, hint in hints.items() if hint)
        self.own_configs = list(autotuner.configs or [result.config for result in autotuner.compile_results])

    def why_untunable(self) -> str | None:
        autotuner, meta, kind = self._autotuner, self._meta, self._autotuner.heuristic_type.name
        if kind not in _TUNED or meta.get("grid_type") not in (*_BLOCK_GRIDS, _SPLIT_GRID) or not self.size_hints:
            return _OTHERS.get(kind, "it is no plain pointwise or reduction kernel of Inductor's")
        if "strict_reduction_rblock" in meta:
            return "Inductor's strict numerics fix the order of its sums"
        if kind != "POINTWISE" and autotuner.deterministic_mode:
            return "Inductor's deterministic mode fixes the order of its sums"
        special = ("tma_min_block_sizes", "host_tma_descriptor_args", "extra_launcher_args")
        if any(map(meta.get, special)) or autotuner.triton_meta.get("native_matmul"):
            return "Inductor ties its blocks to a descriptor or a matrix product"
        return None

    @property
    def saves_binary(self) -> bool:
        """Whether this launch is there to save a binary for Inductor's C++ wrapper."""
        return bool(self._meta.get("store_cubin"))

    @property
    def file_hash(self) -> str | None:
        """Of the file that holds the kernel and its helpers. A template has none."""
        try:
            return hashlib.sha256(Path(self._autotuner.filename or "").read_bytes()).hexdigest()
        except OSError:
            return None

    def is_benchmarked(self) -> bool:
        """Whether Inductor is still compiling, and launches this on random data to time a choice."""
        graph = getattr(threadlocal, _graph._key, None)  # `V.graph`, which takes a microsecond
        return graph is not None and not isinstance(graph, NullHandler) and not self.saves_binary

    def function(self) -> Any:
        """The Triton function. A kernel that a worker compiled, or that came from a cache, must load it again."""
        if self._autotuner.fn.fn is None:
            self._autotuner.fn = self._autotuner._reload_kernel().fn
        return self._autotuner.fn

    def autotune(self, args: Args) -> None:
        """Compiles and chooses a config as the first launch would, which is then quick enough to be timed."""
        autotuner = self._autotuner
        if not autotuner.launchers:
            autotuner.precompile()
        self.own_configs = [launcher.config for launcher in autotuner.launchers] + self.own_configs
        if len(autotuner.launchers) > 1:
            autotuner.autotune_to_one_config(*args)

    def configs(self) -> list[Config]:
        """The config that ran, then all that Inductor considered."""
        return [*map(as_config, (self._best(), *self.own_configs))]

    def compile_options(self) -> dict[str, Any]:
        autotuner, best = self._autotuner, self.own_configs[0]
        given = (
            {} if self.interpreted else autotuner._create_compile_options(best, autotuner._create_compile_meta(best))
        )
        return {name: given[name] for name in _OPTIONS if name in given}

    def _best(self) -> Any:
        return self._autotuner.configs[0] if self.interpreted else self._autotuner.launchers[0].config

    def block_limits(self, default: Config) -> dict[str, tuple[int, int]]:
        """Inductor leaves out a mask where its largest block divides the size, so no block may be larger."""
        limits = {}
        for prefix, hint in self.size_hints.items():
            if (name := f"{prefix.upper()}BLOCK") in default:
                largest = min(hint, TRITON_MAX_BLOCK[prefix.upper()], int(default.get("RSPLIT_SIZE") or hint))
                limits[name] = self._meta.get(f"min_{prefix[0]}block") or 1, largest
        return limits

    def grid_text(self, config: Config) -> str:
        """Statements over sizes and blocks, the last of which sets `grid`."""
        symbols: Any = config if self._meta["grid_type"] == _SPLIT_GRID else {name: name for name in config}
        grid = GridExpr.from_meta(self._meta, symbols)
        return "\n".join([*grid.prefix, f"grid = {grid.x_grid}, {grid.y_grid}, {grid.z_grid}"])

    def final_launcher(self) -> Run | None:
        """After a launch, the function that later ones may call in place of `run`, if there is one."""
        autotuner = self._autotuner
        if hasattr(autotuner, "_cached_launcher"):  # a newer torch keeps it itself
            return autotuner._cached_launcher  # type: ignore[no-any-return]
        if len(autotuner.launchers) != 1 or autotuner.dump_launch_params or autotuner.dump_launch_tensors:
            return None
        # Only a static one needs no allocator, and saves no binary.
        return autotuner.launchers[0] if getattr(autotuner.launchers[0], "_is_static", False) else None

    def chosen_launcher(self, config: Config) -> Run | None:
        """Inductor's own launcher, if it has this config and Inductor will not tune again."""
        launchers = self._autotuner.launchers
        is_final = len(launchers) == 1 and not self._meta.get("coordinate_descent_tuning")
        return launchers[0] if is_final and as_config(launchers[0].config) == config else None

    def launcher(self, blocks: Config, num_warps: object, num_stages: object) -> Run:
        """A new one, kept apart from Inductor's own: it unloads the losers when another shape makes it tune."""
        with self._autotuner.lock:
            self.function()
            config = triton.Config(blocks, num_warps=num_warps, num_stages=num_stages)
            launcher: Run = self._autotuner._precompile_config(config).make_launcher()
        return launcher
