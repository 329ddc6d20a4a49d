"""A training loop whose author chose blocks that are far too small. Its argument is the number of steps, or a mode."""

import itertools
import os
import sys

import torch
import triton
import triton.language as tl

device = "cpu" if triton.knobs.runtime.interpret else "cuda"


@triton.jit
def scale_kernel(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 3 * tl.load(x + offsets, mask=offsets < n), mask=offsets < n)


def scale(x):
    out, n = torch.empty_like(x), x.numel()
    BLOCK = 32
    scale_kernel[(triton.cdiv(n, BLOCK),)](x, out, n, BLOCK=BLOCK)
    return out


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    x = torch.randn(500 if device == "cpu" else 2**24, device=device)
    for _ in itertools.count() if sys.argv[1] == "endless" else range(int(sys.argv[1])):
        assert torch.equal(scale(x), 3 * x)
        if "RANK" in os.environ:
            torch.distributed.all_reduce(torch.ones(1))
    print("done")
