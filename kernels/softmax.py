"""Softmax and log-softmax, computed in float32."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

import tuner

from ._checks import check_tensors
from ._rows.exponentials import MINUS_INFINITY, exp, fold_exponentials
from ._rows.two_pass import SIZES, default, launch, sweep


@triton.jit
def _probabilities(values, summary, tile, extra):
    return exp(values - summary[0]) * (1 / summary[1])


@triton.jit
def _logarithms(values, summary, tile, extra):
    return values - summary[0] - tl.log(summary[1])


@triton.jit(do_not_specialize=SIZES)
def _softmax(x, out, words, M, N, gap, patience, LOG: tl.constexpr, PLAN: tl.constexpr):
    sweep(
        x, out, words, M, N, gap, patience, None, None, None, None, None,
        fold_exponentials, _logarithms if LOG else _probabilities, MINUS_INFINITY, PLAN,
    )  # fmt: skip


def _shape(x: torch.Tensor, dim: int, log: bool) -> dict[str, Any]:
    sizes = list(x.shape)
    if not -len(sizes) <= dim < len(sizes):
        raise ValueError(f"softmax got dim={dim} for a tensor of shape {tuple(sizes)}")
    N = sizes.pop(dim)
    return {"M": math.prod(sizes), "N": N, "log": bool(log)}


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, log: bool = False) -> tuple[Any, ...]:
    return torch.randn(M, N, dtype=dtype, device=device), -1, log


@tuner.template(
    space="../search_spaces/softmax.toml",
    shapes="../studies/softmax.toml",
    default=default,
    shape=_shape,
    inputs=_inputs,
    reference=lambda x, dim, log: x.log_softmax(dim) if log else x.softmax(dim),
    cache_launches=True,
)
def softmax(x: torch.Tensor, dim: int = -1, log: bool = False, *, config: dict[str, Any]) -> torch.Tensor:
    """`x.softmax(dim)`, or `x.log_softmax(dim)`. Any `dim` but the last costs two copies."""
    check_tensors("softmax", x)
    moved = dim not in (-1, x.dim() - 1)
    rows = x.movedim(dim, -1) if moved else x
    out = rows.new_empty(rows.shape)
    launch(_softmax, rows, out, bool(log), **config)
    return out.movedim(-1, dim).contiguous() if moved else out
