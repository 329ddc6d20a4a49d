"""Two-dimensional convolution and its two gradients, as implicit matrix products. Results have channels last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl

import tuner

from ._checks import check_tensors
from ._convolution.geometry import Geometry, Pair, channels_last, empty_image, geometry, random_image, sides
from ._convolution.implicit_gemm import correlate, gather
from ._dependent_launch import can_follow
from ._matmul.batched import default_tiles, multiply
from ._matmul.split_k import sum_splits
from ._sizes import cdiv
from ._training import lowered, register

Tensor = torch.Tensor
Sizes = Sequence[int]


def _inputs(arrange: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """`arrange` gets a maker of images and the sizes of the input, weight and output, and gives the first arguments."""

    def inputs(
        N: int, C: int, H: int, W: int, K: int, R: int, S: int, dtype: torch.dtype, device: torch.device,
        stride: int | str = 1, padding: int | str = 0, dilation: int | str = 1, bias: bool = False,
    ) -> tuple[Any, ...]:  # fmt: skip
        steps = sides(stride), sides(padding), sides(dilation)
        g = geometry((N, C, H, W), (K, C, R, S), *steps)
        make = partial(random_image, dtype=dtype, device=device)
        return *arrange(make, (N, C, H, W), (K, C, R, S), (N, K, g.P, g.Q), bias), *steps

    return inputs


def _flops(N: int, C: int, H: int, W: int, K: int, R: int, S: int, stride: Any, padding: Any, dilation: Any) -> int:
    g = geometry((N, C, H, W), (K, C, R, S), sides(stride), sides(padding), sides(dilation))
    return 2 * N * g.P * g.Q * K * C * R * S


def _shape(input: Tensor, weight: Tensor, bias: Tensor | None, *steps: Pair) -> dict[str, Any]:
    dimensions = geometry(input.shape, weight.shape, *steps).dimensions()
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"conv2d needs one bias for each of the {len(weight)} filters, not {tuple(bias.shape)}")
    dimensions["bias"] = bias is not None
    return dimensions


def _empty_output(input: Tensor, weight: Tensor, bias: Tensor | None, *steps: Pair) -> Tensor:
    g = geometry(input.shape, weight.shape, *steps)
    return empty_image((g.N, g.K, g.P, g.Q), input)


def _torch_gradient(which: int, input: Tensor, weight: Tensor, grad: Tensor, *steps: Pair) -> Any:
    """As autograd calls cuDNN. `torch.nn.grad` would first copy a stand-in, which would flatter our kernels."""
    pairs, wanted = geometry(input.shape, weight.shape, *steps).steps, [which == 0, which == 1, False]
    backward = torch.ops.aten.convolution_backward
    return backward(grad, input, weight, None, pairs[:2], pairs[2:4], pairs[4:], False, [0, 0], 1, wanted)[which]


def _vectors(channels: int) -> tuple[int, int]:
    """How many loads cover a pixel's channels, and how wide each is."""
    return (1, 4) if channels <= 4 else (cdiv(channels, 8), 8)


def _index(*tensors: Tensor) -> Any:
    return tl.int64 if max(tensor.numel() for tensor in tensors) >= 2**30 else tl.int32


def _convolve(
    image: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, g: Geometry, backward: bool, **config: Any
) -> None:
    (N, C, H, W), (OUT, P, Q) = image.shape, out.shape[1:]
    if g.pointwise:
        matrix = weight[None, :, :, 0, 0]
        pixels, lines = channels_last(image, C).view(1, -1, C), out.permute(0, 2, 3, 1).view(1, -1, OUT)
        multiply(pixels, matrix if backward else matrix.mT, lines, bias=bias, **config)
        return
    del config["ALGORITHM"], config["WAVES"]
    count, width = _vectors(C)
    image = channels_last(image, count * width)
    weight = channels_last(weight, OUT, count * width) if backward else channels_last(weight, count * width)
    down, across = g.steps[:2] if backward else (1, 1)
    tiles = cdiv(N * cdiv(P, down) * cdiv(Q, across), config["BLOCK_M"]) * cdiv(OUT, config["BLOCK_N"])
    with torch.cuda.device(image.get_device()):
        gather[tiles, down * across](
            image, weight, bias, out, N, H, W, P, Q, g.R, g.S, count, OUT, *g.steps,
            BACKWARD=backward, WHOLE=count * width % config["BLOCK_K"] == 0, VECTOR=width,
            INDEX=_index(image, weight, out), **config,
        )  # fmt: skip


_template = partial(
    tuner.template,
    cache_launches=True,
    shapes="../studies/resnet50_conv.toml",
    exact=("R", "S", "stride", "dilation"),
    flops=_flops,
)


