"""The gradients of attention, in two launches with no atomics, so that every run gives the same bits.

With `P` the softmax, `dP = grad @ V.T` and `delta = sum(grad * out)` along a head, the scores' gradient is
`dS = P * (dP - delta)`. The first launch finds `dQ = dS @ K * scale` by an online softmax, as the forward pass finds
`P @ V`. That gives each row's log-sum-exp, which the forward pass therefore need not save. The second launch uses it
for `dV = P.T @ grad` and `dK = dS.T @ Q * scale`.

Both kernels take every query to see a key. `logs` and `deltas` have a row of `pitch` for each head, a multiple of the
second launch's step, so that their loads need no mask.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from ._attention import _NO_PEAK, _load
from ._matmul.products import corner
from ._matmul.split_k import sum_splits
from ._matmul.tiles import addressable, describe, steps_over
from ._sizes import cdiv, power_of_2

_SIZES = ["B", "HKV", "SHARED", "SQ", "SKV", "causal", "GROUP_H"]
_MAX_SPLITS = 16
_LEAST_STEPS = 4  # in a split; fewer would not fill the pipeline


@triton.jit
def _store(out, line, tile, rows, D: tl.constexpr):
    """Writes the first `rows` of a tile, from this line of a dense tensor on."""
    lines, cols = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + line * D + (lines * D + cols), tile.to(out.dtype.element_ty), (lines < rows) & (cols < D))


@triton.jit(do_not_specialize=_SIZES)
def _query_gradient(
    q, k, v, out, grad, dq, logs, deltas, q_strides, k_strides, v_strides, out_strides, grad_strides,
    B, HKV, SHARED, SQ, SKV, causal, GROUP_H, pitch, scale, factor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tile of one head's queries, against STEP keys at a time. `scale` is for powers of 2, and positive."""
    blocks, HQ = tl.cdiv(pitch, TILE), HKV * SHARED
    pair, block = corner(tl.program_id(0), B * HQ, blocks, GROUP_H * SHARED, 1, 1)
    batch, head = pair // HQ, pair % HQ
    top = (blocks - 1 - block) * TILE  # the last queries see the most keys, so they start first
    places, pair = top + tl.arange(0, TILE), pair.to(tl.int64)
    query = _load(q, q_strides, batch, head, top, SQ, D, BLOCK_D, TILE)
    given = _load(grad, grad_strides, batch, head, top, SQ, D, BLOCK_D, TILE)
    delta = tl.sum(given.to(tl.float32) * _load(out, out_strides, batch, head, top, SQ, D, BLOCK_D, TILE), 1)

    reach = tl.where(causal != 0, SKV - SQ + 1, SKV)  # the keys that the first query sees
    visible, fewest = tl.minimum(reach + places, SKV), tl.minimum(reach + top, SKV)
    total, weight = tl.zeros((TILE, BLOCK_D), tl.float32), tl.zeros((TILE,), tl.float32)
    peak, key_head = tl.full((TILE,), _NO_PEAK, tl.float32), head // SHARED
    for step in range(steps_over(tl.minimum(reach + top + TILE - 1, SKV), STEP)):
        start = step * STEP
        keys = _load(k, k_strides, batch, key_head, start, SKV, D, BLOCK_D, STEP)
        values = _load(v, v_strides, batch, key_head, start, SKV, D, BLOCK_D, STEP)
        scores = tl.dot(query, keys.T, input_precision="ieee")
        dshares = tl.dot(given, values.T, input_precision="ieee")
        if start + STEP > fewest:
            scores = tl.where(tl.arange(0, STEP)[None, :] < (visible - start)[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, shrink = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        weight, peak = weight * shrink + tl.sum(shares, 1), new_peak
        dscores = (shares * (dshares - delta[:, None])).to(keys.dtype)
        total = tl.dot(dscores, keys, total * shrink[:, None], input_precision="ieee")

    _store(dq, pair * SQ + top, total * (factor / weight)[:, None], SQ - top, D)
    tl.store(logs + pair * pitch + places, peak + tl.log2(weight), places < pitch)
    tl.store(deltas + pair * pitch + places, delta, places < pitch)


@triton.jit(do_not_specialize=_SIZES)
def _key_gradients(
    q, k, v, grad, dk, dv, logs, deltas, q_strides, k_strides, v_strides, grad_strides,
    B, HKV, SHARED, SQ, SKV, causal, GROUP_H, pitch, scale, factor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """A tile of keys, against STEP queries at a time of each head that shares them.

    SPLITS programs share those steps, and `dk` and `dv` are [SPLITS, B, HKV, SKV, D].
    """
    split = tl.program_id(0) % SPLITS
    pair, block = corner(tl.program_id(0) // SPLITS, B * HKV, tl.cdiv(SKV, TILE), GROUP_H, 1, 1)
    batch, key_head, top = pair // HKV, pair % HKV, block * TILE
    keys = _load(k, k_strides, batch, key_head, top, SKV, D, BLOCK_D, TILE)
    values = _load(v, v_strides, batch, key_head, top, SKV, D, BLOCK_D, TILE)

    opening = tl.where(causal != 0, top + SQ - SKV, -TILE)  # the first query that sees the tile's first key
    begin, end, lanes = tl.maximum(opening, 0) // STEP, tl.cdiv(SQ, STEP), tl.arange(0, STEP)
    steps = end - begin  # for each head; the last query sees every key
    share = tl.cdiv(steps * SHARED, SPLITS)
    first = tl.minimum(split * share, steps * SHARED - 1)
    count = tl.minimum(share, steps * SHARED - split * share)
    head, step = key_head * SHARED + first // steps, begin + first % steps
    dkeys, dvalues = tl.zeros((TILE, BLOCK_D), tl.float32), tl.zeros((TILE, BLOCK_D), tl.float32)
    for _ in range(tl.maximum(count, 1)):  # at least once, for the reason in `steps_over`
        start = step * STEP
        query = _load(q, q_strides, batch, head, start, SQ, D, BLOCK_D, STEP)
        given = _load(grad, grad_strides, batch, head, start, SQ, D, BLOCK_D, STEP)
        # Past the last query, `given` and `delta` are 0, so that nothing is added.
        line = (batch * HKV * SHARED + head).to(tl.int64) * pitch + start
        log, delta = tl.load(logs + line + lanes), tl.load(deltas + line + lanes)
        scores = tl.dot(keys, query.T, input_precision="ieee")
        if start < opening + TILE - 1:
            scores = tl.where((tl.arange(0, TILE) + opening - start)[:, None] <= lanes[None, :], scores, -float("inf"))
        shares = tl.exp2(scores * scale - log[None, :])
        dvalues = tl.dot(shares.to(given.dtype), given, dvalues, input_precision="ieee")
        dshares = tl.dot(values, given.T, input_precision="ieee")
        dscores = (shares * (dshares - delta[None, :])).to(query.dtype)
        dkeys = tl.dot(dscores, query, dkeys, input_precision="ieee")
        head, step = head + (step + 1 == end).to(tl.int32), tl.where(step + 1 == end, begin, step + 1)

    if SPLITS > 1:  # one with no steps of its own has repeated another's
        dkeys, dvalues = tl.where(count > 0, dkeys, 0.0), tl.where(count > 0, dvalues, 0.0)
    place = (split.to(tl.int64) * B * HKV + pair) * SKV + top
    _store(dk, place, dkeys * factor, SKV - top, D)
    _store(dv, place, dvalues, SKV - top, D)


def _stepped(first: Tensor, second: Tensor, tma: bool, rows: int, cols: int) -> tuple[Any, ...]:
    """Two tensors that a loop reads, and their strides, as `_load` takes them."""
    if tma and addressable(first) and addressable(second):
        return describe(first, rows, cols), describe(second, rows, cols), None, None
    return first, second, first.stride(), second.stride()


def differentiate(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, causal: bool, scale: float,
    least_scale: float, config: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the query, key and value, none of which is empty. Every query sees a key."""
    (B, HQ, SQ, D), (HKV, SKV) = query.shape, key.shape[1:3]
    dq, dk, dv = (each.new_empty(each.shape) for each in (query, key, value))
    pitch = cdiv(SQ, config["K_STEP"]) * config["K_STEP"]
    logs, deltas = (query.new_empty((B, HQ, pitch), dtype=torch.float32) for _ in range(2))
    query = -query if scale < 0 else query  # the kernel finds the largest score before it scales
    grad = grad if grad.stride(3) == 1 else grad.contiguous()  # such as the expanded gradient of a sum
    block_d, exponent = max(16, power_of_2(D)), max(abs(scale) * math.log2(math.e), least_scale)
    sizes = B, HKV, HQ // HKV, SQ, SKV, int(causal), config["GROUP_H"], pitch, exponent
    tiles, steps = B * HKV * cdiv(SKV, config["K_TILE"]), HQ // HKV * cdiv(SQ, config["K_STEP"])
    wanted = min(cdiv(config["WAVES"] * tuner.gpu_of(query).sms, tiles), steps // _LEAST_STEPS, _MAX_SPLITS)
    splits = power_of_2(wanted + 1) // 2 or 1
    parts = [each if splits == 1 else each.new_empty((splits, *each.shape), dtype=torch.float32) for each in (dk, dv)]
    with torch.cuda.device(query.get_device()):
        k, v, *strides = _stepped(key, value, config["TMA"], config["Q_STEP"], block_d)
        _query_gradient[(B * HQ * cdiv(pitch, config["Q_TILE"]),)](
            query, k, v, out, grad, dq, logs, deltas, query.stride(), *strides, out.stride(), grad.stride(),
            *sizes, scale, D, block_d, config["Q_TILE"], config["Q_STEP"],
            num_warps=config["Q_WARPS"], num_stages=config["Q_STAGES"],
        )  # fmt: skip
        q, given, q_strides, grad_strides = _stepped(query, grad, config["TMA"], config["K_STEP"], block_d)
        _key_gradients[(tiles * splits,)](
            q, key, value, given, *parts, logs, deltas, q_strides, key.stride(), value.stride(), grad_strides,
            *sizes, abs(scale), D, block_d, config["K_TILE"], config["K_STEP"], splits,
            num_warps=config["K_WARPS"], num_stages=config["K_STAGES"],
        )  # fmt: skip
        for part, total in zip(parts, (dk, dv), strict=True) if splits > 1 else ():
            sum_splits(part, total)
    return dq, dk, dv
