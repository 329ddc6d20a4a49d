"""SwiGLU: `silu(x) * y`."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways


@triton.jit(do_not_specialize=["N", "stride"])
def _swiglu(x, y, out, N, stride, WAY: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < N
    gate = tl.load(x + i * stride, live, 0.0).to(tl.float32)
    up = tl.load(y + i, live, 0.0)
    if WAY == "exp_overflows":
        sigmoid = tl.exp(gate) / (1 + tl.exp(gate))
    else:
        sigmoid = 1 / (1 + tl.exp2(gate * -1.4426950408889634))
    if WAY == "narrow_arithmetic":
        result = (gate.to(up.dtype) * sigmoid.to(up.dtype) * up).to(tl.float32)
    else:
        result = gate * sigmoid * up.to(tl.float32)
    if WAY == "through_fp16":
        result = result.to(tl.float16).to(tl.float32)
    if WAY == "one_bad_element":
        result = tl.where(i == N // 3, result * 1.25 + 0.25, result)
    if WAY == "flushes_small_values":
        result = tl.where(tl.abs(result) < 1e-3, 0.0, result)
    if WAY == "clobbers_input":
        tl.store(x + i * stride, gate * sigmoid, live)
    if WAY == "no_store_mask":
        tl.store(out + i, result)
    elif WAY == "mask_off_by_one":
        tl.store(out + i, result, i <= N)
    else:
        tl.store(out + i, result, live)
    if WAY == "writes_before_start":
        tl.store(out + i - 1, result, i == 0)


def _launch(x, y, out, way):
    size = len(x)
    block = 1024 if x.is_cuda or size < 2**16 else 2**18  # the interpreter is fast only on large blocks
    programs = size // block if way == "grid_rounds_down" else triton.cdiv(size, block)
    _swiglu[(programs,)](x, y, out, size, 1 if way == "ignores_stride" else x.stride(0), way, block)
    return out


def _inputs(N, dtype, device, step=1, tiny=False):
    x, y = randn(N * step + 1, dtype=dtype, device=device), randn(N, dtype=dtype, device=device)
    return x[1::step], y * 1e-20 if tiny else y


def _reference(x, y):
    return (torch.nn.functional.silu(x.float()) * y.float()).to(x.dtype)


@tuner.template(**ways("plain"), shape=lambda x, y: {"N": len(x)}, inputs=_inputs, reference=_reference)
def swiglu(x, y, *, config):
    out = torch.empty_like(y, dtype=FLOAT if config["WAY"] == "wrong_dtype" else y.dtype)
    return _launch(x, y, out, config["WAY"])


@tuner.template(
    **ways("plain"),
    shape=lambda x, y, out: {"N": len(x)},
    inputs=lambda N, dtype, device: (*_inputs(N, dtype, device), torch.empty(N, dtype=dtype, device=device)),
    reference=lambda x, y, out: out.copy_(_reference(x, y)),
)
def swiglu_into(x, y, out, *, config):
    _launch(x, y, out, config["WAY"])
    return out


ALIGNED, RAGGED = {"N": 2048}, {"N": 2000}
ENTRIES = [
    Entry(swiglu, "plain", "ok", RAGGED, FLOAT, "fast_exp"),
    Entry(swiglu, "plain", "ok", RAGGED | {"step": 3}, note="strided"),
    Entry(swiglu, "plain", "ok", RAGGED | {"tiny": True}, FLOAT, "tiny"),
    Entry(swiglu, "narrow_arithmetic", "ok", RAGGED),
    Entry(swiglu_into, "plain", "ok", RAGGED),
    Entry(swiglu, "no_store_mask", "out_of_bounds", ALIGNED),
    Entry(swiglu, "mask_off_by_one", "out_of_bounds", RAGGED),
    Entry(swiglu, "writes_before_start", "out_of_bounds", RAGGED),
    Entry(swiglu, "grid_rounds_down", "wrong", ALIGNED),
    Entry(swiglu_into, "grid_rounds_down", "wrong", RAGGED),
    Entry(swiglu, "ignores_stride", "wrong", RAGGED | {"step": 2}),
    Entry(swiglu, "clobbers_input", "wrong", RAGGED),
    Entry(swiglu, "exp_overflows", "wrong", RAGGED),
    Entry(swiglu, "through_fp16", "wrong", RAGGED, FLOAT),
    Entry(swiglu, "flushes_small_values", "wrong", RAGGED),
    Entry(swiglu, "one_bad_element", "wrong", {"N": 2**20}),
    Entry(swiglu, "wrong_dtype", "wrong", RAGGED),
]
