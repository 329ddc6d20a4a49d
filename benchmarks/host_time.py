"""The whole host time of an eager call, beside torch's, on a GPU.

    python benchmarks/host_time.py

Calls are queued in batches too short to fill the card's queue, so the host never waits for it. The three ways
take turns, and each figure is the median of its batches.
"""

import runpy
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from tuner import kernels
from tuner.runtime.kernel import Kernel

BATCHES, CALLS = 25, 100


def cases() -> dict[str, tuple[Kernel, Callable[..., object], tuple[object, ...]]]:
    randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    softmax = runpy.run_path(str(Path(__file__).parents[1] / "examples/softmax.py"))["softmax"]
    sdpa = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    weight, cache = randn(4096, 4096).T, (randn(1, 8, 4096, 128), randn(1, 8, 4096, 128))
    return {
        "`matmul`, 16 x 4096 x 4096": (kernels.matmul, torch.matmul, (randn(16, 4096), weight)),
        "`matmul`, 1024 x 4096 x 4096": (kernels.matmul, torch.matmul, (randn(1024, 4096), weight)),
        "`rmsnorm`, 16 x 4096": (
            kernels.rmsnorm,
            lambda x, w: torch.rms_norm(x, (4096,), w),
            (randn(16, 4096), randn(4096)),
        ),
        "`attention`, 1 query, 4,096 keys": (kernels.attention, sdpa, (randn(1, 32, 1, 128), *cache)),
        "`attention`, 128 queries, 4,096 keys": (kernels.attention, sdpa, (randn(1, 32, 128, 128), *cache)),
        "The example softmax, 16 x 1003": (softmax, lambda x: torch.softmax(x, -1), (randn(16, 1003),)),
    }


def microseconds(call: Callable[[], object], calls: int = CALLS) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def main() -> None:
    warnings.simplefilter("ignore")  # that the example has no configs
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds of the host\n")
    print("| Call | torch | `cache_launches=True` | `False` | Over torch | The call that records |\n|" + " --- |" * 6)
    for name, (kernel, theirs, args) in cases().items():
        cached, plain = (Kernel(replace(kernel.template, cache_launches=choice)) for choice in (True, False))
        calls = [partial(function, *args) for function in (theirs, cached, plain)]
        for call in calls:
            call()
        recording = max(microseconds(calls[1], 1) for _ in range(20))
        assert torch.equal(cached(*args), plain(*args))
        batches = [[microseconds(call) for call in calls] for _ in range(BATCHES)]
        base, fast, slow = map(statistics.median, zip(*batches, strict=True))
        print(f"| {name} | {base:.1f} | {fast:.1f} | {slow:.1f} | {fast / base:.2f}x | {recording:.0f} |", flush=True)


if __name__ == "__main__":
    main()
