"""`a @ b` by CUTLASS, on Hopper, in float16 and bfloat16. Sums are kept in 32 bits."""

from typing import Any

import torch

import tuner

from ._checks import check_placement

_gemm = tuner.CudaSource("cutlass_matmul.cu", cutlass=True)
_ALIGNMENT = 8  # TMA addresses rows that start on 16 bytes


def _has_tma_rows(x: torch.Tensor) -> bool:
    pitch, step = x.stride()
    return step == 1 and pitch >= x.shape[1] and pitch % _ALIGNMENT == 0 and x.data_ptr() % 16 == 0


def _layout(x: torch.Tensor, usual: str) -> str:
    row, col = (x.stride(1 - axis) == 1 and x.stride(axis) >= x.shape[1 - axis] for axis in (0, 1))
    return usual if row and col else "row" if row else "col" if col else "strided"


def _shape(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"cutlass_matmul needs an M x K and a K x N matrix, not {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"cutlass_matmul takes two float16 or two bfloat16 matrices, not {a.dtype} and {b.dtype}")
    (M, K), N = a.shape, b.shape[1]
    return {"M": M, "N": N, "K": K, "a_layout": _layout(a, "row"), "b_layout": _layout(b, "col")}


def _inputs(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, a_layout: str = "row", b_layout: str = "col"
) -> tuple[torch.Tensor, ...]:
    def matrix(rows: int, cols: int, layout: str) -> torch.Tensor:
        if layout == "col":
            return matrix(cols, rows, "row").T
        if layout == "strided":
            return matrix(rows, 2 * cols, "row")[:, ::2]
        if layout != "row":
            raise ValueError(f"a layout is row, col or strided, not {layout!r}")
        return torch.randn(rows, cols, dtype=dtype, device=device)

    return matrix(M, K, a_layout), matrix(K, N, b_layout)


def _default(gpu: Any) -> dict[str, Any]:
    """One binary for every shape, since each takes a minute to compile."""
    if gpu.capability != 90:
        raise tuner.NoValidConfig(f"cutlass_matmul needs a Hopper GPU (sm_90), not {gpu.name}; use matmul there")
    return {
        "SCHEDULE": "pingpong",
        "SCHEDULER": "persistent",
        "TILE_M": 128,
        "TILE_N": 128,
        "TILE_K": 64,
        "CLUSTER_M": 1,
        "CLUSTER_N": 2,
        "STAGES": 0,
        "SPLIT_K": 1,
        "RASTER": "along_m",
        "SWIZZLE": 1,
    }


def _for_tma(x: torch.Tensor, depth: int) -> tuple[torch.Tensor, int, bool]:
    """A matrix whose columns are K, padded with zeros to `depth` of them; its pitch; and whether K is contiguous.

    A copy keeps the layout, so that it needs no other binary.
    """
    along_k = _layout(x, "row") != "col"
    stored = x if along_k else x.T
    if x.shape[1] != depth or not _has_tma_rows(stored):
        rows, cols = (x.shape[0], depth) if along_k else (depth, _round_up(x.shape[0], _ALIGNMENT))
        padded = x.new_zeros((rows, cols))
        padded[: stored.shape[0], : stored.shape[1]] = stored
        stored = padded
    return stored, stored.stride(0), along_k


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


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
    flops=lambda M, N, K: 2 * M * N * K,
)
def cutlass_matmul(a: torch.Tensor, b: torch.Tensor, *, config: dict[str, Any]) -> torch.Tensor:
    """`a @ b` for an M x K and a K x N matrix. Operands whose rows TMA cannot address are copied first."""
    check_placement("cutlass_matmul", a, b)
    (M, K), N = a.shape, b.shape[1]
    if not (M and N and K):
        return a.new_zeros((M, N))
    splits, raster, swizzle = (config.pop(name) for name in ("SPLIT_K", "RASTER", "SWIZZLE"))  # these need no compile
    depth, width, sms = _round_up(K, _ALIGNMENT * splits), _round_up(N, _ALIGNMENT), tuner.gpu_of(a).sms
    (a, a_pitch, a_along_k), (w, w_pitch, w_along_k) = _for_tma(a, depth), _for_tma(b.T, depth)
    out, floats = a.new_empty((M, width)), _workspace_floats(config, splits * M * width, sms)
    workspace = a.new_empty(floats, dtype=torch.float32) if floats else None
    _gemm(
        a, a_pitch, w, w_pitch, out, width, M, N, depth, splits, raster == "along_m", swizzle, sms,
        workspace, 4 * floats,
        BFLOAT16=a.dtype == torch.bfloat16, A_ALONG_K=a_along_k, W_ALONG_K=w_along_k, **config,
    )  # fmt: skip
    return out if width == N else out[:, :N].contiguous()
