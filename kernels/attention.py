"""Scaled dot-product attention, causal or not, with grouped heads and any lengths."""

import math
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tuner

from ._attention import attend, merge
from ._checks import check_tensors
from ._dependent_launch import can_follow
from ._matmul.tiles import addressable, describe
from ._sizes import cdiv, power_of_2

_MAX_D = 256
_MAX_SPLITS = 64
_LEAST_SCALE = 2.0**-126  # a masked score is minus infinity, which a scale of 0 would turn to NaN
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _shape(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, scale: float | None
) -> dict[str, Any]:
    if query.dim() == 4 and key.dim() == 4 and key.shape == value.shape:
        (B, HQ, SQ, D), (batch, HKV, SKV, width) = query.shape, key.shape
        if batch == B and width == D and (HQ % HKV == 0 if HKV else HQ == 0):
            if D > _MAX_D:
                raise ValueError(f"attention takes heads of at most {_MAX_D} elements, not {D}")
            return {"B": B, "HQ": HQ, "HKV": HKV, "SQ": SQ, "SKV": SKV, "D": D, "causal": bool(causal)}
    found = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
    raise ValueError(
        f"attention needs a [B, HQ, SQ, D] query and [B, HKV, SKV, D] keys and values, HKV dividing HQ, not {found}"
    )


def _inputs(
    B: int, HQ: int, HKV: int, SQ: int, SKV: int, D: int, dtype: torch.dtype, device: torch.device, causal: bool = False
) -> tuple[Any, ...]:
    sizes = (HQ, SQ), (HKV, SKV), (HKV, SKV)
    return *(torch.randn(B, heads, length, D, dtype=dtype, device=device) for heads, length in sizes), causal


def _reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, scale: float | None
) -> torch.Tensor:
    (B, HQ, SQ, D), (HKV, SKV) = query.shape, key.shape[1:3]
    if not (query.numel() and SKV):
        return query.new_zeros(query.shape)
    seeing, mask = min(SQ, SKV) if causal else SQ, None
    if causal and seeing > 1:
        mask = torch.ones(seeing, SKV, dtype=torch.bool, device=query.device).tril(SKV - seeing).repeat(HQ // HKV, 1)
    # With the heads of a group stacked, torch copies no keys, and keeps no scores even in float32.
    stacked = query[:, :, SQ - seeing :].reshape(B, HKV, -1, D).clone()
    with sdpa_kernel(_NOT_CUDNN):
        out = functional.scaled_dot_product_attention(stacked, key, value, mask, scale=scale)
    return functional.pad(out.reshape(B, HQ, seeing, D), (0, 0, SQ - seeing, 0))


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, scale: float | None
) -> torch.Tensor:
    SQ, SKV, mask = query.shape[2], key.shape[2], None
    if causal and SQ not in (1, SKV):
        from torch.nn.attention.bias import causal_lower_right  # this imports Dynamo, which takes seconds

        mask = causal_lower_right(SQ, SKV)
    with sdpa_kernel(_NOT_CUDNN):
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal and SQ == SKV, scale=scale, enable_gqa=True
        )


def _flops(B: int, HQ: int, SQ: int, SKV: int, D: int, causal: bool) -> int:
    seeing = min(SQ, SKV)
    return 4 * B * HQ * D * (seeing * SKV - seeing * (seeing - 1) // 2 if causal else SQ * SKV)


def _default(HQ: int, HKV: int, SQ: int, D: int, dtype: torch.dtype, gpu: Any) -> dict[str, Any]:
    """Tiles that fit the shared memory of every card since Ampere."""
    rows, wide = SQ * HQ // max(HKV, 1), dtype == torch.float32
    return {
        "TMA": gpu.capability >= 90 and not wide,
        "BLOCK_M": 16 if rows <= 16 or wide else 64,
        "BLOCK_N": (32 if D > 128 else 64) // (1 + wide),
        "GROUP_H": 8,
        "WAVES": 2 if rows <= 64 else 0,
        "num_warps": 4,
        "num_stages": 2 if wide or (128 if gpu.capability == 90 else 64) < D else 3,
    }


@tuner.template(
    space="../search_spaces/attention.toml",
    shapes="../studies/attention.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    outputs=lambda query, *_: query.new_empty(query.shape),
    baseline=_flash,
    baseline_name="flash SDPA",
    exact=("D",),
    flops=_flops,
    cache_launches=True,
)
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    *,
    config: dict[str, Any],
) -> torch.Tensor:
    """`softmax(query @ key.mT * scale) @ value`, for a [B, HQ, SQ, D] query and a [B, HKV, SKV, D] key and value.

    With `causal`, the last query sees every key and each earlier one sees one fewer, which suits a cache of keys.
    A query that sees no key gives zeros. `scale` defaults to `D ** -0.5`.
    """
    check_tensors("attention", query, key, value)
    (B, HQ, SQ, D), (HKV, SKV) = query.shape, key.shape[1:3]
    if not (query.numel() and SKV):
        return query.new_zeros(query.shape)
    if SQ * (HQ // HKV) + SKV > 2**31 - 1024:
        raise ValueError(f"attention counts a head's queries and keys in 32 bits, which {SQ} and {SKV} exceed")
    scale = D**-0.5 if scale is None else float(scale)
    if scale < 0:  # the kernel finds the largest score before it scales
        query, scale = -query, -scale
    block_n, block_d = config["BLOCK_N"], max(16, power_of_2(D))
    tiles = B * HKV * cdiv(SQ * HQ // HKV, config["BLOCK_M"])
    splits = max(1, min(config.pop("WAVES") * tuner.gpu_of(query).sms // tiles, SKV // block_n, _MAX_SPLITS))
    out = parts = query.new_empty(query.shape)
    logs = None
    if splits > 1:
        parts = query.new_empty((splits, *query.shape), dtype=torch.float32)
        logs = parts.new_empty(parts.shape[:-1])
    if config.pop("TMA") and addressable(key) and addressable(value):
        cache, strides = [describe(x, block_n, block_d) for x in (key, value)], [None, None]
    else:
        cache, strides = [key, value], [key.stride(), value.stride()]  # type: ignore[list-item]
    early = splits > 1 and can_follow(query)
    with torch.cuda.device(query.get_device()):
        attend[tiles, splits](
            query, *cache, parts, logs, query.stride(), *strides, B, HKV, HQ // HKV, SQ, SKV, int(bool(causal)),
            max(scale * math.log2(math.e), _LEAST_SCALE), D=D, BLOCK_D=block_d, LEADS=early, **config,
        )  # fmt: skip
        if splits > 1:
            block_s = 16 if splits <= 16 else _MAX_SPLITS
            merge[(B * HQ * SQ,)](parts, logs, out, splits, D, block_d, block_s, early, launch_pdl=early)
    return out
