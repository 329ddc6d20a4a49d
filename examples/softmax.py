"""A kernel of your own, made tunable. Run: tuner search examples/softmax.py:softmax"""

import torch
import triton
import triton.language as tl

import tuner


@triton.jit
def _softmax(x, y, N, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * N + cols
    row = tl.load(x + places, cols < N, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + places, weights / tl.sum(weights), cols < N)


@tuner.template(
    space={"BLOCK": [256, 1024, 4096], "num_warps": [2, 4, 8]},
    rules=["BLOCK >= N"],
    default=lambda N: {"BLOCK": triton.next_power_of_2(N), "num_warps": 4},
    shape=lambda x: {"M": x.shape[0], "N": x.shape[1]},
    inputs=lambda M, N, dtype, device: (torch.randn(M, N, dtype=dtype, device=device),),
    reference=lambda x: x.softmax(-1),
    shapes=[{"M": 4, "N": 1003}],
)
def softmax(x, *, config):
    x = x.contiguous()
    y = torch.empty_like(x)
    _softmax[(x.shape[0],)](x, y, x.shape[1], **config)
    return y
