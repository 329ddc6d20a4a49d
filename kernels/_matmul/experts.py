"""The kernels behind `fused_moe`. A slot is one of a token's `top_k` visits to an expert."""

from typing import Any

import torch
import triton
import triton.language as tl

from .._sizes import cdiv, power_of_2
from .products import corner
from .tiles import cut_groups, find_group, steps_over


@triton.jit(do_not_specialize=["slots"])
def _sort(ids, order, ends, slots, BLOCK: tl.constexpr):
    """Lists this program's expert's slots, after those of the experts before it."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        chosen = tl.load(ids + first + lanes, first + lanes < slots, -1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, slots, BLOCK):
        mine = tl.load(ids + first + lanes, first + lanes < slots, -1) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, first + lanes, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["E", "slots", "row_tiles", "repeats", "GROUP_SIZE_M"])
def _project(
    x, weights, out, order, ends, E, slots, row_tiles, repeats, N, K, expert_stride, row_stride, GROUP_SIZE_M,
    BLOCK_E: tl.constexpr, BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr,
):  # fmt: skip
    """`out[slot] = weights[expert] @ x[slot // repeats]`. The tiles and their order are vLLM's, as its configs need."""
    row_tile, col = corner(tl.program_id(0), row_tiles, N, GROUP_SIZE_M, 1, BLOCK_SIZE_N)
    starts, stops, tile_ends = cut_groups(ends, E, slots, BLOCK_E, BLOCK_SIZE_M)
    expert, start, end, first = find_group(row_tile, starts, stops, tile_ends, BLOCK_SIZE_M)
    if start < end and expert < E:
        rows = start + (row_tile - first) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
        cols, ks = col + tl.arange(0, BLOCK_SIZE_N), tl.arange(0, BLOCK_SIZE_K)
        slot = tl.load(order + rows, rows < end, 0)
        left_at = x + (slot // repeats).to(tl.int64)[:, None] * K + ks[None, :]
        right_at = weights + expert.to(tl.int64) * expert_stride + cols.to(tl.int64)[None, :] * row_stride + ks[:, None]
        total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
        for step in range(steps_over(K, BLOCK_SIZE_K)):
            live = ks < K - step * BLOCK_SIZE_K
            left = tl.load(left_at, (rows < end)[:, None] & live[None, :], 0.0)
            right = tl.load(right_at, live[:, None] & (cols < N)[None, :], 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
            left_at += BLOCK_SIZE_K
            right_at += BLOCK_SIZE_K
        places = slot.to(tl.int64)[:, None] * N + cols[None, :]
        tl.store(out + places, total.to(out.dtype.element_ty), (rows < end)[:, None] & (cols < N)[None, :])


@triton.jit
def _activate(both, out, N, BLOCK: tl.constexpr):
    slot, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * slot * N + cols, cols < N, 0.0).to(tl.float32)
    up = tl.load(both + (2 * slot + 1) * N + cols, cols < N, 0.0).to(tl.float32)
    tl.store(out + slot * N + cols, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), cols < N)


@triton.jit(do_not_specialize=["E"])
def _mix(parts, shares, ids, out, E, K, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for visit in tl.static_range(TOP_K):
        slot = token * TOP_K + visit
        expert = tl.load(ids + slot)
        part = tl.load(parts + slot * K + cols, (cols < K) & (expert >= 0) & (expert < E), 0.0)
        total += part.to(tl.float32) * tl.load(shares + slot).to(tl.float32)
    tl.store(out + token * K + cols, total.to(out.dtype.element_ty), cols < K)


def run_experts(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, shares: torch.Tensor, ids: torch.Tensor, config: dict[str, Any]
) -> torch.Tensor:
    """The tensors are dense, but for the weights' outer dimensions. Both products use one binary."""
    (E, K, N), (M, top_k), slots = w2.shape, ids.shape, ids.numel()
    order, ends = ids.new_empty(slots, dtype=torch.int32), ids.new_empty(E, dtype=torch.int32)
    # Only the device knows the groups, so the grid allows for a part tile in each.
    row_tiles = min(slots, slots // config["BLOCK_SIZE_M"] + E)

    def project(rows: torch.Tensor, weights: torch.Tensor, repeats: int) -> torch.Tensor:
        result = x.new_empty((slots, weights.shape[1]))
        _project[(row_tiles * cdiv(weights.shape[1], config["BLOCK_SIZE_N"]),)](
            rows, weights, result, order, ends, E, slots, row_tiles, repeats, *weights.shape[1:], *weights.stride()[:2],
            BLOCK_E=max(32, power_of_2(E + 1)), **config,
        )  # fmt: skip
        return result

    _sort[(E,)](ids, order, ends, slots, BLOCK=2048, num_warps=8)
    hidden, out = x.new_empty((slots, N)), x.new_empty((M, K))
    _activate[slots, cdiv(N, 1024)](project(x, w1, top_k), hidden, N, BLOCK=1024)
    _mix[M, cdiv(K, 1024)](project(hidden, w2, 1), shares, ids, out, E, K, TOP_K=top_k, BLOCK=1024)
    return out
