"""The kernels behind `attention`: an online softmax over tiles of keys, and the merge of split keys."""

import triton
import triton.language as tl

from ._dependent_launch import follow, lead
from ._matmul.products import corner

# Stands for the peak of no scores. With minus infinity, a row that has met no key yet would turn to NaN.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _load(source, strides, batch, head, start, SKV, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile of keys or values. A source with no strides is a descriptor."""
    if strides is None:
        tile = source.load([batch, head, start, 0]).reshape(BLOCK_N, BLOCK_D)
    else:
        rows, cols = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_D)[None, :]
        source += batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + start.to(tl.int64) * strides[2]
        source += rows.to(tl.int64) * strides[2] + cols.to(tl.int64) * strides[3]
        tile = tl.load(source, (rows < SKV - start) & (cols < D), 0.0)
    return tile


@triton.jit(do_not_specialize=["B", "HKV", "SHARED", "SQ", "SKV", "causal", "GROUP_H"])
def attend(
    q, k, v, out, logs, q_strides, k_strides, v_strides, B, HKV, SHARED, SQ, SKV, causal, scale, GROUP_H,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LEADS: tl.constexpr,
):  # fmt: skip
    """A tile's rows run through the SHARED query heads of one key head, and then along the queries.

    So a decode step reads each key once. The grid's second axis splits the keys; then `out` is [splits, B, HQ, SQ, D],
    and `logs` gets the logarithm of each row's weight.
    """
    lead(LEADS)
    blocks = tl.cdiv(SQ * SHARED, BLOCK_M)
    pair, block = corner(tl.program_id(0), B * HKV, blocks, GROUP_H, 1, 1)
    batch, head = pair // HKV, pair % HKV
    top = (blocks - 1 - block) * BLOCK_M  # the last queries see the most keys, so they start first
    rows, cols = top + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    places, heads = rows // SHARED, (head * SHARED + rows % SHARED).to(tl.int64)
    lines = tl.where(places < SQ, rows % SHARED * SQ + places, -1)  # of the output, from this key head's first
    q += (batch.to(tl.int64) * q_strides[0] + heads * q_strides[1] + places.to(tl.int64) * q_strides[2])[:, None]
    query = tl.load(q + cols.to(tl.int64) * q_strides[3], (places < SQ)[:, None] & (cols < D), 0.0)

    reach = tl.where(causal != 0, SKV - SQ + 1, SKV)  # the keys that the first query sees
    visible = tl.minimum(reach + places, SKV)
    fewest = tl.minimum(reach + top // SHARED, SKV)
    most = tl.maximum(tl.minimum(reach + (top + BLOCK_M - 1) // SHARED, SKV), 0)
    first, last = 0, tl.cdiv(most, BLOCK_N)
    if logs is not None:
        share = tl.cdiv(last, tl.num_programs(1))
        first = tl.minimum(tl.program_id(1) * share, last)
        last = tl.minimum(first + share, last)

    total, weight = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), _NO_PEAK, tl.float32)
    # One loop, since a second for the masked tiles would fill its pipeline again. It runs at least once, for the
    # reason in `steps_over`; a step past the end sees no key.
    for step in range(first, tl.maximum(last, first + 1)):
        start = step * BLOCK_N
        keys = _load(k, k_strides, batch, head, start, SKV, D, BLOCK_D, BLOCK_N)
        scores = tl.dot(query, keys.T, input_precision="ieee")
        if start + BLOCK_N > fewest:
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < (visible - start)[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares = tl.exp2(scores * scale - new_peak[:, None])  # one fused multiply-add for each score
        shrink = tl.exp2(peak - new_peak)
        weight, peak = weight * shrink + tl.sum(shares, 1), new_peak
        values = _load(v, v_strides, batch, head, start, SKV, D, BLOCK_D, BLOCK_N)
        total = tl.dot(shares.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")

    # A row that sees no key has met some values with a share of 0, which makes NaN of an infinite one.
    total, weight = tl.where((weight == 0)[:, None], 0.0, total), tl.where(weight == 0, 1.0, weight)
    base = (tl.program_id(1).to(tl.int64) * B * HKV + pair) * SHARED * SQ
    mean = (total * (1 / weight)[:, None]).to(out.dtype.element_ty)
    tl.store(out + (base + lines)[:, None] * D + cols, mean, (lines >= 0)[:, None] & (cols < D))
    if logs is not None:
        tl.store(logs + base + lines, peak + tl.log2(weight), lines >= 0)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts, logs, out, splits, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, FOLLOWS: tl.constexpr
):
    """One row's mean over the splits, each by its weight."""
    follow(FOLLOWS)
    line, split, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    lines = split.to(tl.int64) * tl.num_programs(0) + line
    sizes = tl.load(logs + lines, split < splits, -float("inf"))
    means = tl.load(parts + lines[:, None] * D + cols, (split < splits)[:, None] & (cols < D), 0.0)
    weights = tl.exp2(sizes - tl.max(sizes))
    mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + line * D + cols, mean.to(out.dtype.element_ty), cols < D)
