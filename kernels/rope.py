"""Rotary position embedding, computed in float32, and its gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from ._checks import check_tensors
from ._rows.addressing import eviction
from ._sizes import power_of_2
from ._training import promoted, register

_WIDEST = 1024


@triton.jit(do_not_specialize=["tokens", "H", "S"])
def _rope(
    x, cos, sin, out, tokens, H, S, x_batch, x_head, x_token, table_batch, table_token,
    D: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, EVICT: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A tile is [tokens, heads, pairs]. A token's heads share its angles."""
    across = tl.cdiv(H, HEADS)
    token = tl.cast(tl.program_id(0) // across, tokens.dtype) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    head = (tl.program_id(0) % across * HEADS + tl.arange(0, HEADS)[None, :, None]).to(tl.int64)
    batch, position = (token // S).to(tl.int64), (token % S).to(tl.int64)
    x += batch * x_batch + position * x_token + head * x_head
    out += ((batch * H + head) * S + position) * D
    pairs, present = tl.arange(0, PAIRS)[None, None, :], (token < tokens) & (head < H)
    live = present & (pairs < D // 2)
    if INTERLEAVED:
        both = tl.arange(0, 2 * PAIRS)[None, None, :]
        values = tl.load(x + both, present & (both < D), 0.0, eviction_policy=EVICT)
        first, second = tl.split(values.reshape(TOKENS, HEADS, PAIRS, 2))
    else:
        first = tl.load(x + pairs, live, 0.0, eviction_policy=EVICT)
        second = tl.load(x + D // 2 + pairs, live, 0.0, eviction_policy=EVICT)
    angles = batch * table_batch + position * table_token + pairs
    if INTERLEAVED and PAIRS >= 4:  # a thread's vector holds 4 pairs, and any more angles would have to be shuffled
        angles = tl.max_contiguous(angles, [1, 1, 4])
    cosines, sines = tl.load(cos + angles, live, 0.0).to(tl.float32), tl.load(sin + angles, live, 0.0).to(tl.float32)
    first, second = first * cosines - second * sines, second * cosines + first * sines
    if INTERLEAVED:
        tl.store(out + both, tl.join(first, second).reshape(TOKENS, HEADS, 2 * PAIRS), present & (both < D))
    else:
        tl.store(out + pairs, first, live)
        tl.store(out + D // 2 + pairs, second, live)


def _shape(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> dict[str, Any]:
    if x.dim() != 4 or x.shape[3] % 2 or x.shape[3] > _WIDEST:
        raise ValueError(f"rope needs x as [B, H, S, D], with D even and at most {_WIDEST}, not {tuple(x.shape)}")
    B, H, S, D = x.shape
    if cos.shape != sin.shape or cos.shape not in ((S, D // 2), (1, S, D // 2), (B, S, D // 2)):
        wanted, found = f"{(S, D // 2)} or {(B, S, D // 2)}", f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"rope needs cos and sin of shape {wanted}, one for each pair, not {found}")
    return {"B": B, "H": H, "S": S, "D": D, "interleaved": bool(interleaved)}


def _inputs(
    B: int, H: int, S: int, D: int, dtype: torch.dtype, device: torch.device, interleaved: bool = False
) -> tuple[Tensor, Tensor, Tensor, bool]:
    x = torch.randn(B, S, H, D, dtype=dtype, device=device).transpose(1, 2)  # as a projection makes it
    angles = torch.randn(B, S, D // 2, device=device) * 100
    return x, angles.cos().to(dtype), angles.sin().to(dtype), interleaved


def _reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, cos, sin = x.shape[3] // 2, cos.unsqueeze(-3), sin.unsqueeze(-3)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.stack(turned, -1 if interleaved else -2).flatten(-2).contiguous()


def _default(B: int, H: int, S: int, D: int) -> dict[str, Any]:
    vectors = 2048 // power_of_2(D)
    heads = min(max(H & -H, 1), vectors, 8)
    tokens = min(vectors // heads, power_of_2(B * S), 16)
    return {"TOKENS": tokens, "HEADS": heads, "STREAM": False, "num_warps": max(4 * tokens * heads // vectors, 1)}


@tuner.template(
    space="../search_spaces/rope.toml",
    shapes="../studies/rope.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    exact=("D",),
    cache_launches=True,
)
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *, config: dict[str, Any]) -> Tensor:
    """Rotates each pair of `x`, which is [B, H, S, D], by an angle from [S, D/2] or [B, S, D/2].

    Element `i` is paired with `i + D/2`, as in Llama, or with its neighbour if `interleaved`, as in GPT-J.
    """
    check_tensors("rope", x, cos, sin)
    (B, H, S, D), out = x.shape, x.new_empty(x.shape)
    if not out.numel():
        return out
    x = x if x.stride(3) == 1 else x.contiguous()
    if cos.stride(-1) != 1 or cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    table_batch = cos.stride(0) if cos.dim() == 3 and len(cos) > 1 else 0
    tokens, heads = config["TOKENS"], config["HEADS"]
    with torch.cuda.device(x.get_device()):
        _rope[(-(-B * S // tokens) * -(-H // heads),)](
            x, cos, sin, out, B * S, H, S, *x.stride()[:3], table_batch, cos.stride(-2), D, power_of_2(D // 2),
            bool(interleaved), eviction(config["STREAM"]), tokens, heads, num_warps=config["num_warps"],
        )  # fmt: skip
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleaved = inputs
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient of `x` is that of the result, turned back. Tables are seldom learned, so torch finds theirs."""
    x, cos, sin = ctx.saved_tensors
    dx = rope(grad, cos, -sin, ctx.interleaved) if ctx.needs_input_grad[0] else None
    if x is None:
        return dx, None, None
    pairs, axis = ((x.shape[3] // 2, 2), -1) if ctx.interleaved else ((2, x.shape[3] // 2), -2)
    (first, second), (dfirst, dsecond) = (each.float().unflatten(3, pairs).unbind(axis) for each in (x, grad))
    terms = dfirst * first + dsecond * second, dsecond * first - dfirst * second
    return dx, *(each.sum(1).sum_to_size(cos.shape).to(cos.dtype) for each in terms)


register(rope, _backward, _save, promoted)
