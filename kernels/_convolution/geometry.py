"""The sizes of a convolution: checked, as a shape's dimensions, and as tensors to tune on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Pair = int | Sequence[int]
_WHOLE = (int, torch.SymInt)


class Geometry(NamedTuple):
    """From [N, C, H, W] to [N, K, P, Q], by a weight of [K, C, R, S]."""

    N: int
    C: int
    H: int
    W: int
    K: int
    R: int
    S: int
    P: int
    Q: int
    steps: tuple[int, ...]  # the stride, the padding and the dilation, each down and then across

    @property
    def pointwise(self) -> bool:
        """Whether it is a plain matrix product."""
        return self.R == self.S == 1 and self.steps[:4] == (1, 1, 0, 0)

    def dimensions(self) -> dict[str, Any]:
        stride_h, stride_w, pad_h, pad_w, gap_h, gap_w = self.steps
        return {
            "N": self.N, "C": self.C, "H": self.H, "W": self.W, "K": self.K, "R": self.R, "S": self.S,
            "stride": stride_h if stride_h == stride_w else f"{stride_h}x{stride_w}",
            "padding": pad_h if pad_h == pad_w else f"{pad_h}x{pad_w}",
            "dilation": gap_h if gap_h == gap_w else f"{gap_h}x{gap_w}",
        }  # fmt: skip


def _pair(name: str, value: Any, least: int) -> tuple[Any, Any]:
    listed = isinstance(value, (tuple, list)) and 0 < len(value) <= 2
    down, across = (value[0], value[-1]) if listed else (value, value)
    if not (isinstance(down, _WHOLE) and isinstance(across, _WHOLE) and down >= least and across >= least):
        raise ValueError(f"a convolution's {name} is one or two whole numbers of at least {least}, not {value!r}")
    return down, across


def geometry(
    image: Sequence[int], weight: Sequence[int], stride: Pair, padding: Pair, dilation: Pair, *, grad: Any = None
) -> Geometry:
    """From the sizes of the input and the weight. Those of the output's gradient, if given, must agree."""
    if len(image) != 4 or len(weight) != 4 or image[1] != weight[1] or weight[2] < 1 or weight[3] < 1:
        found = f"{tuple(image)} and {tuple(weight)}"
        raise ValueError(f"a convolution needs an [N, C, H, W] input and a [K, C, R, S] weight, not {found}")
    (N, C, H, W), (K, _, R, S) = image, weight
    steps = *_pair("stride", stride, 1), *_pair("padding", padding, 0), *_pair("dilation", dilation, 1)
    P = (H + 2 * steps[2] - steps[4] * (R - 1) - 1) // steps[0] + 1
    Q = (W + 2 * steps[3] - steps[5] * (S - 1) - 1) // steps[1] + 1
    if P < 1 or Q < 1:
        raise ValueError(f"a {R} x {S} filter with dilation {dilation} does not fit {H} x {W} with padding {padding}")
    if grad is not None and tuple(grad) != (N, K, P, Q):
        raise ValueError(f"the output's gradient must be {(N, K, P, Q)}, not {tuple(grad)}")
    return Geometry(N, C, H, W, K, R, S, P, Q, steps)


def sides(value: int | str) -> Pair:
    """A dimension such as `2` or `2x1`, as an argument."""
    return tuple(map(int, value.split("x"))) if isinstance(value, str) else value


def empty_image(size: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """With channels last."""
    return like.new_empty((size[0], size[2], size[3], size[1])).permute(0, 3, 1, 2)


def random_image(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.randn(size[0], size[2], size[3], size[1], dtype=dtype, device=device).permute(0, 3, 1, 2)


def channels_last(x: torch.Tensor, channels: int, count: int | None = None) -> torch.Tensor:
    """`x` as a dense [count, H, W, channels], padded with zeros. It is copied only where it must be."""
    moved = x.permute(0, 2, 3, 1)
    size = len(x) if count is None else count, *moved.shape[1:3], channels
    if moved.shape == size:
        return moved.contiguous()
    padded = x.new_zeros(size)
    padded[: len(x), :, :, : x.shape[1]] = moved
    return padded
