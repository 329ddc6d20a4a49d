"""A CUDA C++ kernel whose configs may lack the bounds check, fail to compile, or ask for too many threads."""

import torch

import tuner

_twice = tuner.CudaSource("cuda_faults.cu")


@tuner.template(
    space={"THREADS": [100, 128, 2048], "CHECKED": [False, True]},
    rules=["CHECKED or THREADS == 128"],
    default={"THREADS": 128, "CHECKED": False},
    shape=lambda x: {"N": len(x)},
    inputs=lambda N, device: (torch.randn(N, device=device),),
    reference=lambda x: 2 * x,
    shapes=[{"N": 1003}],
    dtypes=["float32"],
)
def twice(x, *, config):
    y = torch.empty_like(x)
    _twice(x, y, len(x), **config)
    return y
