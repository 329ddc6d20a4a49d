import factors
import torch
import triton
import triton.language as tl

import tuner


@triton.jit
def _scale(x, y, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, factor * tl.load(x + at, at < n), at < n)


@tuner.template(
    space="space.toml",
    default={"BLOCK": 16},
    shape=lambda x: {"N": x.numel()},
    inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
    reference=lambda x: 2 * x,
)
def scale(x, *, config):
    y = torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, y, x.numel(), factors.FACTORS["double"], **config)
    return y
