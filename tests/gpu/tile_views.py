"""The tensor-core kernels on views, and past 2^31 elements. A script, since it needs Triton without the interpreter.

Large calls are judged by their far end, which is small enough for the reference in float32.
"""

import torch

from tuner.kernels.attention import attention
from tuner.kernels.batched_matmul import bmm, grouped_gemm
from tuner.kernels.conv2d import conv2d, conv2d_dgrad, conv2d_wgrad
from tuner.kernels.fused_moe import fused_moe
from tuner.kernels.matmul_w4a16 import matmul_w4a16, pack_w4

HOPPER = torch.cuda.get_device_capability()[0] >= 9
ALGORITHMS = [{"ALGORITHM": name} for name in (["pointer", "tma", "persistent"] if HOPPER else ["pointer"])]
LOADS = [{"TMA": False}, {"TMA": HOPPER}]
ROWS = 2**24 + 2**16  # of 128 elements


def randn(*size):
    return torch.randn(size, dtype=torch.float16, device="cuda")


def ends(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def expect(kernel, args, changes=({},), tail=..., small=None):
    """Under each change to its config, the result's `tail` is the reference's on the `small` arguments."""
    wide = [a.float().contiguous() if torch.is_tensor(a) and a.is_floating_point() else a for a in small or args]
    expected = kernel.template.reference(*kernel.template.bind(tuple(wide), {})[0])
    for change in changes:
        got = kernel(*args, config=kernel.config_for(*args) | change)[tail].float()
        error = float((got - expected).norm() / expected.norm())
        assert error < 3e-3, f"{kernel.__name__} with {change} is off by {error}"


def views():
    def swapped(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    def misaligned(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    def strided(x):
        return x.new_empty(*x.shape, 2)[..., 0].copy_(x)

    q, k, v = randn(2, 4, 70, 64), randn(2, 2, 200, 64), randn(2, 2, 200, 64)
    a, b, x, w = randn(2, 72, 64), randn(2, 64, 40), randn(2, 16, 9, 9), randn(16, 16, 3, 3)
    for view in (swapped, misaligned, strided):
        expect(attention, (view(q), view(k), view(v), True), LOADS[1:])
        expect(bmm, (view(a), view(b)), ALGORITHMS[-1:])
    expect(grouped_gemm, (misaligned(a[0]), b, ends(0, 70)), ALGORITHMS[-1:])
    expect(matmul_w4a16, (misaligned(a), *pack_w4(b[0].T)))
    expect(conv2d, (strided(x), w, None, 2, 1))


def large():
    x, w = randn(ROWS, 128), randn(2, 128, 128) / 11
    last, end = slice(-256, None), slice(-1, None)
    batches = x.view(-1, 2**16, 128)
    weights = randn(len(batches), 128, 128)
    expect(bmm, (batches, weights), ALGORITHMS, end, (batches[end], weights[end]))
    expect(grouped_gemm, (x, w, ends(77, ROWS)), ALGORITHMS, last, (x[last], w, ends(0, 256)))
    expect(matmul_w4a16, (x, *pack_w4(w[0])), tail=last, small=(x[last], *pack_w4(w[0])))

    heads = x.view(-1, 2, 128, 128)
    expect(attention, (heads, heads, heads, True), LOADS, end, (*[heads[end]] * 3, True))

    images, filters = x.view(-1, 16, 16, 128).permute(0, 3, 1, 2), randn(128, 128, 3, 3) / 34
    expect(conv2d, (images, filters, None, 1, 1), tail=end, small=(images[end], filters, None, 1, 1))
    small = images[end].shape, filters, images[end], 1, 1
    expect(conv2d_dgrad, (images.shape, filters, images, 1, 1), tail=end, small=small)
    grad = torch.zeros_like(images)
    grad[end] = images[:1]
    expect(conv2d_wgrad, (images, filters.shape, grad, 1, 1), small=(images[end], filters.shape, grad[end], 1, 1))
    del grad

    w1, w2, shares, ids = w[:, :64].contiguous(), w[..., :32].contiguous(), randn(ROWS, 1), (x[:, :1] > 0).int()
    small = x[last], w1, w2, shares[last], ids[last], "builtin"
    expect(fused_moe, (x, w1, w2, shares, ids, "builtin"), tail=last, small=small)


torch.backends.cudnn.allow_tf32 = False
views()
large()
print("ok")
