"""One decode step of a Mamba-2 layer, with the layouts that vLLM's mixer passes."""

from typing import Any

import torch
from torch.nn import functional

import tuner

Tensor = torch.Tensor
_CACHE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def make_inputs(
    sizes: tuple[int, int, int, int, int], cache_dtype: str | None, dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    """`A`, `D`, `dt` and its bias have one value for each head. Slot 0 of the cache is vLLM's padding."""
    M, heads, headdim, dstate, groups = sizes
    if min(sizes) < 1 or heads % groups:
        raise tuner.TunerError(f"every size must be at least 1, and {groups} groups must divide {heads} heads")
    if cache_dtype is not None and cache_dtype not in _CACHE_DTYPES:
        raise tuner.TunerError(f"cache_dtype is one of {', '.join(_CACHE_DTYPES)}, not {cache_dtype!r}")

    def normal(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(sizes, dtype=dtype, device=device).normal_()

    x, B, C = normal(M, heads, headdim), normal(M, groups, dstate), normal(M, groups, dstate)
    state = normal(M + 1, heads, headdim, dstate, dtype=_CACHE_DTYPES.get(cache_dtype or "", dtype))
    A = torch.empty(heads, 1, 1, device=device).uniform_(-1.0, -0.1).expand(-1, headdim, dstate)
    D, dt_bias = (normal(heads, 1).expand(-1, headdim) for _ in range(2))
    slots = (torch.randperm(M, device=device) + 1).int()
    return x, state, normal(M, heads, 1).expand_as(x), A, B, C, D, dt_bias, slots


def shape(x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, *_: Tensor) -> dict[str, Any]:
    (M, heads, headdim), (groups, dstate) = x.shape, B.shape[1:]
    sizes = {"M": M, "heads": heads, "headdim": headdim, "dstate": dstate, "groups": groups}
    return {**sizes, "cache_dtype": str(state.dtype).removeprefix("torch.")}


def reference(
    x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, slots: Tensor
) -> Tensor:
    step = functional.softplus(dt[..., :1].float() + dt_bias[:, :1].float())[..., None]
    B, C = (t.float().repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (B, C))
    new = state[slots].float() * (A[:, :1, :1] * step).exp() + B * step * x.float()[..., None]
    state[slots] = new.to(state.dtype)
    return ((new * C).sum(-1) + x.float() * D.float()).to(x.dtype)
