"""The gradient of softmax or log-softmax from its result: a sum along each row, and then a pointwise step.

A row that fits one tile is read once. A longer one is read twice: by one program, or by several in two launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._sizes import cdiv, power_of_2
from .addressing import as_rows, bodies, body_tile, edge_tile, eviction, is_ragged, load_tile, share_of
from .exponentials import exp


@triton.jit
def _read(sources, tile, EVICT: tl.constexpr):
    grad, grad_gap, y, y_gap = sources
    return load_tile(grad, grad_gap, tile, 0.0, EVICT), load_tile(y, y_gap, tile, 0.0, EVICT)


@triton.jit
def _sum(pair, LOG: tl.constexpr):
    given = pair[0].to(tl.float32)
    return tl.sum(given if LOG else given * pair[1], 1, keep_dims=True)


@triton.jit
def _write(out, tile, pair, total, LOG: tl.constexpr):
    given, y = pair[0].to(tl.float32), pair[1].to(tl.float32)
    tl.store(out + tile[2], given - exp(y) * total if LOG else y * (given - total), tile[3])


@triton.jit(do_not_specialize=["M", "N"])
def _softmax_gradient(
    grad, y, out, sums, M, N, grad_gap, y_gap, STEP: tl.constexpr,
    LOG: tl.constexpr, RAGGED: tl.constexpr, EVICT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """STEP is "once" or "twice" for whole rows. For split ones, "sum" fills `sums`, and "write" reads them."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    split, splits = tl.program_id(1), tl.num_programs(1)
    body, sources = bodies(rows, M, N, RAGGED), (grad, grad_gap, y, y_gap)
    first, last = share_of(N, split, splits, BLOCK)
    total = tl.zeros((ROWS, 1), tl.float32)
    if RAGGED:
        edge = edge_tile(body, M, N, split == 0, split == 0)
        at_edge = _read(sources, edge, "")

    if STEP == "once":
        tile = body_tile(body, 0, BLOCK)[0]
        pair = _read(sources, tile, EVICT)
        total = _sum(pair, LOG)
    elif STEP == "write":
        lanes = tl.arange(0, LANES)[None, :]
        total = tl.sum(tl.load(sums + rows * splits + lanes, (rows < M) & (lanes < splits), 0.0), 1, keep_dims=True)
    else:
        for step in range(first, last):
            total += _sum(_read(sources, body_tile(body, step * BLOCK, BLOCK)[0], ""), LOG)
    if RAGGED and STEP != "write":
        total += _sum(at_edge, LOG)

    if STEP == "sum":
        tl.store(sums + rows * splits + split, total, rows < M)
    elif STEP == "once":
        _write(out, tile, pair, total, LOG)
    else:
        for step in range(first, last):  # backwards, since the end is the likeliest to be cached
            behind = body_tile(body, (first + last - 1 - step) * BLOCK, BLOCK)[0]
            _write(out, behind, _read(sources, behind, EVICT), total, LOG)
    if RAGGED and STEP != "sum":
        _write(out, edge, at_edge, total, LOG)


def differentiate(
    grad: Tensor, y: Tensor, log: bool, ROWS: int, BLOCK: int, SPLITS: int, STREAM: bool, num_warps: int
) -> Tensor:
    """Along the last dimension."""
    out = y.new_empty(y.shape)
    if not out.numel():
        return out
    N = y.shape[-1]
    M, (grad, grad_gap), (y, y_gap) = y.numel() // N, as_rows(grad), as_rows(y)
    sums = y.new_empty((M, SPLITS), dtype=torch.float32) if SPLITS > 1 else None
    with torch.cuda.device(y.get_device()):
        for step in ("sum", "write") if SPLITS > 1 else ("once",) if BLOCK >= N else ("twice",):
            _softmax_gradient[cdiv(M, ROWS), SPLITS](
                grad, y, out, sums, M, N, grad_gap, y_gap, step, log, is_ragged(N), eviction(STREAM), ROWS, BLOCK,
                power_of_2(SPLITS), num_warps=num_warps,
            )  # fmt: skip
    return out
