"""Doubles vectors of the given lengths. Prints the blocks that ran, how many configs were timed, and the counts."""

import json
import os
import sys

import torch
import triton
import triton.language as tl

import tuner

exec(os.environ.get("PRELUDE", ""))
timed = []


def clock(call, quantiles):
    timed.append(call())
    return [1.0] * 3


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], ["n"], do_bench=clock)
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


blocks = []
for n in map(int, sys.argv[1:]):
    x, y = torch.randn(n), torch.empty(n)
    double[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
    assert torch.equal(y, 2 * x)
    blocks.append(double.best_config.kwargs["BLOCK"])
if report := tuner.pin_report():
    print(json.dumps([blocks, len(timed), report.launches_pinned, report.launches_missed]))
