"""Float8 operands with their scales, and the dense product of those that are scaled by block."""

from typing import Any

import torch

import tuner

from .._sizes import cdiv

Tensor = torch.Tensor
FP8 = torch.float8_e4m3fn


def whole_numbers(*sizes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From -3 to 3. Hopper sums float8 products in about 14 bits, which hold sums of these exactly."""
    if dtype != FP8 and tuner.gpu_of(torch.empty(0, device=device)).capability:
        # The interpreter cannot run float8, so there the same values are stored in float16.
        raise tuner.TunerError(f"on a card, quantised operands are float8_e4m3fn, not {dtype}")
    return torch.empty(sizes, dtype=torch.float16, device=device).random_(-3, 4).to(dtype)


def scales(*sizes: int, typical: float, device: torch.device) -> Tensor:
    return torch.empty(sizes, dtype=torch.float32, device=device).uniform_(0.5 * typical, 1.5 * typical)


def dequantised(values: Tensor, scale: Tensor, rows: int, columns: int) -> Tensor:
    """In float32. A scale covers a block of `rows` by `columns`, or is broadcast if `columns` is 0."""
    if columns:
        scale = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        scale = scale[..., : values.shape[-2], : values.shape[-1]]
    return values.float() * scale


def result_dtype(operand: Tensor) -> torch.dtype:
    return torch.bfloat16 if operand.dtype == FP8 else operand.dtype


def product_inputs(M: int, N: int, K: int, block: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    """Each token has a scale for each `block` of its features, and the weights one for each square of that side."""
    if block < 16 or block & (block - 1):
        raise tuner.TunerError(f"block must be a power of two from 16 up, not {block}")
    a, b = (whole_numbers(rows, K, dtype=dtype, device=device) for rows in (M, N))
    a_scale = scales(M, cdiv(K, block), typical=0.5, device=device)
    b_scale = scales(cdiv(N, block), cdiv(K, block), typical=0.5 * max(K, 1) ** -0.5, device=device)
    return a, b, a_scale, b_scale, block


def product_shape(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: int) -> dict[str, Any]:
    return {"M": len(a), "N": len(b), "K": a.shape[1], "block": block}


def product_reference(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: int) -> Tensor:
    return (dequantised(a, a_scale, 1, block) @ dequantised(b, b_scale, block, block).T).to(result_dtype(a))


def product_config(block: int, stages: int) -> dict[str, Any]:
    """What both engines launch where they find no file. They differ only in the stages."""
    tiles = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": block, "BLOCK_SIZE_K": block, "GROUP_SIZE_M": 32}
    return tiles | {"num_warps": 4, "num_stages": stages}


PRODUCT: dict[str, Any] = {
    "reference": product_reference,
    "dtypes": ("float8_e4m3fn",),
    "exact": ("N", "K", "block"),
    "vary": ("a", "a_scale"),
    "flops": lambda M, N, K: 2 * M * N * K,
}
