"""A template with a huge space and no kernel, for tests of the search around it."""

import torch

import tuner


@tuner.template(
    space={name: range(10) for name in "ABCDEFGHI"},
    default=dict.fromkeys("ABCDEFGHI", 0),
    shape=lambda x: {"N": x.numel()},
    inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
    reference=lambda x: x.mul_(2),
    shapes=[{"N": 64}],
)
def plain(x, *, config):
    return x.mul_(2)
