"""A template with no kernel, so that it is quick. `BLOCK` must hold a row, and `MODE=wrong` is wrong."""

import time
from pathlib import Path

import torch

import tuner


@tuner.template(
    space={"BLOCK": [16, 64], "MODE": ["right", "wrong"]},
    rules=["BLOCK >= N", "BLOCK <= 2 * N or MODE == 'wrong' or M > sms"],
    default=lambda N: {"BLOCK": 16 if N <= 16 else 64, "MODE": "right"},
    shape=lambda x: {"M": x.shape[0], "N": x.shape[1]},
    inputs=lambda M, N, dtype, device: (torch.randn(M, N, dtype=dtype, device=device),),
    reference=lambda x: 2 * x,
    baseline_name="one product",
    shapes=[{"M": 8, "N": 16}, {"M": 8, "N": 64}],
)
def rows(x, *, config):
    if Path("upgraded").exists():  # stands for an upgrade that slows every config, and leaves the source as it was
        time.sleep(0.01)
    return x * (2 if config["MODE"] == "right" else 3)
