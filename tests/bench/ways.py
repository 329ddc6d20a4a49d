"""A template with one config for each thing that a bench may meet."""

import os
import time

import torch

import tuner


@tuner.template(
    space={"WAY": ["fast", "slow", "wrong", "fatal"]},
    default={"WAY": "fast"},
    shape=lambda x: {"N": x.numel()},
    inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
    reference=lambda x: 2 * x,
    shapes=[{"N": 8}],
    exact=["N"],
)
def ways(x, *, config):
    if config["WAY"] == "fatal":
        os._exit(3)
    if config["WAY"] == "slow":
        time.sleep(0.05)
    return x * (3 if config["WAY"] == "wrong" else 2)
