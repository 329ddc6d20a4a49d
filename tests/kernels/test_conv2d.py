import random
from importlib import import_module

import pytest
import torch
import triton.language as tl

from tuner.kernels.conv2d import conv2d, conv2d_dgrad, conv2d_wgrad

from .tile_tools import check_defaults, close, gated, misaligned, same_layout, strided

KERNELS = [conv2d, conv2d_dgrad, conv2d_wgrad]


def check_against_autograd(x, w, *steps, view=lambda x: x):
    bias = torch.randn(len(w))
    leaves = [tensor.double().requires_grad_() for tensor in (x, w)]
    y = torch.nn.functional.conv2d(*leaves, bias.double(), *steps)
    grad = torch.randn(y.shape)
    dx, dw = torch.autograd.grad(y, leaves, grad.double())
    x, w, bias, grad = map(view, (x, w, bias, grad))
    close(conv2d(x, w, bias, *steps), y.detach())
    close(conv2d_dgrad(x.shape, w, grad, *steps), dx)
    close(conv2d_wgrad(x, w.shape, grad, *steps), dw)


@pytest.mark.parametrize("seed", range(8))
def test_any_stride_padding_and_dilation(seed):
    pick = random.Random(seed).choice
    stride, padding, dilation, taps = ([pick(v), pick(v)] for v in ([1, 2, 3, 4], [0, 1, 3], [1, 2, 3], [1, 2, 3]))
    C, K = pick([1, 3, 9]), pick([1, 4, 5])
    check_against_autograd(torch.randn(2, C, 7, 8), torch.randn(K, C, *taps), stride, padding, dilation)


@pytest.mark.parametrize("kernel", KERNELS)
def test_steps_that_lie_within_one_tap_or_pixel(kernel):
    shape = {"N": 32, "C": 32, "H": 3, "W": 2, "K": 32, "R": 2, "S": 2, "stride": "2x1", "padding": "1x0"}
    gated(kernel, shape, BLOCK_K=16)


@pytest.mark.parametrize("kernel", KERNELS)
def test_pointwise(kernel):
    shape = {"N": 3, "C": 16, "H": 5, "W": 9, "K": 24, "R": 1, "S": 1}
    changes = {"WAVES": 2, "BLOCK_K": 32} if kernel is conv2d_wgrad else {"ALGORITHM": "persistent"}
    gated(kernel, shape | ({"bias": True} if kernel is conv2d else {}), **changes)


def test_offsets_of_64_bits(monkeypatch):
    monkeypatch.setattr(import_module("tuner.kernels.conv2d"), "_index", lambda *tensors: tl.int64)
    check_against_autograd(torch.randn(2, 3, 5, 4), torch.randn(5, 3, 3, 2), (2, 1), 1)


def test_views():
    x, w = torch.randn(1, 8, 3, 3), torch.randn(8, 8, 2, 2)
    check_against_autograd(x, w, view=misaligned)
    check_against_autograd(x, w[..., :1, :1], view=strided)
    same_layout(conv2d, x, w)
    same_layout(conv2d_dgrad, x.shape, w, w[:1])
    same_layout(conv2d_wgrad, x[:, :3], (8, 3, 2, 2), w[:1])


def test_sizes_0_and_1():
    check_against_autograd(torch.randn(1, 1, 1, 1), torch.randn(1, 1, 1, 1))
    check_against_autograd(torch.randn(0, 2, 3, 3), torch.randn(2, 2, 2, 2))
    no_channels = conv2d(torch.ones(1, 0, 2, 2), torch.ones(2, 0, 2, 2), torch.tensor([3.0, 4.0]))
    assert no_channels.flatten().tolist() == [3, 4]


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_default_serves_every_shape(kernel):
    check_defaults(kernel, N=[0, 1, 99], C=[1, 100, 999], H=[3], W=[3], K=[1, 100, 999], R=[1, 3], S=[1])


def test_bad_calls():
    x, w = torch.ones(1, 2, 3, 3), torch.ones(2, 2, 3, 3)
    for call, message in [
        (lambda: conv2d(x, w[:, :1]), r"\[K, C, R, S\]"),
        (lambda: conv2d(x, w, stride=0), "stride"),
        (lambda: conv2d(x, w, padding="same"), "padding"),
        (lambda: conv2d(x, w, dilation=2), "does not fit"),
        (lambda: conv2d(x, w, torch.ones(3)), "one bias"),
        (lambda: conv2d_dgrad(x.shape, w, x), r"must be \(1, 2, 1, 1\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="no backward"):
        conv2d_wgrad(x, w.shape, conv2d(x, w).requires_grad_())
