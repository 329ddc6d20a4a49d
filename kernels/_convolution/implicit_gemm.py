"""The kernels behind `conv2d` and its gradients: matrix products whose operand is gathered from an image.

Images are dense with channels last, and their channels are a multiple of VECTOR, so that every load is wide.
Offsets have the type INDEX, which is 64 bits only where a tensor needs it.
"""

import triton
import triton.language as tl

from .._dependent_launch import lead
from .._matmul.products import corner

_SIZES = ["N", "H", "W", "P", "Q", "R", "S", "vectors", "GROUP_M"]
_STEPS = ["stride_h", "stride_w", "pad_h", "pad_w", "gap_h", "gap_w"]


@triton.jit
def _divmod(number, divisor):
    """For numbers of 0 and up. An unsigned division is the shorter one."""
    kind: tl.constexpr = tl.uint64 if number.dtype == tl.int64 else tl.uint32
    top, bottom = number.to(kind), divisor.to(kind)
    return (top // bottom).to(number.dtype), (top % bottom).to(number.dtype)


@triton.jit
def _digits(first, middle, inner, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """BLOCK numbers from `first` as indices into [any, middle, inner].

    Where BLOCK divides `inner`, WHOLE saves most of a loop's arithmetic: the outer two are then the same for all.
    """
    if WHOLE:
        rest, last = _divmod(first // BLOCK, inner // BLOCK)
        rest, last = rest + tl.zeros((BLOCK,), rest.dtype), last * BLOCK + tl.arange(0, BLOCK)
    else:
        rest, last = _divmod(first + tl.arange(0, BLOCK), inner)
    outer, between = _divmod(rest, middle)
    return outer, between, last


@triton.jit
def _within(place, size):
    """One comparison for both ends, as a negative place is a huge unsigned one."""
    kind: tl.constexpr = tl.uint64 if place.dtype == tl.int64 else tl.uint32
    return place.to(kind) < size.to(kind)


@triton.jit
def _phase(phase, size, taps, stride, pad, gap):
    """Along one axis, the gradient at `phase + stride * i` is a convolution of stride 1 over some of the taps.

    Returns how many such places and taps there are, the first tap and the step to the next, the place of the
    gradient that the first tap reads for i = 0, and how far the next tap's lies from it.
    """
    first, step = taps, stride
    for back in range(stride):
        tap = stride - 1 - back
        first = tl.where((phase + pad - tap * gap) % stride == 0, tap, first)
        step = tl.where((tap > 0) & (tap * gap % stride == 0), tap, step)
    count = tl.cdiv(tl.maximum(taps - first, 0), step)
    return (
        tl.cdiv(size - phase, stride),
        count,
        first,
        step,
        (phase + pad - first * gap) // stride,
        -step * gap // stride,
    )


@triton.jit(do_not_specialize=[*_SIZES, *_STEPS])
def gather(
    image, weight, bias, out, N, H, W, P, Q, R, S, vectors, OUT,
    stride_h, stride_w, pad_h, pad_w, gap_h, gap_w, GROUP_M,
    BACKWARD: tl.constexpr, WHOLE: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """From an [N, H, W, C] image to an [N, P, Q, OUT] one. Rows are pixels, and the sum runs over taps and channels.

    The weight is [OUT, R, S, C], or [C, R, S, OUT] going BACKWARD. There the grid's second axis holds the
    phases of the stride, so that no product is with a zero that the stride skips.
    """
    C = vectors * VECTOR
    if BACKWARD:
        y0, x0 = tl.program_id(1) // stride_w, tl.program_id(1) % stride_w
        high, taps_h, r0, dr, top, down = _phase(y0, P, R, stride_h, pad_h, gap_h)
        wide, taps_w, s0, ds, left, right = _phase(x0, Q, S, stride_w, pad_w, gap_w)
    else:
        high, taps_h, top, down, wide, taps_w, left, right = P, R, -pad_h, gap_h, Q, S, -pad_w, gap_w
    M, depth = N.to(INDEX) * high * wide, taps_h * taps_w * vectors * VECTOR
    if tl.program_id(0) < tl.cdiv(M, BLOCK_M) * tl.cdiv(OUT, BLOCK_N):
        row, col = corner(tl.program_id(0).to(INDEX), M, OUT, GROUP_M, BLOCK_M, BLOCK_N)
        rows, cols = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N)
        n, i, j = _digits(row, high, wide, BLOCK_M, False)
        ys, xs = (top + i, left + j) if BACKWARD else (top + i * stride_h, left + j * stride_w)
        corners = ((n * H + ys) * W + xs) * C
        ys = tl.where(rows < M, ys, -(2**30))  # rows past the end lie outside the image at every tap
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(depth, BLOCK_K)):
            start = step * BLOCK_K
            ks = start + tl.arange(0, BLOCK_K)
            r, s, c = _digits(start, tl.maximum(taps_w, 1), C, BLOCK_K, WHOLE)
            dy, dx, live = r.to(INDEX) * down, s.to(INDEX) * right, (ks < depth) | WHOLE
            inside = _within(ys[:, None] + dy[None, :], H) & _within(xs[:, None] + dx[None, :], W) & live[None, :]
            pixels = tl.load(image + (corners[:, None] + ((dy * W + dx) * C + c)[None, :]), inside, 0.0)
            if BACKWARD:
                at = (c.to(INDEX) * (R * S * OUT) + ((r0 + r * dr) * S + s0 + s * ds) * OUT)[:, None] + cols[None, :]
            else:
                at = cols[None, :] * depth + ks[:, None]
            filters = tl.load(weight + at, live[:, None] & (cols < OUT)[None, :], 0.0)
            total = tl.dot(pixels, filters, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + cols, cols < OUT, 0.0)[None, :]
        lines = (n * P + y0 + i * stride_h) * Q + x0 + j * stride_w if BACKWARD else rows
        live = (rows < M)[:, None] & (cols < OUT)[None, :]
        tl.store(out + (lines[:, None] * OUT + cols[None, :]), total.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=[*_SIZES[:-1], *_STEPS])
def correlate(
    image, grad, out, N, H, W, P, Q, R, S, vectors, K, stride_h, stride_w, pad_h, pad_w, gap_h, gap_w,
    POINTWISE: tl.constexpr, WHOLE: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr, EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The weight's gradient, [splits, K, R, S, C], from an [N, H, W, C] image and an [N, P, Q, K] gradient.

    The sum runs through the images at one pixel, and then to the next pixel. The grid's second axis splits it.
    """
    lead(EARLY)
    C, width, depth = vectors * VECTOR, R * S * vectors * VECTOR, N.to(INDEX) * P * Q
    down = tl.cdiv(K, BLOCK_M)
    rows = tl.program_id(0) % down * BLOCK_M + tl.arange(0, BLOCK_M)
    col = tl.program_id(0) // down * BLOCK_N
    cols = col + tl.arange(0, BLOCK_N)
    r, s, c = _digits(col, S, C, BLOCK_N, False)
    dy, dx = r.to(INDEX) * gap_h - pad_h, s.to(INDEX) * gap_w - pad_w
    shifts = (dy * W + dx) * C + c
    share = tl.cdiv(tl.cdiv(depth, BLOCK_K), tl.num_programs(1))
    first = tl.program_id(1) * share
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, tl.minimum(first + share, tl.cdiv(depth, BLOCK_K))):
        start = tl.cast(step, INDEX) * BLOCK_K
        ks = start + tl.arange(0, BLOCK_K)
        live = (ks < depth) | WHOLE
        inside = live[:, None] & (cols < width)[None, :]
        if POINTWISE:
            lines, at = ks * K, (ks * C)[:, None] + cols[None, :]
        else:
            i, j, n = _digits(start, Q, N, BLOCK_K, WHOLE)
            ys, xs = i * stride_h, j * stride_w
            inside &= _within(ys[:, None] + dy[None, :], H) & _within(xs[:, None] + dx[None, :], W)
            lines = n * (P.to(INDEX) * Q * K) + (i * Q + j) * K
            at = (n * (H.to(INDEX) * W * C) + (ys * W + xs) * C)[:, None] + shifts[None, :]
        grads = tl.load(grad + (lines[None, :] + rows[:, None]), live[None, :] & (rows < K)[:, None], 0.0)
        total = tl.dot(grads, tl.load(image + at, inside, 0.0), total, input_precision="ieee")
    places = (tl.program_id(1).to(tl.int64) * K + rows)[:, None] * width + cols[None, :]
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < K)[:, None] & (cols < width)[None, :])
