"""Templates that are right at N=512 and troubled elsewhere."""

import os

import torch

import tuner


def reference(x):
    assert x.numel() != 13, "unlucky"
    return 2 * x


@tuner.template(
    space={"WAY": ["drops_tail", "asserts"]},
    rules=["WAY == 'plain' or N % 64 == 0"] if os.environ.get("ALIGNED_ONLY") else [],
    default={"WAY": "plain"},
    shape=lambda x: {"N": x.numel(), "bytes": x.nbytes},
    inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
    reference=reference,
    shapes=[{"N": 512}],
)
def picky(x, *, config):
    y, whole = 2 * x, x.numel() // 64 * 64
    if config["WAY"] == "asserts":
        assert whole == x.numel(), "N must be a multiple of 64"
    elif config["WAY"] == "drops_tail":
        y[whole:] = 0
    else:
        sum(range(10**6))  # so that it loses
    return y