@_template(
    space="../search_spaces/conv2d.toml",
    default=lambda N, C, H, W, K, dtype: default_tiles(max(64, N * H * W), K, C, dtype),
    shape=_shape,
    inputs=_inputs(lambda make, x, w, y, bias: (make(x), make(w), make((1, w[0], 1, 1)).view(-1) if bias else None)),
    reference=torch.nn.functional.conv2d,
    outputs=_empty_output,
    baseline=torch.nn.functional.conv2d,
    baseline_name="cuDNN",
)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *,
    config: dict[str, Any],
) -> Tensor:
    """`torch.nn.functional.conv2d` with one group. Tensors that do not have channels last are copied first."""
    check_tensors("conv2d", input, weight, *(() if bias is None else (bias,)))
    g = geometry(input.shape, weight.shape, stride, padding, dilation)
    out = empty_image((g.N, g.K, g.P, g.Q), input)
    if not (input.numel() and weight.numel()):
        return out.zero_() if bias is None else out.copy_(bias[:, None, None])
    _convolve(input, weight, None if bias is None else bias.contiguous(), out, g, False, **config)
    return out


@_template(
    space="../search_spaces/conv2d_dgrad.toml",
    default=lambda N, C, H, W, K, dtype: default_tiles(max(64, N * H * W), C, K, dtype),
    shape=lambda size, weight, grad, *steps: geometry(size, weight.shape, *steps, grad=grad.shape).dimensions(),
    inputs=_inputs(lambda make, x, w, y, _: (x, make(w), make(y))),
    reference=lambda size, weight, grad, *steps: _torch_gradient(0, empty_image(size, grad), weight, grad, *steps),
    baseline_name="cuDNN",
    outputs=lambda size, weight, *_: empty_image(size, weight),
)
def conv2d_dgrad(
    input_size: Sizes,
    weight: Tensor,
    grad_output: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *,
    config: dict[str, Any],
) -> Tensor:
    """The gradient of a convolution's input, as `torch.nn.grad.conv2d_input` gives it."""
    check_tensors("conv2d_dgrad", weight, grad_output)
    out = empty_image(input_size, weight)
    if not (out.numel() and weight.numel()):
        return out.zero_()
    g = geometry(input_size, weight.shape, stride, padding, dilation)
    _convolve(grad_output, weight, None, out, g, True, **config)
    return out


def _wgrad_default(K: int, dtype: torch.dtype) -> dict[str, Any]:
    tiles = default_tiles(max(64, K), 64, K, dtype)
    return {name: value for name, value in tiles.items() if name not in ("ALGORITHM", "GROUP_M")} | {"WAVES": 2}


@_template(
    space="../search_spaces/conv2d_wgrad.toml",
    default=_wgrad_default,
    shape=lambda input, size, grad, *steps: geometry(input.shape, size, *steps, grad=grad.shape).dimensions(),
    inputs=_inputs(lambda make, x, w, y, _: (make(x), w, make(y))),
    reference=lambda input, size, grad, *steps: _torch_gradient(1, input, empty_image(size, grad), grad, *steps),
    baseline_name="cuDNN",
    outputs=lambda input, size, *_: empty_image(size, input),
)
def conv2d_wgrad(
    input: Tensor,
    weight_size: Sizes,
    grad_output: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *,
    config: dict[str, Any],
) -> Tensor:
    """The gradient of a convolution's weight, as `torch.nn.grad.conv2d_weight` gives it, the same on every run."""
    check_tensors("conv2d_wgrad", input, grad_output)
    if not (input.numel() and grad_output.numel()):
        return empty_image(weight_size, input).zero_()
    g = geometry(input.shape, weight_size, stride, padding, dilation)
    count, width = _vectors(g.C)
    image, grad = channels_last(input, count * width), channels_last(grad_output, g.K)
    out = input.new_empty((g.K, g.R, g.S, count * width))
    tiles = cdiv(g.K, config["BLOCK_M"]) * cdiv(out.numel() // g.K, config["BLOCK_N"])
    steps = cdiv(g.N * g.P * g.Q, config["BLOCK_K"])
    splits = max(1, min(config.pop("WAVES") * tuner.gpu_of(input).sms // tiles, steps // 2))
    parts = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    with torch.cuda.device(input.get_device()):
        correlate[tiles, splits](
            image, grad, parts, g.N, g.H, g.W, g.P, g.Q, g.R, g.S, count, g.K, *g.steps,
            POINTWISE=g.pointwise, WHOLE=not g.pointwise and g.N % config["BLOCK_K"] == 0, VECTOR=width,
            INDEX=_index(image, grad, out), EARLY=can_follow(input), **config,
        )  # fmt: skip
        if splits > 1:
            sum_splits(parts, out)
    return out[..., : g.C].contiguous().permute(0, 3, 1, 2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _, *ctx.steps = inputs
    ctx.sizes = input.shape, weight.shape
    ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    grad = channels_last(grad, grad.shape[1]).permute(0, 3, 1, 2)  # one copy for both kernels
    return (
        None if weight is None else conv2d_dgrad(ctx.sizes[0], weight, grad, *ctx.steps),
        None if input is None else conv2d_wgrad(input, ctx.sizes[1], grad, *ctx.steps),
        grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None,
    )


register(conv2d, _backward, _save, lambda input, weight, bias, *steps: lowered(input, weight, bias))
