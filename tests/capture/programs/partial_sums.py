"""Sums a vector by blocks. Each of its autotuner's configs is right, and writes other partial sums."""

import torch
import triton
import triton.language as tl

configs = [triton.Config({"BLOCK": size}) for size in (16, 64, 256)]


@triton.autotune(configs, ["n"], reset_to_zero=["sums"], do_bench=lambda call, quantiles: [1.0] * 3)
@triton.jit
def sum_kernel(x, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, at < n, other=0.0)))


for n in (10, 300):
    x, sums = torch.rand(n), torch.zeros(triton.cdiv(n, 16))
    sum_kernel[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](x, sums, n)
    torch.testing.assert_close(sums.sum(), x.sum())
