"""What `matmul` may do to its sums before it stores them: scales, then a bias, then an activation."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .._checks import FLOATS

FP8 = torch.float8_e4m3fn
_ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}
_STEPS = ("scales", "row_scales", "bias", *_ACTIVATIONS)

Optional = torch.Tensor | None


@triton.jit
def finish(total, rows, cols, M, N, scales, bias, ACTIVATION: tl.constexpr):
    """`rows` and `cols` broadcast against `total`. `scales` holds each of the two, and then its step, 0 or 1."""
    if scales is not None:
        total *= tl.load(scales[0] + rows * scales[1], rows < M, 0.0)
        total *= tl.load(scales[2] + cols * scales[3], cols < N, 0.0)
    if bias is not None:
        total += tl.load(bias + cols, cols < N, 0.0)
    if ACTIVATION == "relu":
        total = tl.where(total < 0, 0.0, total)  # a maximum would lose NaN
    elif ACTIVATION == "gelu":
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    elif ACTIVATION == "silu":
        total *= tl.sigmoid(total)
    return total


def finishing(bias: Optional, activation: str | None, scale_a: Optional, scale_b: Optional) -> dict[str, Any]:
    """The arguments of `finish`."""
    scales = None
    if scale_a is not None and scale_b is not None:
        scales = scale_a.contiguous(), int(scale_a.numel() > 1), scale_b.contiguous(), int(scale_b.numel() > 1)
    return {"scales": scales, "bias": None if bias is None else bias.contiguous(), "ACTIVATION": activation}


PLAIN = finishing(None, None, None, None)


def result_dtype(operands: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    if operands == FP8 and wanted in (None, torch.bfloat16, torch.float16):
        return wanted or torch.bfloat16
    usual = torch.int32 if operands == torch.int8 else operands
    if wanted not in (None, usual) or operands == FP8:
        raise TypeError(f"matmul cannot give {wanted} from {operands}; only float8 has a choice, bfloat16 or float16")
    return usual


def epilogue_of(a: torch.Tensor, N: int, bias: Optional, activation: str | None, scales: tuple[Optional, ...]) -> str:
    """Checks the extras of a call, and names them as the `epilogue` dimension does."""
    steps = []
    if scales[0] is not None or scales[1] is not None:
        for scale, whole in zip(scales, [(*a.shape[:-1], 1), (1, N)], strict=True):
            if a.dtype != FP8 or scale is None or scale.dtype != torch.float32:
                raise TypeError("matmul takes scale_a and scale_b together, in float32, for float8 operands")
            if scale.shape not in (whole, (), (1,), (1, 1)):
                raise ValueError(f"a scale of matmul is one number or has the shape {whole}, not {tuple(scale.shape)}")
        steps.append("scales" if all(scale is not None and scale.dim() < 2 for scale in scales) else "row_scales")
    if bias is not None:
        if bias.shape != (N,) or bias.dtype not in FLOATS:
            raise ValueError(f"the bias of matmul needs {N} floats, not {tuple(bias.shape)} of {bias.dtype}")
        steps.append("bias")
    if activation is not None:
        if activation not in _ACTIVATIONS:
            raise ValueError(f"the activation of matmul is None, relu, gelu or silu, not {activation!r}")
        steps.append(activation)
    if steps and a.dtype == torch.int8:
        raise TypeError("an int8 matmul gives exact integers, and takes no bias or activation")
    return "+".join(steps) or "none"


def random_extras(epilogue: str, M: int, N: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    for step in [] if epilogue == "none" else epilogue.split("+"):
        if step in ("scales", "row_scales"):
            shapes = {"scale_a": (M, 1), "scale_b": (1, N)}
            extras |= {k: 0.1 + torch.rand(() if step == "scales" else s, device=device) for k, s in shapes.items()}
        elif step == "bias":
            extras["bias"] = torch.randn(N, dtype=torch.bfloat16 if dtype == FP8 else dtype, device=device)
        elif step in _ACTIVATIONS:
            extras["activation"] = step
        else:
            raise ValueError(f"an epilogue is none, or joins some of {', '.join(_STEPS)} with +; not {epilogue!r}")
    return extras


def activated(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    return x if activation is None else _ACTIVATIONS[activation](x)  # type: ignore[operator]
