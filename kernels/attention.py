"""Scaled dot-product attention, causal or not, with grouped heads and any lengths, and its gradients."""

import math
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tuner

from ._attention import attend, merge
from ._attention_gradients import differentiate
from ._checks import check_tensors
from ._dependent_launch import can_follow
from ._matmul.tiles import addressable, describe
from ._sizes import cdiv, power_of_2
from ._training import by_autograd, check_alike, lowered, register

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


def _gradient_shape(
    grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, *options: Any
) -> dict[str, Any]:
    check_alike("attention_backward", "grad", grad, query.shape)
    check_alike("attention_backward", "out", out, query.shape)
    return _shape(query, key, value, *options)


def _gradient_inputs(
    B: int, HQ: int, HKV: int, SQ: int, SKV: int, D: int, dtype: torch.dtype, device: torch.device, causal: bool = False
) -> tuple[Any, ...]:
    query, key, value, _ = _inputs(B, HQ, HKV, SQ, SKV, D, dtype, device)
    out = torch.empty_like(query) if query.is_meta else _reference(query, key, value, causal, None)
    return torch.randn_like(query), query, key, value, out, causal


def _by_autograd(forward: Any) -> Any:
    return lambda grad, q, k, v, out, *options: by_autograd(lambda *qkv: forward(*qkv, *options), (q, k, v), grad)


def _gradient_default(SQ: int, SKV: int, D: int, dtype: torch.dtype, gpu: Any) -> dict[str, Any]:
    """Tiles that stay in registers, and that fit the shared memory of every card since Ampere."""
    if dtype == torch.float32 and gpu.capability:
        first = second = (16, 16, 8, 2)
    elif D > 128:
        first = second = (32, 16, 8, 2)
    elif gpu.capability == 90:
        first, second = (64, 64, 4, 2 if D > 64 else 3), (64, 64 if D <= 64 else 32, 4, 3)
    else:
        first = second = (64, 32 if gpu.capability else 64, 4, 2)
    names = ("TILE", "STEP", "WARPS", "STAGES")
    tiles = {f"{side}_{n}": v for side, own in (("Q", first), ("K", second)) for n, v in zip(names, own, strict=True)}
    return {"TMA": gpu.capability >= 90 and dtype != torch.float32, **tiles, "GROUP_H": 8, "WAVES": 2}


@tuner.template(
    space="../search_spaces/attention_backward.toml",
    shapes="../studies/backward.toml",
    default=_gradient_default,
    shape=_gradient_shape,
    inputs=_gradient_inputs,
    reference=_by_autograd(_reference),
    outputs=lambda grad, *tensors: tuple(each.new_empty(each.shape) for each in tensors[:3]),
    baseline=_by_autograd(_flash),
    baseline_name="flash SDPA's two passes",
    exact=("D",),
    vary=("query", "key", "value"),
    flops=lambda B, HQ, SQ, SKV, D, causal: _flops(B, HQ, SQ, SKV, D, causal) * 5 // 2,
    cache_launches=True,
)
def attention_backward(
    grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor,
    causal: bool = False, scale: float | None = None, *, config: dict[str, Any],
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    """The gradients of the query, key and value, given `out = attention(...)` and the gradient of `out`."""
    check_tensors("attention_backward", grad, query, key, value, out)
    (_, HQ, SQ, D), (HKV, SKV) = query.shape, key.shape[1:3]
    if not (query.numel() and SKV):
        return tuple(each.new_zeros(each.shape) for each in (query, key, value))
    if SQ * (HQ // HKV) + SKV > 2**31 - 1024:
        raise ValueError(f"attention_backward counts queries and keys in 32 bits, which {SQ} and {SKV} exceed")
    scale = D**-0.5 if scale is None else float(scale)
    unseeing = max(SQ - SKV, 0) if causal else 0  # the first queries, which see no key
    grad, query, out = (each[:, :, unseeing:] for each in (grad, query, out))
    dq, dk, dv = differentiate(grad, query, key, value, out, bool(causal), scale, _LEAST_SCALE, config)
    return functional.pad(dq, (0, 0, unseeing, 0)) if unseeing else dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3], output)


def _backward(ctx: Any, grad: torch.Tensor) -> Any:
    return attention_backward(grad, *ctx.saved_tensors, *ctx.options)


register(attention, _backward, _save, lambda query, key, value, *options: lowered(query, key, value))
