"""The host time of launches and calls as their author wrote them, and with pins.

    python benchmarks/pin_overhead.py --gpu h100
    python benchmarks/pin_overhead.py --gpu cpu    # Triton's own Python and real binaries, but no driver call

Each figure is the least CPU time of many short rounds, in which the two variants take turns.
"""

import argparse
import os
import tempfile
import time
import timeit
from functools import partial
from itertools import count

import torch
import triton
import triton.language as tl
from inductor_kernel import as_inductors
from stand_in_driver import activate, activate_inductor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

import tuner
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.entry import as_written, definition_of
from tuner.capture.inductor_site import InductorSite
from tuner.capture.pin.files import save_pin
from tuner.capture.triton_sites import AutotunedSite, PlainSite
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import CAPTURED

_CALLS, _ROUNDS = 200, 60


@triton.jit
def kernel(x, y, z, stride, n, eps, BLOCK: tl.constexpr):
    pass


@triton.jit
def untuned(x, y, z, stride, n, eps, BLOCK: tl.constexpr):
    pass


@triton.jit
def inner(x, y, z, stride, n, eps, BLOCK: tl.constexpr):
    pass


@triton.jit
def generated(x, y, z, xnumel, XBLOCK: tl.constexpr):
    pass


@triton.jit
def generated_untuned(x, y, z, xnumel, XBLOCK: tl.constexpr):
    pass


configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
autotuned = triton.autotune(configs, ["stride"], do_bench=lambda call, quantiles: [0.0] * 3)(kernel)


def host(x, y, eps):
    BLOCK = 64
    z = torch.empty_like(x)
    inner[(-(-x.numel() // BLOCK),)](x, y, z, x.stride(0), x.numel(), eps, BLOCK=BLOCK)
    return z


def store(site, tensor: torch.Tensor, config: dict, args: tuple, kwargs: dict) -> None:
    origin = Origin(f"{CAPTURED}{site.module}:{site.name}", "", site.source, "", "cpu", "", "", "", "")
    task = Task(site.name, tuner.gpu_of(tensor).name, "float32", site.shape(args, kwargs))
    save_pin(origin, Result(task, "ok", config), print)


def microseconds(call) -> float:
    return 1e6 * timeit.timeit(call, timer=time.thread_time, number=_CALLS) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", default="cpu")
    on_card = parser.parse_args().gpu != "cpu"
    if not on_card:
        activate(lambda source, metadata: lambda *args: None)
        activate_inductor(lambda *args: None)
    x, y, z, other = (torch.empty(rows, 64, device="cuda" if on_card else "cpu") for rows in (8, 8, 8, 9))
    args, keywords, lengths = (x, y, z, 64, 64, 1e-6), {"grid": (8,), "warmup": False}, count(65)
    store(PlainSite(kernel, None), x, {"num_warps": 2}, args, keywords | {"BLOCK": 64})
    store(AutotunedSite(autotuned, None), x, {"num_warps": 2, "BLOCK": 128}, args, keywords)
    store(CallSite(host, definition_of(host)), x, {"BLOCK": 128, "num_warps": 2}, (x, y, 1e-6), {})
    compiled, compiled_untuned = as_inductors(generated, 3), as_inductors(generated_untuned, 3)
    store(InductorSite(compiled, None), x, {"XBLOCK": 128, "num_warps": 2, "num_stages": 1}, (x, y, z, 512), {})
    cases = {
        "plain kernel, pinned": lambda _: kernel[(8,)](*args, BLOCK=64),
        "plain kernel, missed": lambda _: kernel[(8,)](other, *args[1:], BLOCK=64),
        "plain kernel with no pins": lambda _: untuned[(8,)](*args, BLOCK=64),
        "autotuned kernel, pinned": lambda _: autotuned[(8,)](*args),
        "autotuned kernel, missed": lambda _: autotuned[(8,)](other, *args[1:]),
        "autotuned kernel, first launch of a new shape": lambda _: autotuned[(8,)](x, y, z, 64, next(lengths), 1e-6),
        "host function, pinned": lambda function: function(x, y, 1e-6),
        "host function, missed": lambda function: function(other, y, 1e-6),
        "Inductor's kernel, pinned": lambda _: compiled.run(x, y, z, 512, stream=0),
        "Inductor's kernel with no pins": lambda _: compiled_untuned.run(x, y, z, 512, stream=0),
    }
    variants = [(JITFunction.run, Autotuner.run, CachingAutotuner.run, as_written(host).__code__)]
    tuner.pin()
    for case in cases.values():
        case(host)
    variants.append((JITFunction.run, Autotuner.run, CachingAutotuner.run, host.__code__))
    print("| Case | As written, us | With pins, us |\n| --- | ---: | ---: |")
    for name, case in cases.items():
        times = [[], []]
        for _ in range(_ROUNDS):
            for own, variant in zip(times, variants, strict=True):
                JITFunction.run, Autotuner.run, CachingAutotuner.run, host.__code__ = variant
                own.append(microseconds(partial(case, host)))
            if on_card:
                torch.cuda.synchronize()
        print(f"| {name} | {min(times[0]):.1f} | {min(times[1]):.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNER_STORE"] = folder
        main()
