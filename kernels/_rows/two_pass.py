"""Kernels that summarise each row and then rewrite it: softmax, the norms and per-row quantisation.

There are three algorithms. A row that fits one tile stays in registers. A longer one is either read twice by one
program, the second time from L2 if it is still there, or split among programs that keep their parts in registers
while they exchange summaries.

A summary is `(first, second, count)`, all float32, and `second` is never negative. A kernel supplies two functions:

- `FOLD(summary, firsts, seconds, weights, added)` adds a tile to a summary. The tile holds other summaries, of
  `weights` elements each and `added` in all, or plain elements if `seconds` is None.
- `APPLY(values, summary, tile, extra)` gives the tile's results.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .addressing import as_rows, bodies, body_tile, edge_tile, eviction, is_ragged, load_tile, plain_tile

LOWEST = tl.constexpr(-3.4028234663852886e38)
# These only steer loops and masks, so one binary serves every size.
SIZES = ["M", "N", "patience"]
# How often a program asks for the other parts' summaries, which normally come within a few microseconds.
_PATIENCE = 128


@triton.jit
def empty_summary(ROWS: tl.constexpr, PAD: tl.constexpr):
    zeros = tl.zeros((ROWS, 1), tl.float32)
    return tl.maximum(zeros + PAD, LOWEST), zeros, zeros


@triton.jit
def _read(x, gap, residual, tile, PAD: tl.constexpr, EVICT: tl.constexpr):
    values = load_tile(x, gap, tile, PAD, EVICT)
    if residual is not None:
        values += load_tile(residual, 0, tile, PAD, EVICT)
    return values


@triton.jit
def _per_column(vector, tile):
    found = 0.0
    if vector is not None:
        found = tl.load(vector + tile[1], tile[3])
    return found


@triton.jit
def _write(out, summed, weight, bias, tile, values, results, gains, shifts):
    if weight is not None:
        results *= gains
    if bias is not None:
        results += shifts
    tl.store(out + tile[2], results, tile[3])
    if summed is not None:
        tl.store(summed + tile[2], values, tile[3])


@triton.jit
def _publish(word, summary):
    """Both numbers go in one word, so that no fence is needed. The spare sign bit marks it as written."""
    high = summary[0].to(tl.int32, bitcast=True).to(tl.int64) << 32
    packed = high | (summary[1].to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64) | (1 << 31)
    tl.atomic_xchg(word + tl.zeros((1, 1), tl.int32), packed, sem="relaxed")


@triton.jit
def _await(words, lanes, parts, patience):
    """Each thread has a lane of its own. If two read one word they could disagree, and diverge at a barrier."""
    found = tl.zeros(lanes.shape, tl.int64)
    missing, patience = parts > 0, tl.cast(patience, tl.int32)
    while missing & (patience > 0):
        found = tl.load(words + lanes, lanes < parts, 0, volatile=True)
        missing = tl.sum((found != 0).to(tl.int32)) < parts
        patience -= 1
    return found, missing


@triton.jit
def sweep(
    x, out, words, M, N, gap, patience, residual, summed, weight, bias, extra,
    FOLD: tl.constexpr, APPLY: tl.constexpr, PAD: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    ALGORITHM: tl.constexpr = PLAN[0]
    ROWS: tl.constexpr = PLAN[1]
    BLOCK: tl.constexpr = PLAN[2]
    THREADS: tl.constexpr = PLAN[3]
    RAGGED: tl.constexpr = PLAN[4]
    EVICT: tl.constexpr = PLAN[5]
    steps = (N - 1) // BLOCK + 1
    group, part = tl.program_id(0), 0
    if ALGORITHM == "split":
        group, part = group // steps, group % steps
    body = bodies(group.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], M, N, RAGGED)
    empty = empty_summary(ROWS, PAD)
    if RAGGED:
        edge = edge_tile(body, M, N, True, True)
        edge_values = _read(x, gap, residual, edge, PAD, "")

    if ALGORITHM == "twice":
        summary = empty
        for step in range(steps):
            ahead, added = body_tile(body, step * BLOCK, BLOCK)
            summary = FOLD(summary, _read(x, gap, residual, ahead, PAD, "").to(tl.float32), None, ahead[3], added)
    else:
        tile, count = body_tile(body, part * BLOCK, BLOCK)
        values = _read(x, gap, residual, tile, PAD, EVICT)
        if ALGORITHM == "once":  # asked for now, they arrive with the row
            gains, shifts = _per_column(weight, tile), _per_column(bias, tile)
        summary = FOLD(empty, values.to(tl.float32), None, tile[3], count)

    if ALGORITHM == "split":
        words += group.to(tl.int64) * steps
        lanes = tl.arange(0, THREADS)[None, :]
        _publish(words + part, summary)
        found, missing = _await(words, lanes, steps, patience)
        if missing:  # nothing promises that the others run at the same time, so do their work and never hang
            for other in range(steps):
                theirs, size = body_tile(body, other * BLOCK, BLOCK)
                made = FOLD(empty, _read(x, gap, residual, theirs, PAD, "").to(tl.float32), None, theirs[3], size)
                _publish(words + other, made)
            found = _await(words, lanes, steps, 2**31 - 1)[0]
            values = _read(x, gap, residual, tile, PAD, EVICT)  # so that its registers were free meanwhile
        firsts = tl.where(lanes < steps, (found >> 32).to(tl.int32).to(tl.float32, bitcast=True), PAD)
        seconds = (found & 0x7FFFFFFF).to(tl.int32).to(tl.float32, bitcast=True)
        summary = FOLD(empty, firsts, seconds, tl.minimum(tl.maximum(body[3] - lanes * BLOCK, 0), BLOCK), body[3])
        gains, shifts = _per_column(weight, tile), _per_column(bias, tile)

    if RAGGED:
        summary = FOLD(summary, edge_values.to(tl.float32), None, edge[3], N - body[3])
        edge = edge_tile(body, M, N, part == 0, part == 0)
        edge_results = APPLY(edge_values.to(tl.float32), summary, edge, extra)
        edge_gains, edge_shifts = _per_column(weight, edge), _per_column(bias, edge)
        _write(out, summed, weight, bias, edge, edge_values, edge_results, edge_gains, edge_shifts)

    if ALGORITHM == "twice":
        for step in range(steps):  # backwards, since the end of the row is the likeliest to be cached
            tile = body_tile(body, (steps - 1 - step) * BLOCK, BLOCK)[0]
            values = _read(x, gap, residual, tile, PAD, EVICT)
            gains, shifts = _per_column(weight, tile), _per_column(bias, tile)
            results = APPLY(values.to(tl.float32), summary, tile, extra)
            _write(out, summed, weight, bias, tile, values, results, gains, shifts)
    else:
        results = APPLY(values.to(tl.float32), summary, tile, extra)
        _write(out, summed, weight, bias, tile, values, results, gains, shifts)


def launch(
    kernel: Any, x: torch.Tensor, out: torch.Tensor, *rest: Any,
    ROWS: int, BLOCK: int, SPLIT: bool = False, STREAM: bool = False, num_warps: int = 4,
) -> None:  # fmt: skip
    """Runs a kernel whose parameters are `x, out, words, M, N, gap, patience`, then `rest`, then `PLAN`."""
    if not x.numel():
        return
    N = x.shape[-1]
    M = x.numel() // N
    x, gap = as_rows(x)
    algorithm = "once" if BLOCK >= N else "split" if SPLIT else "twice"
    programs, words = -(-M // ROWS), None
    if algorithm == "split":
        programs *= -(-N // BLOCK)
        words = x.new_zeros(programs, dtype=torch.int64)
    patience = 1 if x.is_cpu else _PATIENCE  # the interpreter runs programs in turn
    plan = (algorithm, ROWS, BLOCK, 32 * num_warps, is_ragged(N), eviction(STREAM))
    with torch.cuda.device(x.get_device()):
        kernel[(programs,)](x, out, words, M, N, gap, patience, *rest, plan, num_warps=num_warps)


def default(M: int, N: int) -> dict[str, Any]:
    return {**plain_tile(M, N, 16384 if N <= 16384 else 8192), "SPLIT": False, "STREAM": False}
