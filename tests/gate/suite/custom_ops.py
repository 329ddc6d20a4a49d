"""A kernel that runs inside torch custom ops, and whose output ends in padding that nobody writes."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_BLOCK, _PADDING = 1024, 20


@triton.jit(do_not_specialize=["N"])
def _double(x, out, N, WAY: tl.constexpr, BLOCK: tl.constexpr, PADDING: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if WAY == "skips_last_element":
        end = N - 1
    elif WAY == "zeroes_padding":
        end = N + PADDING
    elif WAY == "stores_past_the_end":
        end = N + PADDING + 1
    else:
        end = N
    tl.store(out + i, 2 * tl.load(x + i, i < N, 0.0).to(tl.float32), i < end)


def _launch(x: torch.Tensor, way: str) -> torch.Tensor:
    out = x.new_empty(len(x) + _PADDING)
    _double[(triton.cdiv(len(out) + 1, _BLOCK),)](x, out, len(x), way, _BLOCK, _PADDING)
    return out


# As vLLM registers its kernels.
_LIBRARY = torch.library.Library("mutants", "FRAGMENT")
_LIBRARY.define("registered(Tensor x, str way) -> Tensor")
for _backend in ("CPU", "CUDA"):
    _LIBRARY.impl("registered", _launch, _backend)


@torch.library.custom_op("mutants::outer", mutates_args=())
def _outer(x: torch.Tensor, way: str) -> torch.Tensor:
    return torch.ops.mutants.registered(x, way)


def _reference(x):
    out = x.new_empty(len(x) + _PADDING)
    out[: len(x)] = 2 * x
    return out


_template = tuner.template(
    **ways("plain"),
    shape=lambda x: {"N": len(x)},
    inputs=lambda N, dtype, device: (randn(N, dtype=dtype, device=device),),
    reference=_reference,
)


@_template
def registered(x, *, config):
    return torch.ops.mutants.registered(x, config["WAY"])


@_template
def nested(x, *, config):
    return _outer(x, config["WAY"])


SHAPE = {"N": 300}
ENTRIES = [
    Entry(registered, "plain", "ok", SHAPE),
    Entry(nested, "zeroes_padding", "ok", SHAPE, FLOAT),
    Entry(registered, "stores_past_the_end", "out_of_bounds", SHAPE, FLOAT),
    Entry(nested, "stores_past_the_end", "out_of_bounds", SHAPE, FLOAT),
    Entry(nested, "skips_last_element", "wrong", SHAPE),
]
