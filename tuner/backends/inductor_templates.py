"""Inductor's Triton templates: what its host code derives from their tiles, and how a compiled one is launched.

Inductor writes a template's options into its text, as `BLOCK_M : tl.constexpr = 128`, and passes the grid as the last
three arguments. Flags that it derived from its tiles, such as `EVEN_K`, stay as they are, and limit the other tiles.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.backends.inductor import GeneratedKernel

GRID_ARGUMENTS = 3


@dataclass(frozen=True)
class Tiling:
    """One kind of template. Expressions are in the language of rules; `{NAME}` is the value that Inductor wrote."""

    sizes: tuple[str, ...] = ()  # variables of the kernel that the expressions name
    tiles: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the least and the most that are worth trying
    programs: str | None = None  # along the grid's first axis. The other two depend on no tile.
    required: tuple[str, ...] = ()  # for right results with any data and any block mask
    # The rest only keeps the space small.
    warps: Sequence[int] = (2, 4, 8)
    spans: Mapping[str, str] = field(default_factory=dict)  # the size that each tile divides up
    accumulators: tuple[str, ...] = ()  # elements that one program keeps in registers
    caps_registers: bool = False
    preferred: tuple[str, ...] = ()  # each holds unless Inductor's own config breaks it
    first: tuple[Mapping[str, int], ...] = ()  # configs to try before the sampler's, where the rules allow them

    @property
    def options(self) -> set[str]:
        """Those that a template of this kind has."""
        expressions = self.programs or "", *self.required, *self.spans.values(), *self.accumulators, *self.preferred
        return {*self.tiles, *re.findall(r"{(\w+)}", " ".join(expressions))}


def _in_mask_block(tile: str, axis: str) -> tuple[str, ...]:
    """A tile lies inside one block of the mask. Under IS_DIVISIBLE, loads and stores have no bounds."""
    return f"{{SPARSE_{axis}_BLOCK_SIZE}} % {tile} == 0", f"not {{IS_DIVISIBLE}} or {axis}_LEN % {tile} == 0"


def _over_mask_blocks(tile: str, axis: str) -> tuple[str, ...]:
    """For the tile of a loop over a mask's list of blocks.

    The loop ends after `cdiv(length, tile)` steps. If the list has the short last block before a whole one, a loop that
    covers less than Inductor's would drop a part of the whole one.
    """
    length, theirs = f"{axis}_LEN", f"{{{tile}}}"
    covers = f"cdiv({length}, {tile}) * {tile} >= cdiv({length}, {theirs}) * {theirs}"
    return *_in_mask_block(tile, axis), f"{length} <= {{SPARSE_{axis}_BLOCK_SIZE}} or {covers}"


# Hopper's tensor cores take 64 rows at a time, so the first side of a dot is no shorter.
_ROWS, _COLUMNS = (64, 128), (32, 128)
_ATTENTION = Tiling(
    sizes=("ZQ", "HQ", "Q_LEN", "KV_LEN"),
    tiles={"BLOCK_M": (64, 256), "BLOCK_N": _COLUMNS},
    programs="cdiv(Q_LEN, BLOCK_M)",
    required=(
        *_in_mask_block("BLOCK_M", "Q"),
        *_over_mask_blocks("BLOCK_N", "KV"),
        # With this flag a row becomes NaN if all of its first tile is masked, which a narrower tile makes more likely.
        "not {ROWS_GUARANTEED_SAFE} or BLOCK_N >= {BLOCK_N}",
    ),
    warps=(4, 8),
    spans={"BLOCK_M": "Q_LEN", "BLOCK_N": "KV_LEN"},
    accumulators=("BLOCK_M * ({V_HEAD_DIM_ROUNDED} + BLOCK_N)",),
    caps_registers=True,
    preferred=("BLOCK_M >= 16 * num_warps",),  # on an H200, 64 rows took up to twice as long on eight warps as on four
    # On an H100, max-autotune chose this for heads of 64, 128 and 256, and 32 trials may miss it.
    first=({"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3},),
)
# Some programs make dK and dV from tiles of M1 x N1, and the others dQ from tiles of M2 x N2.
_ATTENTION_BACKWARD = Tiling(
    sizes=_ATTENTION.sizes,
    tiles={"BLOCK_M1": _COLUMNS, "BLOCK_N1": _ROWS, "BLOCK_M2": _ROWS, "BLOCK_N2": _COLUMNS},
    programs="cdiv(KV_LEN, BLOCK_N1) + cdiv(Q_LEN, BLOCK_M2) * {GQA_SHARED_HEADS}",
    required=(
        *_over_mask_blocks("BLOCK_M1", "Q"),
        *_in_mask_block("BLOCK_N1", "KV"),
        *_in_mask_block("BLOCK_M2", "Q"),
        *_over_mask_blocks("BLOCK_N2", "KV"),
        "BLOCK_N1 % BLOCK_M1 == 0",
        "BLOCK_M2 % BLOCK_N2 == 0",
    ),
    warps=(4, 8),
    spans={"BLOCK_M2": "Q_LEN", "BLOCK_N1": "KV_LEN"},
    accumulators=(
        "BLOCK_N1 * ({QK_HEAD_DIM_ROUNDED} + {V_HEAD_DIM_ROUNDED} + 2 * BLOCK_M1)",
        "BLOCK_M2 * ({QK_HEAD_DIM_ROUNDED} + 2 * BLOCK_N2)",
    ),
    caps_registers=True,
)
# SPLIT_KV sizes the buffers of partial results that a later kernel sums, so it is no tile.
_DECODING_ROWS, _SPLIT = "Q_LEN * {GQA_SHARED_HEADS}", "cdiv(KV_LEN, {SPLIT_KV})"
_DECODING = Tiling(
    sizes=("Z", "HKV", "Q_LEN", "KV_LEN"),
    tiles={"BLOCK_M": (16, 128), "BLOCK_N": (16, 128)},
    programs=f"cdiv({_DECODING_ROWS}, BLOCK_M)",
    required=(
        "BLOCK_M % {GQA_SHARED_HEADS} == 0",
        "{SPARSE_Q_BLOCK_SIZE} * {GQA_SHARED_HEADS} % BLOCK_M == 0",
        *(f"not {{{flag}}} or {_DECODING_ROWS} % BLOCK_M == 0" for flag in ("SAFE_M_BOUNDARY", "IS_DIVISIBLE")),
        *_over_mask_blocks("BLOCK_N", "KV"),
        "not {ROWS_GUARANTEED_SAFE} or BLOCK_N == {BLOCK_N}",  # another tile may move a split's start to masked keys
    ),
    warps=(1, 2, 4, 8),
    spans={"BLOCK_M": _DECODING_ROWS, "BLOCK_N": "KV_LEN"},
    accumulators=_ATTENTION.accumulators,
    # The gate compares the partial results, and would refuse a tile that moves keys from one to another.
    preferred=(
        f"not {{HAS_FULL_BLOCKS}} or cdiv({_SPLIT}, BLOCK_N) * BLOCK_N == cdiv({_SPLIT}, {{BLOCK_N}}) * {{BLOCK_N}}",
    ),
)


def _matmul(depth: str) -> Tiling:
    return Tiling(
        sizes=("M", "N", depth),
        tiles={"BLOCK_M": (16, 256), "BLOCK_N": (16, 256), "BLOCK_K": (32, 256), "GROUP_M": (4, 16)},
        programs="cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N)",
        required=(f"not {{EVEN_K}} or {depth} % BLOCK_K == 0",),
        spans={"BLOCK_M": "M", "BLOCK_N": "N", "BLOCK_K": depth},
        accumulators=("BLOCK_M * BLOCK_N",),
        preferred=("BLOCK_M * BLOCK_N >= 128 * num_warps",),
    )


_MATMUL = _matmul("K")
_PERSISTENT_MATMUL = replace(_MATMUL, programs=f"min({{NUM_SMS}}, {_MATMUL.programs})")
# It has one scale for each block of an operand, and Inductor works out how much of a tile one scale covers.
_BLOCK_SCALED_MATMUL = replace(
    _PERSISTENT_MATMUL,
    required=tuple(
        f"min(BLOCK_{side}, {{TILE_SIZE_{operand}}}) == {{MIN_BLOCK_TILE_{operand}{side}}}"
        for operand, side in ("AM", "AK", "BK", "BN")
    ),
)
# A template is of the first kind that fits it. The last has no tile, and fits any.
TILINGS = (
    *(_ATTENTION, _ATTENTION_BACKWARD, _DECODING),
    *(_BLOCK_SCALED_MATMUL, _PERSISTENT_MATMUL, _MATMUL, _matmul("K1")),
    Tiling(),
)


class TemplateKernel(GeneratedKernel):
    def why_untunable(self) -> str | None:
        if self._autotuner.deterministic_mode:
            return "Inductor's deterministic mode fixes the order of its sums"
        if self._meta.get("host_tma_descriptor_args"):
            return "Inductor's launcher makes descriptors for its tiles"
        if len(self._meta.get("extra_launcher_args", ())) != GRID_ARGUMENTS:
            return "this version of torch passes its grid in an unknown way"
        return None

    def _best(self) -> Any:
        return self.own_configs[0]  # a template has one config


def is_template(autotuner: Any) -> bool:
    """Inductor calls its foreach kernels templates too, but they have another kind of grid."""
    return (autotuner.heuristic_type.name, autotuner.inductor_meta.get("grid_type")) == ("TEMPLATE", "FixedGrid")
