"""A script whose host functions are called once each, right after they are defined. It prints the tiles that ran."""

import json

import torch
import triton
import triton.language as tl

TILES = {}


def attention(q, k, v):
    BLOCK_M = 16
    out = torch.empty_like(q)
    attend[(triton.cdiv(len(q), BLOCK_M),)](q, k, v, out, len(q), q.shape[1], BLOCK_M=BLOCK_M, BLOCK_N=32)
    return out


@triton.jit
def attend(q, k, v, out, n, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows, d = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, D)
    queries = tl.load(q + rows[:, None] * D + d, rows[:, None] < n, other=0.0)
    top, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    sums = tl.zeros([BLOCK_M, D], tl.float32)
    for start in range(0, n, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        keys = tl.load(k + columns[:, None] * D + d, columns[:, None] < n, other=0.0)
        scores = tl.where(columns < n, tl.dot(queries, tl.trans(keys)), -1e30)
        new = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new[:, None]), tl.exp(top - new)
        values = tl.load(v + columns[:, None] * D + d, columns[:, None] < n, other=0.0)
        top, total, sums = new, total * decay + tl.sum(weights, 1), sums * decay[:, None] + tl.dot(weights, values)
    tl.store(out + rows[:, None] * D + d, sums / total[:, None], rows[:, None] < n)


@triton.jit
def negate(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, -tl.load(x + i, i < n), i < n)


@torch.library.custom_op("script::check", mutates_args=())
def check(x: torch.Tensor) -> None:
    assert x.isfinite().all()


def checked(x):
    torch.ops.script.check(x)  # a worker has no such operator
    negate[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel(), BLOCK=1024)


if __name__ == "__main__":
    attend.add_pre_run_hook(lambda *args, **kwargs: TILES.update(BLOCK_M=kwargs["BLOCK_M"], BLOCK_N=kwargs["BLOCK_N"]))
    q, k, v = torch.randn(3, 60, 16).unbind()
    out = attention(q, k, v)
    checked(out)
    torch.testing.assert_close(-out, (q @ k.T).softmax(-1) @ v, atol=1e-4, rtol=1e-4)
    print(json.dumps(TILES))
