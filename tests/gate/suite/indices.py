"""Kernels that take indices: a gather, a scatter into a cache, and attention over a paged cache."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_D, _ROWS, _PAGE, _PAGES = 16, 64, 16, 4


@triton.jit(do_not_specialize=["M"])
def _gather(table, ids, out, M, WAY: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    picked = tl.load(ids + rows, rows < M, -1)
    real = picked > 0 if WAY == "skips_row_zero" else picked >= 0
    values = tl.load(table + tl.where(real, picked, 1) * D + cols).to(tl.float32)
    values = values * real.to(tl.float32) if WAY == "multiplies_by_mask" else tl.where(real, values, 0.0)
    tl.store(out + rows * D + cols, values, rows < M)


def _gather_inputs(M, dtype, device):
    """Even rows only, and -1 for padding."""
    ids = torch.randint(8, (M,), device=device) * 2
    ids[::5] = -1
    return randn(16, _D, dtype=dtype, device=device), ids


@tuner.template(
    **ways("loads_then_selects"),
    shape=lambda table, ids: {"M": len(ids)},
    inputs=_gather_inputs,
    reference=lambda table, ids: table[ids].masked_fill(ids[:, None] < 0, 0),
)
def gather(table, ids, *, config):
    out = table.new_empty(len(ids), _D)
    _gather[(triton.cdiv(len(ids), _ROWS),)](table, ids, out, len(ids), config["WAY"], _D, _ROWS)
    return out


@triton.jit(do_not_specialize=["M"])
def _scatter(cache, new, slots, M, WAY: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    slot = tl.load(slots + rows, rows < M, -1)
    live = rows < M if WAY == "stores_padding" else slot >= 0
    values = tl.load(new + rows * D + cols, rows < M, 0.0).to(tl.float32)
    if WAY == "blends_with_stale_slot":
        values += 0.0 * tl.load(cache + slot * D + cols, live, 0.0).to(tl.float32)
    tl.store(cache + slot * D + cols, values, live)


def _scatter_inputs(M, dtype, device):
    slots = torch.randperm(2 * M, device=device)[:M].clone()
    slots[::7] = -1
    return randn(2 * M, _D, dtype=dtype, device=device), randn(M, _D, dtype=dtype, device=device), slots


def _scatter_reference(cache, new, slots):
    cache[slots[slots >= 0]] = new[slots >= 0]


@tuner.template(
    **ways("plain"),
    shape=lambda cache, new, slots: {"M": len(new)},
    inputs=_scatter_inputs,
    reference=_scatter_reference,
)
def scatter(cache, new, slots, *, config):
    _scatter[(triton.cdiv(len(new), _ROWS),)](cache, new, slots, len(new), config["WAY"], _D, _ROWS)


@triton.jit
def _paged(q, k, v, table, lengths, out, WAY: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, PAGES: tl.constexpr):
    sequence, tokens, dims = tl.program_id(0), tl.arange(0, PAGES * PAGE), tl.arange(0, D)
    live = tokens < tl.load(lengths + sequence)
    slots = tl.load(table + sequence * PAGES + tokens // PAGE) * PAGE + tokens % PAGE
    places = slots[:, None] * D + dims[None, :]
    scores = tl.sum(tl.load(k + places).to(tl.float32) * tl.load(q + sequence * D + dims).to(tl.float32)[None, :], 1)
    if WAY == "adds_mask_to_scores":
        scores += tl.where(live, 0.0, -float("inf"))
    else:
        scores = tl.where(live, scores, -float("inf"))
    weights = tl.exp((scores - tl.max(scores)) * 0.25)
    if WAY == "masked_loads":
        values = tl.load(v + places, live[:, None], 0.0).to(tl.float32)
    else:
        values = tl.load(v + places).to(tl.float32)
        if WAY != "reads_stale_values":
            values = tl.where(live[:, None], values, 0.0)
    tl.store(out + sequence * D + dims, tl.sum(weights[:, None] * values, 0) / tl.sum(weights))


def _paged_inputs(B, dtype, device):
    k, v = (randn(B * _PAGES + 2, _PAGE, _D, dtype=dtype, device=device) for _ in range(2))
    table = torch.randperm(len(k), device=device)[: B * _PAGES].view(B, _PAGES).int()
    return randn(B, _D, dtype=dtype, device=device), k, v, table, torch.randint(1, _PAGES * _PAGE, (B,), device=device)


def _paged_reference(q, k, v, table, lengths):
    rows = []
    for query, pages, length in zip(q, table, lengths.tolist(), strict=True):
        keys, values = (cache[pages].flatten(0, 1)[:length].float() for cache in (k, v))
        rows.append((keys @ query.float() * 0.25).softmax(0) @ values)
    return torch.stack(rows).to(q.dtype)


@tuner.template(
    **ways("masked_loads"), shape=lambda q, *rest: {"B": len(q)}, inputs=_paged_inputs, reference=_paged_reference
)
def paged_attention(q, k, v, table, lengths, *, config):
    out = torch.empty_like(q)
    _paged[(len(q),)](q, k, v, table, lengths, out, config["WAY"], _D, _PAGE, _PAGES)
    return out


TOKENS, SEQUENCES = {"M": 50}, {"B": 2}
ENTRIES = [
    Entry(gather, "loads_then_selects", "ok", TOKENS),
    Entry(scatter, "plain", "ok", TOKENS),
    Entry(paged_attention, "masked_loads", "ok", SEQUENCES),
    Entry(paged_attention, "loads_then_selects", "ok", SEQUENCES, FLOAT),
    Entry(gather, "multiplies_by_mask", "wrong", TOKENS),
    Entry(gather, "skips_row_zero", "wrong", TOKENS, FLOAT),
    Entry(scatter, "stores_padding", "out_of_bounds", TOKENS, FLOAT),
    Entry(scatter, "blends_with_stale_slot", "wrong", TOKENS, FLOAT),
    Entry(paged_attention, "reads_stale_values", "wrong", SEQUENCES),
    Entry(paged_attention, "adds_mask_to_scores", "wrong", SEQUENCES, FLOAT),
]
