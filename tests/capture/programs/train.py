"""A program that knows nothing of the tuner: an autotuned kernel, a plain in-place one, and children that use them."""

import json
import multiprocessing
import sys

import torch
import triton
import triton.language as tl

device = "cpu" if triton.knobs.runtime.interpret else "cuda"
benchmarks = []


def count_benchmark(call, quantiles):
    benchmarks.append(call)
    return [len(benchmarks)] * 3


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], key=["n"], do_bench=count_benchmark)
@triton.jit
def row_sums(x, out, n, BLOCK: tl.constexpr):
    # It has no loop, so a block that is shorter than a row is wrong.
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, mask=columns < n, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(row))


@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, 2 * tl.load(x + offsets, mask=offsets < n), mask=offsets < n)


def step(rows):
    x = torch.randn(rows, 100, generator=torch.Generator().manual_seed(0)).to(device)
    expected, out = 2 * x.sum(1), torch.empty(rows, device=device)
    double[(triton.cdiv(x.numel(), 512),)](x, x.numel(), BLOCK=512)
    row_sums[(rows,)](x, out, 100)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    for _ in range(3):
        step(int(sys.argv[1]))
    print(json.dumps({"benchmarks": len(benchmarks), "BLOCK": row_sums.best_config.kwargs["BLOCK"]}))
    for method in sys.argv[3:]:
        child = multiprocessing.get_context(method).Process(target=step, args=(3,))
        child.start()
        child.join()
        assert child.exitcode == 0
    sys.exit(int(sys.argv[2]))
