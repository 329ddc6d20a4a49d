"""A template with no kernel. One mode is wrong at some ragged sizes."""

import time

import torch

import tuner


@tuner.template(
    space={"BLOCK": [64, 1024], "MODE": ["masked", "unmasked"]},
    rules=["BLOCK == 1024 or N <= 256"],
    features={"padding": "cdiv(N, BLOCK) * BLOCK / N"},
    default={"BLOCK": 1024, "MODE": "masked"},
    shape=lambda x: {"M": len(x), "N": x.shape[1], "even": x.shape[1] % 2 == 0, "elements": x.numel()},
    inputs=lambda M, N, dtype, device: (torch.randn(M, N, dtype=dtype, device=device),),
    reference=lambda x: 2 * x,
)
def chunked(x, *, config):
    time.sleep(0.001 * (config["BLOCK"] == 1024) + 0.001 * (config["MODE"] == "masked"))
    y = 2 * x
    if config["MODE"] == "unmasked" and x.shape[1] % 16 == 4:
        y[:, -1] = 0
    return y
