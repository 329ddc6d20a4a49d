"""A linear layer whose weights take four bits each: int4 or NF4, with one scale for each group of a row."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

import tuner

from ._checks import check_placement, check_tensors
from ._dependent_launch import can_follow, lead
from ._matmul.four_bit import LEVELS, check_format, pack_w4, unpack_w4, unpacking_ptx
from ._matmul.products import corner
from ._matmul.split_k import sum_splits
from ._matmul.tiles import steps_over
from ._sizes import cdiv, power_of_2

__all__ = ["matmul_w4a16", "pack_w4"]


@triton.jit
def _unpack(words, scales, PTX: tl.constexpr, TABLE: tl.constexpr):
    """The weights of [N, G / 4] words, as [N, G]. Float32 and the interpreter have no PTX, and search the table."""
    if PTX is not None:
        planes = tl.inline_asm_elementwise(
            PTX, "=r,=r,=r,=r,r,r", [words, scales], (scales.dtype, scales.dtype, scales.dtype, scales.dtype), True, 2
        )
        joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
        weights = joined.permute(0, 2, 3, 1).reshape(words.shape[0], 4 * words.shape[1])
    else:
        codes = words.to(tl.int32)[:, None, :] >> 4 * tl.arange(0, 4)[None, :, None] & 15
        codes = codes.reshape(words.shape[0], 4 * words.shape[1])
        levels = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            levels = tl.where(codes == code, TABLE[code], levels)
        weights = levels.to(scales.dtype) * scales
    return weights


@triton.jit(do_not_specialize=["M", "GROUP_M"])
def _w4a16(
    x, packed, scales, out, M, N, K, GROUP_M, G: tl.constexpr, PTX: tl.constexpr, TABLE: tl.constexpr,
    EARLY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Computes the transpose: on Hopper only the left factor may come from registers, and only the right be narrow."""
    lead(EARLY)
    row, col = corner(tl.program_id(0), M, N, GROUP_M, BLOCK_M, BLOCK_N)
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, G)
    share = tl.cdiv(tl.cdiv(K, G), tl.num_programs(1))
    first = tl.program_id(1) * share
    last = tl.minimum(first + share, tl.cdiv(K, G))
    x_at = rows.to(tl.int64)[None, :] * K + ks[:, None]
    word_at = tl.arange(0, BLOCK_N)[:, None] * (G // 4) + tl.arange(0, G // 4)[None, :]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps_over(last - first, UNROLL)):
        for more in tl.static_range(UNROLL):
            group = first + step * UNROLL + more
            line, live = tl.cast(group, tl.int64) * N + col, (cols < N) & (group < last)
            words = tl.load(packed + line * (G // 4) + word_at, live[:, None], 0)
            factors = tl.load(scales + line + tl.arange(0, BLOCK_N), live, 0.0).to(x.dtype.element_ty)
            seen = (ks < tl.minimum(K, last * G) - group * G)[:, None] & (rows < M)[None, :]
            values = tl.load(x + group * G + x_at, seen, 0.0)
            total = tl.dot(_unpack(words, factors[:, None], PTX, TABLE), values, total, input_precision="ieee")
        if PTX is not None:
            # Triton would unpack the next weights into registers that Hopper's matrix instructions are still reading
            # (triton-lang/triton#9433). Touching the sums makes it wait for those.
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1)
    places = (tl.program_id(1).to(tl.int64) * M + rows)[None, :] * N + cols[:, None]
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < M)[None, :] & (cols < N)[:, None])


def _shape(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, codebook: str) -> dict[str, Any]:
    if x.dim() and packed.dim() == 3 and scales.shape == packed.shape[:2]:
        K, (groups, N, words) = x.shape[-1], packed.shape
        check_format(4 * words, codebook)
        if groups == cdiv(K, 4 * words):
            return {"M": math.prod(x.shape[:-1]), "N": N, "K": K, "group_size": 4 * words, "codebook": codebook}
    found = ", ".join(str(tuple(tensor.shape)) for tensor in (x, packed, scales))
    raise ValueError(f"matmul_w4a16 needs a [..., K] input and what pack_w4 made of an N x K weight, not {found}")


