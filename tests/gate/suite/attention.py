"""Flash attention for one head, with P rounded to the inputs' dtype."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import Entry, randn, ways

_QUERIES, _KEYS = 128, 64


@triton.jit(do_not_specialize=["S"])
def _attend(
    q, k, v, out, S, scale, WAY: tl.constexpr, CAUSAL: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    rows, dims = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + rows * D + dims, rows < S, 0.0)
    if WAY == "scales_q_first":
        queries = (queries.to(tl.float32) * scale).to(q.dtype.element_ty)
    top = tl.full((QUERIES, 1), 0.0 if WAY == "max_starts_at_zero" else -1e30, tl.float32)
    total = tl.zeros((QUERIES, 1), tl.float32)
    mixed = tl.zeros((QUERIES, D), tl.float32)
    for start in range(0, S, KEYS):
        keys = start + tl.arange(0, KEYS)
        places, there = keys[:, None] * D + dims, keys[:, None] < S
        scores = tl.dot(queries, tl.trans(tl.load(k + places, there, 0.0)))
        if WAY != "scales_q_first":
            scores *= scale
        if WAY != "attends_to_padding":
            scores = tl.where(keys[None, :] < S, scores, -float("inf"))
        if CAUSAL:
            scores = tl.where(keys[None, :] <= rows + (1 if WAY == "sees_next_token" else 0), scores, -float("inf"))
        if WAY == "no_max_subtraction":
            new_top = tl.zeros((QUERIES, 1), tl.float32)
        else:
            new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        if WAY != "no_rescale":
            mixed *= decay
        values = tl.load(v + places) if WAY == "no_mask_on_v" else tl.load(v + places, there, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed)
        top = new_top
    tl.store(out + rows * D + dims, mixed / total, rows < S)


def _launch(q, k, v, causal, way):
    (S, D), out = q.shape, torch.empty_like(q)
    _attend[(triton.cdiv(S, _QUERIES),)](q, k, v, out, S, 1.4426950408889634 / D**0.5, way, causal, D, _QUERIES, _KEYS)
    return out


def _inputs(S, D, dtype, device, causal):
    return *(randn(S, D, dtype=dtype, device=device) for _ in range(3)), causal


def _shape(q, k, v, causal):
    return {"S": q.shape[0], "D": q.shape[1], "causal": causal}


def _spelled_out(q, k, v, causal):
    scores = q.float() @ k.float().T / q.shape[1] ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def _fused(q, k, v, causal):
    heads = (tensor[None, None] for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal)[0, 0]


@tuner.template(**ways("plain"), shape=_shape, inputs=_inputs, reference=_spelled_out, exact=("D",))
def attention(q, k, v, causal, *, config):
    return _launch(q, k, v, causal, config["WAY"])


# D is not declared exact here: the kernel refuses other head sizes, and the gate must still vary S.
@tuner.template(**ways("plain"), shape=_shape, inputs=_inputs, reference=_fused)
def sdpa(q, k, v, causal, *, config):
    if q.shape[1] != 32:
        raise ValueError("the head size must be 32")
    return _launch(q, k, v, causal, config["WAY"])


FULL, CAUSAL = {"S": 128, "D": 32, "causal": False}, {"S": 100, "D": 32, "causal": True}
ENTRIES = [
    Entry(attention, "plain", "ok", CAUSAL),
    Entry(sdpa, "scales_q_first", "ok", FULL | {"S": 100}),
    Entry(attention, "sees_next_token", "wrong", CAUSAL),
    Entry(attention, "no_rescale", "wrong", FULL),
    Entry(attention, "no_max_subtraction", "wrong", CAUSAL),
    Entry(attention, "max_starts_at_zero", "wrong", FULL),
    Entry(attention, "no_mask_on_v", "wrong", CAUSAL),
    Entry(sdpa, "attends_to_padding", "wrong", FULL, bfloat16=False),
]
