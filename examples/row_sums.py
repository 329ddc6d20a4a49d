"""A CUDA C++ kernel of your own, made tunable. Run: tuner search examples/row_sums.py:row_sums"""

import torch

import tuner

_sum_rows = tuner.CudaSource("row_sums.cu")


@tuner.template(
    space={"THREADS": [64, 128, 256, 512], "UNROLL": [1, 4, 8]},
    default={"THREADS": 256, "UNROLL": 1},
    shape=lambda x: {"M": x.shape[0], "N": x.shape[1]},
    inputs=lambda M, N, dtype, device: (torch.randn(M, N, dtype=dtype, device=device),),
    reference=lambda x: x.sum(-1),
    shapes=[{"M": 4096, "N": 5003}],
)
def row_sums(x, *, config):
    x = x.contiguous()
    sums = x.new_empty(x.shape[0])
    _sum_rows(x, sums, *x.shape, ELEMENT=x.dtype, **config)
    return sums