def _inputs(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, group_size: int = 128, codebook: str = "int4"
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, str]:
    check_format(group_size, codebook)
    size = cdiv(K, group_size), N
    packed = torch.randint(-(2**15), 2**15, (*size, group_size // 4), dtype=torch.int16, device=device)
    return torch.randn(M, K, dtype=dtype, device=device), packed, torch.rand(size, device=device), codebook


def _reference(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, codebook: str) -> torch.Tensor:
    return x @ unpack_w4(packed, scales, codebook, x.shape[-1], x.dtype).T


_unpacked_once = lru_cache(maxsize=1)(unpack_w4)


def _unquantised(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, codebook: str) -> torch.Tensor:
    """cuBLAS on 16-bit weights. The call that warms it up unpacks them, so the timed ones do not."""
    return x @ _unpacked_once(packed, scales, codebook, x.shape[-1], x.dtype).T


def _default(M: int, N: int, K: int, group_size: int, dtype: torch.dtype, gpu: Any) -> dict[str, Any]:
    """Tiles that fit the shared memory of every card since Ampere, and enough splits to keep the card busy."""
    wide = dtype == torch.float32
    rows, cols = min(16 if wide else 8192 // group_size, 64, max(16, power_of_2(M))), 16 if wide else 64
    fill = min(4 * gpu.sms // max(1, cdiv(M, rows) * cdiv(N, cols)), K // (2 * group_size), 8)
    tiles = {"BLOCK_M": rows, "BLOCK_N": cols, "UNROLL": 1, "GROUP_M": 8, "SPLIT_K": power_of_2(fill + 1) // 2 or 1}
    return {**tiles, "num_warps": 4, "num_stages": 2 if wide else 3}


@tuner.template(
    space="../search_spaces/matmul_w4a16.toml",
    shapes="../studies/matmul_w4a16.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    outputs=lambda x, packed, *_: x.new_empty((*x.shape[:-1], packed.shape[1])),
    baseline=_unquantised,
    baseline_name="16-bit cuBLAS",
    exact=("group_size",),
    vary=("x",),
    flops=lambda M, N, K: 2 * M * N * K,
    cache_launches=True,
)
def matmul_w4a16(
    x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, codebook: str = "int4", *, config: dict[str, Any]
) -> torch.Tensor:
    """`x @ weight.T` for an input of [..., K], where `packed, scales = pack_w4(weight, group_size, codebook)`."""
    check_tensors("matmul_w4a16", x)
    if (packed.dtype, scales.dtype) != (torch.int16, torch.float32):
        raise TypeError(f"matmul_w4a16 takes int16 codes and float32 scales, not {packed.dtype} and {scales.dtype}")
    check_placement("matmul_w4a16", x, packed, scales)
    K, N = x.shape[-1], packed.shape[1]
    if not (x.numel() and N):
        return x.new_zeros((*x.shape[:-1], N))
    M, splits = x.numel() // K, config.pop("SPLIT_K")
    out = x.new_empty((*x.shape[:-1], N))
    parts = out if splits == 1 else x.new_empty((splits, M, N), dtype=torch.float32)
    by_ptx = x.element_size() == 2 and not triton.knobs.runtime.interpret
    ptx, table = (unpacking_ptx(codebook, x.dtype), None) if by_ptx else (None, LEVELS[codebook])
    with torch.cuda.device(x.get_device()):
        _w4a16[cdiv(M, config["BLOCK_M"]) * cdiv(N, config["BLOCK_N"]), splits](
            x.contiguous(), packed.contiguous(), scales.contiguous(), parts, M, N, K,
            G=4 * packed.shape[2], PTX=ptx, TABLE=table, EARLY=splits > 1 and can_follow(x), **config,
        )  # fmt: skip
        if splits > 1:
            sum_splits(parts, out)
    return out
