"""Sums of exponentials that cannot overflow, for softmax and cross-entropy."""

import triton
import triton.language as tl

MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def exp(x):
    """`tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def fold_exponentials(summary, values, totals, weights, added):
    """The peak, and the sum of `exp(x - peak)`. The peak starts finite, so a stretch of -inf adds 0 and not NaN."""
    old_peak, total, count = summary
    peak = tl.maximum(old_peak, tl.max(values, 1, keep_dims=True))
    terms = exp(values - peak)
    if totals is not None:
        terms *= totals
    return peak, total * exp(old_peak - peak) + tl.sum(terms, 1, keep_dims=True), count
