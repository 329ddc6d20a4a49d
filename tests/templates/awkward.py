"""Templates whose baselines need care, and ones that launch through `triton.autotune`."""

import ctypes
import itertools
import time

import torch
import triton
import triton.language as tl

import tuner


def template(name, reference=lambda x: 2 * x, **options):
    return tuner.template(
        name=name,
        space={"BLOCK": [64, 128]},
        default={"BLOCK": 64},
        shape=lambda x: {"N": x.numel()},
        inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
        reference=reference,
        shapes=[{"N": 100}],
        dtypes=["float32"],
        **options,
    )


def double(x, *, config):
    return x + x


def by_backward(x):
    x.requires_grad_()
    (x * x).sum().backward()
    return x.grad


calls = itertools.count()
raises = template("raises", baseline=lambda x: x.no_such_method())(double)
raises_later = template("raises_later", baseline=lambda x: 1 / (next(calls) % 2 - 1))(double)
crashes = template("crashes", baseline=lambda x: ctypes.string_at(0))(double)
faults = template("faults", baseline=lambda x: x[torch.tensor([10**6], device=x.device)])(double)
hangs = template("hangs", baseline=lambda x: time.sleep(600))(double)
autograd = template("autograd", reference=by_backward)(double)
slow_calls = itertools.count()


def slowly(x):
    """Fails from its sixth run on: two make the expected results, and three find that it is too slow to race."""
    assert next(slow_calls) < 5
    for _ in range(1000):
        x = -x
    time.sleep(0.05)
    return 2 * x


slow_reference = template("slow_reference", reference=slowly)(double)
slow_baseline = template("slow_baseline", baseline=lambda x: time.sleep(0.05))(double)


@triton.jit
def _add(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def _add_in_small_blocks(x, y, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 256)
    _add(x, y, n, BLOCK)


def autotuned(kernel, **options):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 128, 256)], ["n"], **options)(kernel)


def with_helper(name, helper):
    @template(name)
    def host(x, *, config):
        n, y = x.numel(), torch.zeros_like(x)
        _add[(triton.cdiv(n, config["BLOCK"]),)](x, y, n, **config)
        helper[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
        return y

    return host


helped = with_helper("helped", autotuned(_add_in_small_blocks))
helped_with_reset = with_helper("helped_with_reset", autotuned(_add, reset_to_zero=["y"]))
_still_autotuned = autotuned(_add)


@template("conflicting")
def conflicting(x, *, config):
    y = x.clone()
    _still_autotuned[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, y, x.numel(), **config)
    return y
