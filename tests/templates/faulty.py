"""Templates whose configs misbehave, each in its own way. They run on the interpreter and on a card."""

import ctypes
import os
import time

import torch
import triton
import triton.language as tl

import tuner


@triton.jit
def _double(x, y, N, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < N, 0.0) * (3 if FAULT == "wrong" else 2)
    if FAULT == "uncompilable":
        values += tl.arange(0, 3)
    if FAULT == "unmasked":
        tl.store(y + places, values)
    elif FAULT == "wild":
        tl.store(y + places + 2**45, values, places < N)
    else:
        tl.store(y + places, values, places < N)


def doubling(faults, name, **options):
    @tuner.template(
        name=name,
        space={"FAULT": faults, "BLOCK": [256, 512]},
        default={"FAULT": faults[0], "BLOCK": 256},
        shape=lambda x: {"N": x.numel()},
        inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
        reference=lambda x: 2 * x,
        shapes=[{"N": 1000}],
        **options,
    )
    def double(x, *, config):
        fault = config["FAULT"]
        if fault == "needs_data":
            x[0].item()
        elif fault == "raises":
            raise ValueError("not today")
        elif fault == "segfault":
            ctypes.string_at(0)
        elif fault == "exits":
            os._exit(3)
        elif fault == "stalls":
            time.sleep(30)
        elif fault == "spins" and x.device.type == "cuda":
            torch.cuda._sleep(6 * 10**9)  # about three seconds
        elif fault == "slow":
            time.sleep(0.1)
        y = torch.empty_like(x)
        _double[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, y, x.numel(), **config)
        return y

    return double


hostile = doubling(
    ["none", "wrong", "unmasked", "uncompilable", "raises", "segfault", "exits", "stalls"],
    "hostile",
    rules=["FAULT == 'none' or BLOCK == 256"],
)
on_card = doubling(["none", "wild", "spins", "needs_data", "unmasked", "uncompilable"], "on_card")
ragged = doubling(["slow", "unmasked"], "ragged")
hopeless = doubling(["wrong"], "hopeless")
empty = doubling(["none"], "empty", rules=["BLOCK > N"])
