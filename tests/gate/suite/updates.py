"""In place: a step of SGD with momentum."""

import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_BLOCK = 1024


@triton.jit(do_not_specialize=["N"])
def _step(weights, velocity, gradient, N, WAY: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    if WAY == "last_block_overlaps":  # harmless out of place, but here some elements step twice
        start = tl.minimum(start, N - BLOCK)
    i = start + tl.arange(0, BLOCK)
    live = i >= 0 if WAY == "no_masks" else i < N
    slope = tl.load(gradient + i, live).to(tl.float32)
    speed = 0.9 * tl.load(velocity + i, live).to(tl.float32) + slope
    tl.store(weights + i, tl.load(weights + i, live).to(tl.float32) - 0.001 * speed, live)
    if WAY != "forgets_velocity":
        tl.store(velocity + i, speed, live)
    if WAY == "zeroes_gradient":
        tl.store(gradient + i, 0.0, live)


def _inputs(N, dtype, device, packed=False):
    if packed:
        return tuple(randn(3, N, dtype=dtype, device=device))
    return tuple(randn(N, dtype=dtype, device=device) for _ in range(3))


def _reference(weights, velocity, gradient):
    return weights.sub_(velocity.mul_(0.9).add_(gradient), alpha=0.001)


@tuner.template(**ways("plain"), shape=lambda w, v, g: {"N": len(w)}, inputs=_inputs, reference=_reference)
def sgd(weights, velocity, gradient, *, config):
    _step[(triton.cdiv(len(weights), _BLOCK),)](weights, velocity, gradient, len(weights), config["WAY"], _BLOCK)
    return weights


ENTRIES = [
    Entry(sgd, "plain", "ok", {"N": 2000}),
    Entry(sgd, "plain", "ok", {"N": 2000, "packed": True}, FLOAT, "one_storage"),
    Entry(sgd, "no_masks", "out_of_bounds", {"N": 2000}),
    Entry(sgd, "last_block_overlaps", "wrong", {"N": 2048}, FLOAT, devices=("cpu",)),
    Entry(sgd, "forgets_velocity", "wrong", {"N": 2000}),
    Entry(sgd, "zeroes_gradient", "wrong", {"N": 2000, "packed": True}),
]
