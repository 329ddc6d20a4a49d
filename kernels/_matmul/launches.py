"""The host's side of `matmul`: descriptors, grids and scratch space for each algorithm."""

from typing import Any

import torch
from torch import Tensor

import tuner

from .._dependent_launch import can_follow
from .._sizes import cdiv, power_of_2
from .epilogue import PLAIN
from .products import by_pointers, by_tma, in_two_parts, persistently, split_by_tma
from .split_k import sum_last_tiles, sum_splits
from .tiles import describe

Keywords = dict[str, Any]

_PART_COST = 640  # storing a part of a tile and adding it up takes about as long as this much of K
_LEAST_K = 256  # in a part; less would not fill the pipeline
_STAGING_BYTES = 2**15  # a persistent program stores a larger tile in halves, which leaves room for one more stage


def is_row_major(x: torch.Tensor, rows_at: int) -> bool:
    """Whether `x`, or its transpose, has dense rows that TMA can address whenever their length allows it."""
    pitch, width = x.stride(rows_at), x.shape[1 - rows_at]
    padded = pitch > width and pitch * x.element_size() % 16 == 0
    return x.stride(1 - rows_at) == 1 and (pitch == width or padded) and x.data_ptr() % 16 == 0


def launch(a: Tensor, b: Tensor, out: Tensor, epilogue: Keywords, ALGORITHM: str, SPLIT_K: int, **config: Any) -> None:
    if ALGORITHM not in ("pointer", "tma", "persistent", "stream_k"):
        raise ValueError(f"ALGORITHM is pointer, tma, persistent or stream_k, not {ALGORITHM!r}")
    (M, K), N = a.shape, b.shape[1]
    if not K:  # a descriptor cannot be empty
        ALGORITHM, config["BLOCK_N"] = "pointer", 64
    rows, cols = config["BLOCK_M"], config["BLOCK_N"]
    tiles = cdiv(M, rows) * cdiv(N, cols)
    parts, early = (_scratch(a, SPLIT_K, M, N), can_follow(a)) if SPLIT_K > 1 else (out, False)
    if ALGORITHM == "pointer":
        by_pointers[tiles, SPLIT_K](
            a, b, parts, M, N, K, *a.stride(), *b.stride(), **(PLAIN if SPLIT_K > 1 else epilogue), EARLY=early,
            M_MULTIPLE=16 if a.stride(0) == 1 and M % 16 == 0 else 1, **config,
        )  # fmt: skip
    else:
        config["A_FLIPPED"], config["B_FLIPPED"] = not is_row_major(a, 0), is_row_major(b, 1)
        if cols != power_of_2(cols):
            _two_parts(a, b, out, epilogue, tiles, config)
        elif SPLIT_K > 1:
            split_by_tma[tiles, SPLIT_K](*_operands(a, b, cols, config), parts, M, N, K, EARLY=early, **config)
        elif ALGORITHM == "tma":
            by_tma[(tiles,)](*_operands(a, b, cols, config), describe(out, rows, cols), M, N, K, **epilogue, **config)
        else:
            _persist(a, b, out, epilogue, tiles, ALGORITHM == "stream_k", config)
    if SPLIT_K > 1:
        sum_splits(parts, out, epilogue)


def _two_parts(a: Tensor, b: Tensor, out: Tensor, epilogue: Keywords, tiles: int, config: Keywords) -> None:
    rows, cols = config["BLOCK_M"], config.pop("BLOCK_N")
    main = power_of_2(cols) // 2
    in_two_parts[(tiles,)](
        *_operands(a, b, main, config), _describe(b, config["B_FLIPPED"], config["BLOCK_K"], cols - main),
        describe(out, rows, main), describe(out, rows, cols - main), *out.shape, a.shape[1],
        **epilogue, MAIN_N=main, EXTRA_N=cols - main, **config,
    )  # fmt: skip


def _persist(a: Tensor, b: Tensor, out: Tensor, epilogue: Keywords, tiles: int, split: bool, config: Keywords) -> None:
    sms, K, rows, cols = tuner.gpu_of(a).sms, a.shape[1], config["BLOCK_M"], config["BLOCK_N"]
    rest = tiles % sms
    splits = _last_splits(rest, sms, K) if split and rest else 1
    parts = _scratch(a, splits, rest, rows, cols) if splits > 1 else None
    width = cols // 2 if rows * cols * out.element_size() > _STAGING_BYTES else cols
    persistently[(min(sms, tiles) if parts is None else sms,)](
        *_operands(a, b, cols, config), describe(out, rows, width), parts, *out.shape, K,
        whole=tiles if parts is None else tiles - rest, splits=splits, **epilogue,
        EARLY=parts is not None and can_follow(a), SMS=sms, **config,
    )  # fmt: skip
    if parts is not None:
        sum_last_tiles(parts, out, config["GROUP_M"], epilogue)


def _last_splits(tiles: int, sms: int, K: int) -> int:
    """How many parts of each tile end the last wave soonest. Each program may take up to three."""
    counts = (max(1, min(turns * sms // tiles, K // _LEAST_K)) for turns in (1, 2, 3))
    return min(counts, key=lambda count: cdiv(tiles * count, sms) * (K / count + _PART_COST * (count > 1)))


def _scratch(a: Tensor, *sizes: int) -> Tensor:
    return a.new_empty(sizes, dtype=torch.int32 if a.dtype == torch.int8 else torch.float32)


def _operands(a: Tensor, b: Tensor, cols: int, config: Keywords) -> tuple[Any, Any]:
    rows, depth = config["BLOCK_M"], config["BLOCK_K"]
    return _describe(a, config["A_FLIPPED"], rows, depth), _describe(b, config["B_FLIPPED"], depth, cols)


def _describe(x: Tensor, flipped: bool, rows: int, cols: int) -> Any:
    return describe(x.T, cols, rows) if flipped else describe(x, rows, cols)
