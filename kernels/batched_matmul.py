"""Many matrix products in one launch: `bmm` for equal sizes, and `grouped_gemm` for uneven groups of rows."""

from itertools import accumulate, pairwise
from typing import Any

import torch

import tuner

from ._checks import check_tensors
from ._matmul.batched import default_tiles, multiply
from ._matmul.tiles import check_indices

_MAX_GROUPS = 4095  # every program holds the offsets in registers


def _layout(x: torch.Tensor) -> str:
    """Where a matrix is one column, its strides cannot tell, so it counts as row-major."""
    return "col" if x.stride(1) == 1 and x.stride(2) > 1 and x.shape[2] > 1 else "row"


def _matrices(count: int, rows: int, cols: int, layout: str, **options: Any) -> torch.Tensor:
    if layout not in ("row", "col"):
        raise ValueError(f"a layout is row or col, not {layout!r}")
    return (
        torch.randn(count, rows, cols, **options) if layout == "row" else torch.randn(count, cols, rows, **options).mT
    )


def _bmm_shape(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
        raise ValueError(f"bmm needs a [B, M, K] and a [B, K, N] tensor, not {tuple(a.shape)} and {tuple(b.shape)}")
    B, M, K = a.shape
    return {"B": B, "M": M, "N": b.shape[2], "K": K, "a_layout": _layout(a), "b_layout": _layout(b)}


def _bmm_inputs(
    B: int,
    M: int,
    N: int,
    K: int,
    dtype: torch.dtype,
    device: torch.device,
    a_layout: str = "row",
    b_layout: str = "row",
) -> tuple[torch.Tensor, torch.Tensor]:
    options = {"dtype": dtype, "device": device}
    return _matrices(B, M, K, a_layout, **options), _matrices(B, K, N, b_layout, **options)


@tuner.template(
    space="../search_spaces/bmm.toml",
    shapes="../studies/batched_matmul.toml",
    default=lambda M, N, K, dtype: default_tiles(M, N, K, dtype),
    shape=_bmm_shape,
    inputs=_bmm_inputs,
    reference=lambda a, b: torch.bmm(a, b),
    baseline=torch.bmm,
    baseline_name="cuBLAS",
    flops=lambda B, M, N, K: 2 * B * M * N * K,
    cache_launches=True,
)
def bmm(a: torch.Tensor, b: torch.Tensor, *, config: dict[str, Any]) -> torch.Tensor:
    """`torch.bmm(a, b)`, for a [B, M, K] and a [B, K, N] tensor. Float32 operands keep their full precision."""
    check_tensors("bmm", a, b)
    size = *a.shape[:2], b.shape[2]
    if not (a.numel() and b.numel()):
        return a.new_zeros(size)
    out = a.new_empty(size)
    multiply(a, b, out, **config)
    return out


def _grouped_shape(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> dict[str, Any]:
    if a.dim() != 2 or b.dim() != 3 or a.shape[1] != b.shape[1] or offs.shape != b.shape[:1]:
        found = ", ".join(str(tuple(tensor.shape)) for tensor in (a, b, offs))
        raise ValueError(f"grouped_gemm needs an [M, K] and a [G, K, N] tensor, and G offsets, not {found}")
    G, K, N = b.shape
    if G > _MAX_GROUPS:
        raise ValueError(f"grouped_gemm takes at most {_MAX_GROUPS} groups, not {G}")
    return {"G": G, "M": a.shape[0], "N": N, "K": K, "b_layout": _layout(b)}


def _grouped_inputs(
    G: int, M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, b_layout: str = "col"
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Groups range up to twice the mean, and one in eight is empty. Every seed gets the same, so that times compare."""
    ends = list(accumulate((3 + 5 * group) % 8 for group in range(G)))
    offs = torch.tensor([M * end // ends[-1] for end in ends], dtype=torch.int32, device=device)
    return torch.randn(M, K, dtype=dtype, device=device), _matrices(G, K, N, b_layout, dtype=dtype, device=device), offs


def _grouped_reference(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    out = a.new_zeros(len(a), b.shape[2])
    for group, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if start < end:
            out[start:end] = a[start:end] @ b[group]
    return out


@tuner.template(
    space="../search_spaces/grouped_gemm.toml",
    shapes="../studies/batched_matmul.toml",
    default=lambda G, M, N, K, dtype: default_tiles(2 * M // max(G, 1), N, K, dtype),
    shape=_grouped_shape,
    inputs=_grouped_inputs,
    reference=_grouped_reference,
    outputs=lambda a, b, offs: a.new_empty(a.shape[0], b.shape[2]),
    baseline=lambda a, b, offs: torch.nn.functional.grouped_mm(a, b, offs=offs),
    baseline_name="grouped_mm",
    flops=lambda M, N, K: 2 * M * N * K,
    cache_launches=True,
)
def grouped_gemm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, *, config: dict[str, Any]) -> torch.Tensor:
    """`a[offs[g - 1] : offs[g]] @ b[g]` for each group, stacked, as `torch.nn.functional.grouped_mm` gives it.

    `offs` holds each group's end, in rising order, and is read only on the device. Rows past the last end are zeros.
    """
    check_tensors("grouped_gemm", a, b)
    check_indices("grouped_gemm", "offs", offs, a)
    size = a.shape[0], b.shape[2]
    if not (a.numel() and b.numel()):
        return a.new_zeros(size)
    out = a.new_empty(size)
    multiply(a[None], b, out[None], offsets=offs.contiguous(), **config)
    return out
