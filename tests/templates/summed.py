"""A row sum whose CHUNK changes the order of its additions, and whose ROWS does not. It needs no kernel."""

import torch

import tuner


@tuner.template(
    space={"CHUNK": [8, 32], "ROWS": [1, 2]},
    default={"CHUNK": 8, "ROWS": 1},
    shape=lambda x: {"M": x.shape[0], "N": x.shape[1]},
    inputs=lambda M, N, dtype, device: (torch.randn(M, N, dtype=dtype, device=device),),
    reference=lambda x: x.sum(1),
    shapes=[{"M": 6, "N": 100}],
)
def summed(x, *, config):
    return torch.cat([sum(part.sum(1) for part in rows.split(config["CHUNK"], 1)) for rows in x.split(config["ROWS"])])
