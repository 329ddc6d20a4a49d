"""The sum of each row."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_ROWS = 64
_SPLIT = ("atomics", "atomics_into_empty", "stale_workspace", "rare_race", "unguarded_add")
_kept = {}  # what flawed host functions remember between calls


@triton.jit(do_not_specialize=["M", "N"])
def _row_sums(x, out, launches, M, N, WAY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.arange(0, ROWS)
    lanes = tl.zeros((ROWS, BLOCK), tl.float32)
    end = N
    if WAY == "dropped_tail":
        end = N // BLOCK * BLOCK
    for start in range(tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        if WAY == "masks_by_multiplying":
            lanes += tl.load(x + rows[:, None] * N + cols, rows[:, None] < M, 0.0).to(tl.float32) * (cols < N)
        else:
            lanes += tl.load(x + rows[:, None] * N + cols, (rows[:, None] < M) & (cols < N), 0.0).to(tl.float32)
        if WAY == "narrow_accumulator":
            lanes = lanes.to(x.dtype.element_ty).to(tl.float32)
    total, live = tl.sum(lanes, 1), rows < M
    if WAY == "rare_race":  # the interpreter runs programs in turn, so this loses an update as a race would
        live = live & (tl.atomic_add(launches, 1) % 27 != 11)
    if WAY == "unguarded_add":
        tl.store(out + rows, tl.load(out + rows, live) + total, live)
    else:
        tl.atomic_add(out + rows, total, live)


def _inputs(M, N, dtype, device, data="normal"):
    x = randn(M, N, dtype=dtype, device=device)
    if data == "spread":
        x *= torch.logspace(-15, 10, M, device=device)[:, None]
    if data == "cancelling":
        x -= x.mean(1, keepdim=True)
    return (x,)


def _shape(x):
    return {"M": x.shape[0], "N": x.shape[1]}


@tuner.template(**ways("plain"), shape=_shape, inputs=_inputs, reference=lambda x: x.sum(1))
def row_sums(x, *, config):
    (M, N), way = x.shape, config["WAY"]
    out = x.new_empty(M, dtype=FLOAT) if way == "atomics_into_empty" else x.new_zeros(M, dtype=FLOAT)
    if way == "stale_workspace":
        out = _kept.setdefault((x.device, x.dtype, M), out)
    launches = _kept.setdefault(x.device, x.new_zeros(1, dtype=torch.int32))
    block = 16 if way in ("narrow_accumulator", "unguarded_add") else 256
    _row_sums[(triton.cdiv(N, block) if way in _SPLIT else 1,)](x, out, launches, M, N, way, _ROWS, block)
    if way == "small_rows_lost":
        out = torch.where(out.abs() < 1e-7 * out.abs().max(), 0, out)
    return out.to(x.dtype, copy=True)


@triton.jit(do_not_specialize=["M", "N"])
def _running_sums(x, out, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    carried = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, N, BLOCK):
        values = tl.load(x + rows * N + start + cols, (rows < M) & (start + cols < N), 0.0)
        # The interpreter's cumsum adds one term after another.
        sums = tl.cumsum(tl.where(cols == 0, values + carried, values), 1)
        carried = tl.sum(tl.where(cols == BLOCK - 1, sums, 0.0), 1, keep_dims=True)
    tl.store(out + rows, carried, rows < M)


@tuner.template(**ways("plain"), shape=_shape, inputs=_inputs, reference=lambda x: x.sum(1))
def running_sums(x, *, config):
    out = x.new_empty(len(x))
    _running_sums[(1,)](x, out, *x.shape, 4, 1024 if x.is_cuda else 2**15)
    return out


ALIGNED, RAGGED = {"M": 48, "N": 512}, {"M": 48, "N": 500}
ENTRIES = [
    Entry(row_sums, "atomics", "ok", RAGGED),
    Entry(row_sums, "plain", "ok", RAGGED | {"data": "spread"}, FLOAT, "rows_of_any_scale"),
    Entry(row_sums, "atomics", "ok", RAGGED | {"data": "cancelling"}, FLOAT, "cancelling"),
    Entry(running_sums, "plain", "ok", {"M": 2, "N": 32000}, FLOAT),
    Entry(row_sums, "narrow_accumulator", "wrong", {"M": 48, "N": 2048}),
    Entry(row_sums, "dropped_tail", "wrong", ALIGNED),
    Entry(row_sums, "masks_by_multiplying", "wrong", RAGGED),
    Entry(row_sums, "atomics_into_empty", "wrong", RAGGED),
    Entry(row_sums, "small_rows_lost", "wrong", RAGGED | {"data": "spread"}, FLOAT),
    Entry(row_sums, "stale_workspace", "flaky", RAGGED),
    Entry(row_sums, "rare_race", "flaky", RAGGED),
    Entry(row_sums, "unguarded_add", "wrong", {"M": 48, "N": 8192}, devices=("cuda",)),
]
