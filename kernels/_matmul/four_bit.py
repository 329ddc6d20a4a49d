"""Weights in four bits: what the codes stand for, how they are packed, and the PTX that unpacks them."""

import struct
from functools import cache

import torch

from .._sizes import cdiv

GROUP_SIZES = (64, 128, 256)
LEVELS = {
    "int4": tuple(float(level) for level in range(-8, 8)),
    # The quantiles of a normal distribution, as QLoRA (Dettmers et al., 2023) defines them.
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}  # fmt: skip


def check_format(group_size: int, codebook: str) -> None:
    if codebook not in LEVELS:
        raise ValueError(f"the codebook is int4 or nf4, not {codebook!r}")
    if group_size not in GROUP_SIZES:
        raise ValueError(f"the group size is 64, 128 or 256, not {group_size!r}")


def pack_w4(weight: torch.Tensor, group_size: int = 128, codebook: str = "int4") -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds an [N, K] weight, as `nn.Linear` holds it, to the `packed` and `scales` that `matmul_w4a16` takes.

    Each row is cut into groups of `group_size` weights, the last padded with zeros, and each group gets one scale.
    `packed` is int16, [groups, N, group_size / 4]: bits 4j to 4j + 3 of word i are the code of the group's weight
    j * group_size / 4 + i. `scales` is float32, [groups, N].
    """
    check_format(group_size, codebook)
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"pack_w4 needs an N x K matrix of floats, not {tuple(weight.shape)} of {weight.dtype}")
    (N, K), levels = weight.shape, torch.tensor(LEVELS[codebook], device=weight.device)
    count = cdiv(K, group_size)
    padded = torch.nn.functional.pad(weight.detach().float(), (0, count * group_size - K))
    groups = padded.reshape(N, count, group_size).transpose(0, 1).contiguous()
    scales = groups.abs().amax(2) / levels[-1]
    scaled = groups / scales.clamp(min=torch.finfo(torch.float32).tiny)[..., None]
    codes = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True).chunk(4, 2)
    return (codes[0] | codes[1] << 4 | codes[2] << 8 | codes[3] << 12).to(torch.int16), scales


def unpack_w4(packed: torch.Tensor, scales: torch.Tensor, codebook: str, K: int, dtype: torch.dtype) -> torch.Tensor:
    """The [N, K] weight, with the level, the scale and their product each rounded to `dtype`."""
    codes = torch.cat([packed >> shift & 15 for shift in (0, 4, 8, 12)], 2).int()
    groups = torch.tensor(LEVELS[codebook], dtype=dtype, device=packed.device)[codes] * scales.to(dtype)[..., None]
    return groups.transpose(0, 1).flatten(1)[:, :K]


@cache
def unpacking_ptx(codebook: str, dtype: torch.dtype) -> str:
    """Turns two words ($4) and their two scales ($5) into four pairs of 16-bit weights ($0 to $3).

    The card converts integers to floats at an eighth of the speed of its arithmetic, so this does it with bits.
    """
    kind = "f16x2" if dtype == torch.float16 else "bf16x2"
    lines = _int4_ptx(kind) if codebook == "int4" else _table_ptx([_bits(level, kind) for level in LEVELS[codebook]])
    lines += [f"mov.b32 t0, {_pair(-0.0, kind)}", *(f"fma.rn.{kind} w{j}, w{j}, $5, t0" for j in range(4))]
    lines += [f"mov.b32 ${j}, w{j}" for j in range(4)]  # last, since an output may share a register with an input
    return "{ .reg .b32 w<4>, t<6>, low<2>, high<2>; " + "; ".join(lines) + "; }"


def _int4_ptx(kind: str) -> list[str]:
    """A code in the last bits of a float whose spacing is 1 is added to that float."""
    base = 1024.0 if kind == "f16x2" else 128.0
    lines = [f"mov.b32 t{n}, {_pair(value, kind)}" for n, value in enumerate((base, 1.0, -base - 8))]
    for j in range(4):
        lines += [f"shr.b32 w{j}, $4, {4 * j}", f"lop3.b32 w{j}, w{j}, 0x000f000f, t0, 0xea"]  # a & b | c
        lines += [f"fma.rn.{kind} w{j}, w{j}, t1, t2"]
    return lines


def _table_ptx(table: list[int]) -> list[str]:
    """`prmt` picks four bytes out of eight. Each half of the table is looked up, and a code's top bit picks one."""
    lines = ["and.b32 t0, $4, 0x77777777", "shr.b32 t1, $4, 1", "lop3.b32 t1, t1, 0x44444444, 0x32103210, 0xea"]
    for word in range(2):
        for name, shift in (("low", 0), ("high", 8)):
            parts = [hex(sum((table[4 * n + i] >> shift & 255) << 8 * i for i in range(4))) for n in range(4)]
            lines += [f"prmt.b32 t{2 + half}, {parts[2 * half]}, {parts[2 * half + 1]}, t0" for half in range(2)]
            lines += [f"prmt.b32 {name}{word}, t2, t3, t1"]
        lines += ["shr.b32 t0, t0, 16", "shr.b32 t1, t1, 16"] if word == 0 else []
    for j, places in ((0, "0x5140"), (2, "0x7362")):
        lines += [f"prmt.b32 t{4 + word}, low{word}, high{word}, {places}" for word in range(2)]
        lines += [f"prmt.b32 w{j}, t4, t5, 0x5410", f"prmt.b32 w{j + 1}, t4, t5, 0x7632"]
    return lines


def _bits(value: float, kind: str) -> int:
    if kind == "f16x2":
        return int.from_bytes(struct.pack("<e", value), "little")
    single = int.from_bytes(struct.pack("<f", value), "little")
    return (single + 0x7FFF + (single >> 16 & 1)) >> 16  # to nearest, with ties to even


def _pair(value: float, kind: str) -> str:
    return hex(_bits(value, kind) * 0x10001)
