"""One tuner's turn in `peers.py`: tunes `a @ w.T` for each shape, then times its kernels against cuBLAS."""

import itertools
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import triton

Linear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
ROUNDS = 60


def exported() -> Linear:
    from tuner.kernels import matmul

    return lambda a, w: matmul(a, w.T)


def autotune() -> Linear:
    """Our masked-pointer kernel, under a list of 16 configs such as people write."""
    from tuner.kernels._matmul.products import by_pointers

    tiles = [
        (128, 256, 8),
        (256, 128, 8),
        (128, 128, 4),
        (128, 64, 4),
        (64, 128, 4),
        (64, 256, 4),
        (64, 64, 4),
        (32, 64, 4),
    ]
    configs = [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=stages)
        for (m, n, warps), (k, stages) in itertools.product(tiles, [(64, 4), (128, 3)])
    ]
    kernel = triton.autotune(configs, key=["M", "N", "K"])(by_pointers)

    def linear(a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        (M, K), N = a.shape, w.shape[0]
        out = a.new_empty(M, N)
        launch = kernel[lambda c: (triton.cdiv(M, c["BLOCK_M"]) * triton.cdiv(N, c["BLOCK_N"]),)]
        launch(a, w, out, M, N, K, K, 1, 1, K, 8, None, None, ACTIVATION=None, TF32=False, EARLY=False, M_MULTIPLE=1)
        return out

    return linear


def inductor() -> Linear:
    options: dict[str, Any] = {
        "max_autotune": True,
        "max_autotune_gemm_backends": "TRITON",
        "triton.enable_persistent_tma_matmul": True,
    }
    return torch.compile(lambda a, w: a @ w.T, dynamic=False, options=options)


def helion() -> Linear:
    from helion_matmul import product

    return lambda a, w: product(a, w.T)


def main(name: str, shapes: list[list[int]]) -> None:
    linear = {"tuner": exported, "triton.autotune": autotune, "inductor": inductor, "helion": helion}[name]()
    operands = [[torch.randn(rows, K, dtype=torch.bfloat16, device="cuda") for rows in (M, N)] for M, N, K in shapes]
    outputs = [linear(a, w) for a, w in operands]
    torch.cuda.synchronize()
    tuned_at = time.time()

    from tuner.bench.cards import choose_card
    from tuner.bench.timing.stopwatch import Stopwatch

    stopwatch, speeds = Stopwatch(choose_card("auto"), timeout_s=60), []
    for (a, w), out in zip(operands, outputs, strict=True):
        assert (out - a @ w.T).float().norm() < 0.01 * out.float().norm(), f"{name} is wrong"
        calls = [partial(linear, a, w), partial(torch.mm, a, w.T)]
        (theirs, cublas), complaint = stopwatch.time(calls, lambda: None, ROUNDS)
        if complaint:
            print(f"warning: {complaint}", file=sys.stderr)
        speeds.append(median(cublas) / median(theirs))
    print(json.dumps({"tuned_at": tuned_at, "speeds": speeds, "gpu": torch.cuda.get_device_name()}))


# Helion imports this name, which torch 2.11 lacks. So do the processes that it spawns, which import this file first.
if sys.argv[1:2] == ["helion"]:
    from torch._inductor.runtime import triton_compat

    vars(triton_compat).setdefault("IntelGPUError", type("IntelGPUError", (Exception,), {}))

if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
