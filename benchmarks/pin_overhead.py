"""The host time that a pin adds to a launch. The launch itself is left out, so this needs no card.

python benchmarks/pin_overhead.py
"""

import os
import tempfile
import timeit

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

import tuner
from tuner.capture.pin.files import save_pin
from tuner.capture.triton_sites import AutotunedSite, PlainSite
from tuner.core.gpu import INTERPRETER
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import CAPTURED

_CALLS = 2000


@triton.jit
def kernel(x, y, z, stride, n, eps, BLOCK: tl.constexpr):
    pass


def microseconds(launched, constants: dict) -> float:
    return 1e6 * min(timeit.repeat(lambda: launched[(8,)](*ARGS, **constants), number=_CALLS, repeat=25)) / _CALLS


InterpretedFunction.run = lambda *args, **kwargs: None
ARGS = (*(torch.empty(8, 64) for _ in range(3)), 64, 64, 1e-6)
configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
autotuned = triton.autotune(configs, ["n"], do_bench=lambda call, quantiles: [0.0] * 3)(kernel)
cases = {"plain": (PlainSite(kernel, None), {"BLOCK": 64}), "autotuned": (AutotunedSite(autotuned, None), {})}
store = tempfile.TemporaryDirectory()
os.environ["TUNER_STORE"] = store.name
before = {name: microseconds(site.kernel, constants) for name, (site, constants) in cases.items()}
for site, constants in cases.values():
    shape = site.shape(ARGS, {"grid": (8,), "warmup": False, **constants})
    origin = Origin(f"{CAPTURED}{site.module}:{site.name}", "", site.source, "", "cpu", "", "", "", "")
    config = {"num_warps": 2} | ({} if constants else {"BLOCK": 128})
    save_pin(origin, Result(Task(site.name, INTERPRETER.name, "float32", shape), "ok", config), print)
tuner.pin()
for name, (site, constants) in cases.items():
    print(f"{name}: {before[name]:.1f} us as it is, {microseconds(site.kernel, constants):.1f} us pinned")
