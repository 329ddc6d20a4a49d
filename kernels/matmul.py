"""`a @ b` for any sizes and strides, with an optional epilogue, and its gradients. Sums are kept in 32 bits."""

import math
from typing import Any

import torch
import triton

import tuner

from ._checks import FLOATS, check_placement
from ._matmul.epilogue import FP8, Optional, activated, epilogue_of, finishing, random_extras, result_dtype
from ._matmul.launches import is_row_major, launch
from ._matmul.leading import as_matrix, with_leading_dimensions
from ._matmul.operands import random_matrix
from ._training import lowered, register
from .activation import activation_backward


def _layout(x: torch.Tensor) -> str:
    if x.dim() != 2:  # that of `as_matrix(x)`
        return "strided" if x.is_contiguous() and x.data_ptr() % 16 else "row"
    return "row" if is_row_major(x, 0) else "col" if is_row_major(x, 1) else "strided"


def _shape(
    a: torch.Tensor, b: torch.Tensor, bias: Optional, *, activation: str | None, tf32: bool, **others: Any
) -> dict[str, Any]:
    if not a.dim() or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        found = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise ValueError(f"matmul needs an M x K (or ... x K) tensor and a K x N matrix, not {found}")
    if a.dtype != b.dtype or a.dtype not in (*FLOATS, FP8, torch.int8):
        kinds = "float16, bfloat16, float32, float8_e4m3fn or int8"
        raise TypeError(f"matmul takes two matrices of one dtype, {kinds}; not {a.dtype} and {b.dtype}")
    return {
        "M": math.prod(a.shape[:-1]),
        "N": b.shape[1],
        "K": b.shape[0],
        "a_layout": _layout(a),
        "b_layout": "col" if is_row_major(b, 1) else _layout(b),  # a single element is both
        "epilogue": epilogue_of(a, b.shape[1], bias, activation, (others["scale_a"], others["scale_b"])),
        "tf32": bool(tf32) and a.dtype == torch.float32,
    }


def _inputs(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device,
    a_layout: str = "row", b_layout: str = "col", epilogue: str = "none", tf32: bool = False,
) -> dict[str, Any]:  # fmt: skip
    a, b = random_matrix(M, K, a_layout, dtype, device), random_matrix(K, N, b_layout, dtype, device)
    return {"a": a, "b": b, "tf32": tf32, **random_extras(epilogue, M, N, dtype, device)}


def _reference(
    a: torch.Tensor, b: torch.Tensor, bias: Optional, *,
    activation: str | None, scale_a: Optional, scale_b: Optional, out_dtype: torch.dtype | None, tf32: bool,
) -> torch.Tensor:  # fmt: skip
    if a.dtype == torch.int8:
        return (a.double() @ b.double()).to(torch.int32)  # exact, and torch has no integer product for every shape
    total = a.float() @ b.float() if a.dtype == FP8 else a @ b
    if scale_a is not None and scale_b is not None:
        total = total * scale_a * scale_b
    return activated(total if bias is None else total + bias, activation).to(result_dtype(a.dtype, out_dtype))


def _cublas(
    a: torch.Tensor, b: torch.Tensor, bias: Optional, *,
    activation: str | None, scale_a: Optional, scale_b: Optional, out_dtype: torch.dtype | None, tf32: bool,
) -> torch.Tensor:  # fmt: skip
    if a.dtype == torch.int8:
        return torch._int_mm(a, b)
    if a.dtype == FP8:
        if scale_a is None or scale_b is None:
            raise ValueError("torch has no float8 product without scales")
        return activated(torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16), activation)
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, tf32
    try:
        return activated(a @ b if bias is None else torch.addmm(bias, a, b), activation)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _default(M: int, dtype: torch.dtype) -> dict[str, Any]:
    """Masked pointers, in tiles that fit the shared memory of every card since Ampere."""
    side = 64 if dtype == torch.float32 or M <= 64 else 128
    return {
        "ALGORITHM": "pointer",
        "BLOCK_M": min(side, max(16, triton.next_power_of_2(M))),
        "BLOCK_N": side,
        "BLOCK_K": 32 if dtype == torch.float32 else 64,
        "GROUP_M": 8,
        "SPLIT_K": 1,
        "num_warps": 8 if dtype == FP8 and side == 128 else 4,
        "num_stages": 3,
    }


@tuner.template(
    space="../search_spaces/matmul.toml",
    shapes="../studies/llama3_8b_matmul.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    baseline=_cublas,
    baseline_name="cuBLAS",
    flops=lambda M, N, K: 2 * M * N * K,
    cache_launches=True,
)
@with_leading_dimensions
def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: Optional = None,
    *,
    activation: str | None = None,
    scale_a: Optional = None,
    scale_b: Optional = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    config: dict[str, Any],
) -> torch.Tensor:
    """`activation(a @ b * scale_a * scale_b + bias)` for an M x K and a K x N matrix. `a` may be any ... x K tensor.

    Float32 operands keep their full precision unless `tf32` is set. Int8 gives int32. Only float8 takes scales, and
    it gives bfloat16 or the `out_dtype` float16.
    """
    check_placement("matmul", *(tensor for tensor in (a, b, bias, scale_a, scale_b) if tensor is not None))
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=result_dtype(a.dtype, out_dtype))
    if out.numel():
        with torch.cuda.device(a.get_device()):
            launch(a, b, out, finishing(bias, activation, scale_a, scale_b), **config, TF32=tf32)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: torch.Tensor) -> None:
    (a, b, bias), options, (needs_a, needs_b, _) = inputs, keyword_only_inputs, ctx.needs_input_grad
    if a.dtype == FP8 and (needs_a or needs_b or options["activation"]):
        raise RuntimeError("matmul has no backward pass in float8; call it under torch.no_grad(), or detach its inputs")
    ctx.activation, ctx.tf32, ctx.is_transposed = options["activation"], options["tf32"], b.stride(1) != 1
    again = ctx.activation in ("gelu", "silu")  # their slopes need the product, which was never stored
    kept = (a, needs_b or again), (b, needs_a or again), (bias, again), (output, ctx.activation == "relu")
    ctx.save_for_backward(*(tensor if needed else None for tensor, needed in kept))


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Optional, ...]:
    (a, b, bias, out), (needs_a, needs_b, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.activation == "relu":
        grad = torch.ops.aten.threshold_backward(grad, out, 0)
    elif ctx.activation:
        grad = activation_backward(grad, matmul(a, b, bias, tf32=ctx.tf32), ctx.activation)
    grad = grad.contiguous()  # such as the expanded gradient of a sum
    rows, db = as_matrix(grad), None
    if needs_b:  # in the layout of `b`, so that a linear layer's weight gets a contiguous gradient
        left, right = (rows, as_matrix(a)) if ctx.is_transposed else (as_matrix(a), rows)
        db = matmul(left.T, right, tf32=ctx.tf32)
        db = db.T if ctx.is_transposed else db
    return matmul(grad, b.T, tf32=ctx.tf32) if needs_a else None, db, rows.sum(0) if needs_bias else None


register(matmul, _backward, _save, lambda a, b, bias, **options: lowered(a, b, bias=bias))
