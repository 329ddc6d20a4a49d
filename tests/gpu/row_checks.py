"""What the gate's inputs do not show. A script, since it needs Triton without the interpreter."""

import sys

import torch

from tuner.kernels.activation import activation
from tuner.kernels.cross_entropy import cross_entropy
from tuner.kernels.layernorm import layernorm
from tuner.kernels.quantize_fp8 import quantize_fp8
from tuner.kernels.reduce import reduce
from tuner.kernels.rmsnorm import rmsnorm
from tuner.kernels.rope import rope
from tuner.kernels.softmax import softmax
from tuner.kernels.swiglu import swiglu

SPLIT = {"ROWS": 1, "BLOCK": 8192, "SPLIT": True, "STREAM": True, "num_warps": 8}


def randn(*sizes):
    return torch.randn(*sizes, dtype=torch.float16, device="cuda")


def check(kernel, *args, config=None, last=None):
    """Against the reference in float32: all of the results, or their `last` rows."""
    args, _ = kernel.template.bind(args, {})
    rows, results = slice(last and -last, None), kernel(*args, config=config)
    cut = [a[rows] if torch.is_tensor(a) and len(a) == len(args[0]) else a for a in args]
    truths = kernel.template.reference(*(a.float() if torch.is_tensor(a) and a.itemsize == 2 else a for a in cut))
    for got, truth in zip(*(r if isinstance(r, tuple) else (r,) for r in (results, truths)), strict=True):
        # A tie between two fp8 values may go either way.
        rtol = 0.13 if got.itemsize == 1 else 2e-3 if got.is_floating_point() else 0
        atol = 1e-7 if kernel is softmax else 2e-3
        torch.testing.assert_close(got[rows].double(), truth.double(), rtol=rtol, atol=atol, equal_nan=True)


def large():
    x, weight = randn(2**19 + 64, 4096), randn(4096)
    for kernel, *rest in [
        (softmax,),
        (layernorm, weight, weight),
        (activation,),
        (swiglu, x),
        (swiglu, x[:1].expand_as(x)),  # by rows, and more than a side of the grid holds
        (reduce, "argmax"),
        (quantize_fp8,),
        (quantize_fp8, (1, 128)),
        (cross_entropy, torch.randint(4096, (len(x),), device="cuda"), -100, "none"),
    ]:
        check(kernel, x, *rest, last=8)
    check(rope, x.view(-1, 8, 4, 128), randn(4, 64), randn(4, 64), last=8)
    check(softmax, x.view(-1, 32768), config=SPLIT, last=2)
    x[-1, -2] = 99
    assert reduce(x.view(-1)[:-1], "argmax", None) == x.numel() - 2
    assert reduce(x, "argmax", 0)[-2] == len(x) - 1
    assert softmax(x.view(-1))[-2] == 1


def split():
    """More programs than the card runs at once, so that they wait for each other under load."""
    x, weight = randn(600, 196613), randn(196613)
    for kernel, *rest in [(softmax,), (rmsnorm, weight), (layernorm, weight), (quantize_fp8,)]:
        check(kernel, x, *rest, config=SPLIT)
    first = softmax(x, config=SPLIT)
    assert all(torch.equal(softmax(x, config=SPLIT), first) for _ in range(50))


def special():
    x = randn(6, 20001).round()
    x[0, :19000], x[1], x[2, 9000], x[3, -1], x[4, 0] = -torch.inf, -torch.inf, torch.nan, torch.inf, torch.nan
    for config in (None, SPLIT):
        check(softmax, x, config=config)
        check(quantize_fp8, x, config=config)
    check(softmax, x[:, 1:])
    check(reduce, x, "max")
    check(reduce, x, "argmax")
    check(cross_entropy, x, torch.tensor([19500, 0, -100, 0, 5, 20000], device="cuda"), -100, "none")
    values = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.float16)
    values = values[values.abs() <= 448]  # so the scale is 1
    assert torch.equal(quantize_fp8(values)[0].view(torch.uint8), values.to(torch.float8_e4m3fn).view(torch.uint8))


torch.manual_seed(0)
{"large": large, "split": split, "special": special}[sys.argv[1]]()
print("ok")
