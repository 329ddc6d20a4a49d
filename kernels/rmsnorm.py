"""RMSNorm over the last dimension, computed in float32."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

import tuner

from ._checks import check_tensors


@triton.jit(do_not_specialize=["M"])
def _rmsnorm(x, weight, out, M, N, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE_ROW: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    x += rows * N
    out += rows * N
    if WHOLE_ROW:  # the row stays in registers, so it is read once
        live = (rows < M) & (cols < N)
        values = tl.load(x + cols, live, 0.0).to(tl.float32)
        gains = tl.load(weight + cols, cols < N, 0.0)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / N + eps)
        tl.store(out + cols, values * scale * gains, live)
    else:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, N, BLOCK):
            values = tl.load(x + start + cols, (rows < M) & (start + cols < N), 0.0).to(tl.float32)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / N + eps)
        for start in range(0, N, BLOCK):
            live = (rows < M) & (start + cols < N)
            values = tl.load(x + start + cols, live, 0.0).to(tl.float32)
            gains = tl.load(weight + start + cols, start + cols < N, 0.0)
            tl.store(out + start + cols, values * scale * gains, live)


def _shape(x: torch.Tensor, weight: torch.Tensor, eps: float) -> dict[str, int]:
    if x.dim() == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(f"rmsnorm needs one weight per column, not {tuple(weight.shape)} for {tuple(x.shape)}")
    return {"M": math.prod(x.shape[:-1]), "N": x.shape[-1]}


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(M, N, dtype=dtype, device=device), torch.randn(N, dtype=dtype, device=device)


@tuner.template(
    space="../search_spaces/rmsnorm.toml",
    shapes="../studies/rmsnorm.toml",
    default=lambda N: {"ROWS": 1, "BLOCK": min(max(256, triton.next_power_of_2(N)), 8192), "num_warps": 4},
    shape=_shape,
    inputs=_inputs,
    reference=lambda x, weight, eps: torch.nn.functional.rms_norm(x, weight.shape, weight, eps),
)
def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, config: dict[str, Any]) -> torch.Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight`, with the mean over the last dimension."""
    check_tensors("rmsnorm", x, weight)
    out = x.new_empty(x.shape)
    if out.numel():
        N = x.shape[-1]
        M = x.numel() // N
        with torch.cuda.device(x.get_device()):
            _rmsnorm[(-(-M // config["ROWS"]),)](
                x.contiguous(), weight.contiguous(), out, M, N, eps, WHOLE_ROW=config["BLOCK"] >= N, **config
            )
    return out
