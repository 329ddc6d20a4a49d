"""From a few samples of each element's error to the error that it is allowed."""

import torch
from torch import Tensor

from tuner.gate.precision import ROUNDING, Precision, unit

# The room that is left above the simulated errors, and above what the reference itself loses.
SIMULATED, _OWN_LOSS = 1.5, 2.0
# How many times the error of one rounding any result may have. A sum's own errors are all simulated, while a fused
# operator may hide several roundings. fp8 gets less: nobody computes in it.
_FLOOR, _SUM_FLOOR, _FP8_FLOOR = 2.6, 2.1, 1.3
# A row or column with fewer samples than this says too little about its own scale.
_ENOUGH = 16


def floor(dtype: torch.dtype, precision: Precision, summed: bool = False) -> float:
    """The relative error that a result of this dtype may always have."""
    times = _FP8_FLOOR if dtype.itemsize == 1 else _SUM_FLOOR if summed else _FLOOR
    return max(ROUNDING * unit(dtype) * times, 4 * precision.fine)


def own_loss(dtype: torch.dtype) -> float:
    """How many times the reference's own error a result may have. In fp8, twice would admit truncating."""
    return _FP8_FLOOR if dtype.itemsize == 1 else _OWN_LOSS


def least(dtype: torch.dtype, precision: Precision) -> float:
    """The absolute one. Subnormals are evenly spaced, and a GPU may flush those of fp32 and bf16 to zero."""
    tiny = torch.finfo(dtype).tiny
    return tiny if tiny <= torch.finfo(torch.float32).tiny else tiny * floor(dtype, precision)


def steadied(errors: Tensor, truth: Tensor, trusted: bool) -> Tensor:
    """Each element's error, raised to that of its row and column: its own few samples may be small by chance.

    `trusted` samples are many and complete, so that the sums of a tiny row and of a huge one need not share a scale.
    """
    if not errors.numel():
        return errors.clone()
    width = next((size for size in reversed(truth.shape) if size > 1), 1)
    own = errors.view(-1, width)
    pooled = _pooled(own)
    if trusted and min(own.shape) < _ENOUGH:
        torch.minimum(pooled, own * 8, out=pooled)
    size = truth.abs().view(own.shape)
    size.mul_((own.sum(1, keepdim=True) / size.sum(1, keepdim=True)).nan_to_num_(0.0, 0.0))
    torch.maximum(pooled, size, out=pooled)
    return torch.maximum(pooled, own, out=pooled).view(truth.shape)


def _pooled(errors: Tensor) -> Tensor:
    """A row's scale times a column's. An element that cancels to nothing keeps the error of those around it."""
    live = errors.sign()  # exact zeros, as under a causal mask, say nothing about scale
    in_row, in_column = live.sum(1, keepdim=True), live.sum(0, keepdim=True)
    del live
    columns = _scales(errors / _scales(errors, in_row, 1), in_column, 0)
    return _scales((errors / columns).nan_to_num_(0.0, 0.0), in_row, 1) * columns


def _scales(errors: Tensor, counts: Tensor, dim: int) -> Tensor:
    totals = errors.sum(dim, keepdim=True)
    means, overall = totals / counts.clamp(min=1), totals.sum() / counts.sum().clamp(min=1)
    sparse = (counts > 0) & (counts < _ENOUGH)
    return torch.maximum(means, overall * sparse).clamp_(min=torch.finfo(errors.dtype).tiny)
