"""`a @ b` by CUTLASS, on Hopper, in float16 and bfloat16. Sums are kept in 32 bits."""

from typing import Any

import torch

import tuner

from ._checks import check_placement
from ._matmul.operands import random_matrix
from ._matmul.tiles import addressable
from ._sizes import cdiv

_gemm = tuner.CudaSource("cutlass_matmul.cu", cutlass=True)
_ALIGNMENT = 8  # TMA addresses rows that start on 16 bytes
_AT_RUN_TIME = "SPLIT_K", "RASTER", "SWIZZLE", "PREFETCH"  # these need no compile


def _layout(x: torch.Tensor, usual: str) -> str:
    row, col = (x.stride(1 - axis) == 1 and x.stride(axis) >= x.shape[1 - axis] for axis in (0, 1))
    return usual if row and col else "row" if row else "col" if col else "strided"


def _shape(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"cutlass_matmul needs an M x K and a K x N matrix, not {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"cutlass_matmul takes two float16 or two bfloat16 matrices, not {a.dtype} and {b.dtype}")
    sizes = {"M": a.shape[0], "N": b.shape[1], "K": a.shape[1]}
    return {**sizes, "a_layout": _layout(a, "row"), "b_layout": _layout(b, "col")}


def _inputs(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, a_layout: str = "row", b_layout: str = "col"
) -> tuple[torch.Tensor, ...]:
    return random_matrix(M, K, a_layout, dtype, device), random_matrix(K, N, b_layout, dtype, device)


def _default(gpu: Any) -> dict[str, Any]:
    """One binary for every shape, since each takes a minute to compile."""
    if gpu.capability != 90:
        raise tuner.NoValidConfig(f"cutlass_matmul needs a Hopper GPU (sm_90), not {gpu.name}; use matmul there")
    return {
        "SCHEDULE": "pingpong",
        "SCHEDULER": "persistent",
        "TRANSPOSE": False,
        "TILE_M": 128,
        "TILE_N": 128,
        "TILE_K": 64,
        "CLUSTER_M": 1,
        "CLUSTER_N": 2,
        "STAGES": 0,
        "SPLIT_K": 1,
        "RASTER": "along_m",
        "SWIZZLE": 1,
        "PREFETCH": 0,
    }


def _for_tma(x: torch.Tensor, depth: int) -> tuple[torch.Tensor, int, bool]:
    """A matrix whose columns are K, padded with zeros to `depth` of them; its pitch; and whether K is contiguous.

    A copy keeps the layout, so that it needs no other binary.
    """
    along_k = _layout(x, "row") != "col"
    stored = x if along_k else x.T
    if x.shape[1] != depth or not addressable(stored) or stored.stride(0) < stored.shape[1]:
        rows, cols = (x.shape[0], depth) if along_k else (depth, _round_up(x.shape[0], _ALIGNMENT))
        padded = x.new_zeros((rows, cols))
        padded[: stored.shape[0], : stored.shape[1]] = stored
        stored = padded
    return stored, stored.stride(0), along_k


def _round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def _workspace_floats(config: dict[str, Any], outputs: int, sms: int) -> int:
    if config["SCHEDULER"] == "stream_k":  # it shares out under two waves of tiles, each with its sums and locks
        return int(2 * sms * (config["TILE_M"] * config["TILE_N"] + 64))
    return outputs if config["SCHEDULER"] == "split_k" else 0


@tuner.template(
    space="../search_spaces/cutlass_matmul.toml",
    shapes="../studies/cutlass_matmul.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=lambda a, b: a @ b,
    baseline_name="cuBLAS",
    flops=lambda M, N, K: 2 * M * N * K,
)
def cutlass_matmul(a: torch.Tensor, b: torch.Tensor, *, config: dict[str, Any]) -> torch.Tensor:
    """`a @ b` for an M x K and a K x N matrix. Operands whose rows TMA cannot address are copied first."""
    check_placement("cutlass_matmul", a, b)
    (M, K), N = a.shape, b.shape[1]
    if not (M and N and K):
        return a.new_zeros((M, N))
    splits, raster, swizzle, prefetch = map(config.pop, _AT_RUN_TIME)
    depth, width, sms = _round_up(K, _ALIGNMENT * splits), _round_up(N, _ALIGNMENT), tuner.gpu_of(a).sms
    out, floats = a.new_empty((M, width)), _workspace_floats(config, splits * M * width, sms)
    workspace = a.new_empty(floats, dtype=torch.float32) if floats else None
    left, right = (b.T, a) if config["TRANSPOSE"] else (a, b.T)
    (a, a_pitch, a_along_k), (w, w_pitch, w_along_k) = _for_tma(left, depth), _for_tma(right, depth)
    _gemm(
        a, a_pitch, w, w_pitch, out, width, left.shape[0], right.shape[0], depth,
        splits, raster == "along_m", swizzle, prefetch, sms, workspace, 4 * floats,
        BFLOAT16=a.dtype == torch.bfloat16, A_ALONG_K=a_along_k, W_ALONG_K=w_along_k, **config,
    )  # fmt: skip
    return out if width == N else out[:, :N].contiguous()
