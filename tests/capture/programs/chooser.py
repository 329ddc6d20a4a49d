"""Prints the block that a kernel ran with. Its autotuner finds the second one faster."""

import torch
import triton
import triton.language as tl

times = iter([2.0, 1.0])
configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]


@triton.autotune(configs, [], do_bench=lambda call, quantiles: [next(times)] * 3)
@triton.jit
def block_kernel(out, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)


out = torch.zeros(1, dtype=torch.int32)
block_kernel[(1,)](out)
print(out.item())
