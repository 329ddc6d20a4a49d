"""Templates that are awkward to replay in a CUDA graph. They need no kernel."""

import torch

import tuner


def doubling(space, reference=lambda x: 2 * x):
    return tuner.template(
        space=space,
        default={name: values[0] for name, values in space.items()},
        shape=lambda x: {"N": x.numel()},
        inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
        reference=reference,
        shapes=[{"N": 2**20}],
        dtypes=["float32"],
    )


@doubling({"PASSES": [3, 1]}, lambda x: x.mul_(2))
def in_place(x, *, config):
    for _ in range(config["PASSES"] - 1):
        x.neg_()
    return x.mul_(2)


@doubling({"WAIT": ["never", "item", "synchronize"]}, lambda x: 2 * x + 0 * x.numel() * x.isnan().any().item())
def waiting(x, *, config):
    if config["WAIT"] == "item":
        x[0].item()
    if config["WAIT"] == "synchronize":
        torch.cuda.synchronize()
    return 2 * x


@doubling({"BLOCK": [1, 2]})
def always_waiting(x, *, config):
    x[0].item()
    return 2 * x
