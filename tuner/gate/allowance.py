"""From a few samples of each element's error to the error that it is allowed."""

import torch
from torch import Tensor

from tuner.gate.precision import ROUNDING, Precision, unit

# How many roundings' worth of error, in root mean square, any result may have.
_FLOOR = 2.0
# The room that is left above the simulated errors, and above what the reference itself loses.
SIMULATED, OWN_LOSS = 1.5, 2.0
# A row or column with fewer samples than this says too little about its own scale.
_ENOUGH = 16


def floor(dtype: torch.dtype, precision: Precision) -> float:
    """The relative error that a result of this dtype may always have."""
    return max(ROUNDING * unit(dtype) * (_FLOOR if dtype.itemsize > 1 else 1.25), 4 * precision.fine)


def typical_error(truth: Tensor, sampled: Tensor, relative: float, dtype: torch.dtype, trust_samples: bool) -> Tensor:
    """The root-mean-square error that each element may have. It takes over the memory of `sampled`."""
    if not truth.numel():
        return sampled
    sizes = [size for size in truth.shape if size > 1]
    size = truth.abs().view(-1, sizes[-1] if sizes else 1)
    own = sampled.view(size.shape)
    # Large elements take their row's relative error, in case their own samples were small by chance.
    share = (own.sum(1, keepdim=True) / size.sum(1, keepdim=True)).nan_to_num_(0.0, 0.0)
    torch.maximum(own, size * share, out=own)
    torch.hypot(own, size.mul_(relative), out=own)
    del size
    pooled = _pooled(own)
    if trust_samples and min(own.shape) < _ENOUGH:
        torch.minimum(pooled, own * 16, out=pooled)
    info = torch.finfo(dtype)
    # Values below the normal range are rounded more coarsely; in fp32 and bf16 a GPU may flush them to zero.
    least = info.tiny * relative if info.tiny > 1e-30 else info.tiny
    return torch.maximum(own, pooled, out=own).clamp_(min=max(least, torch.finfo(own.dtype).tiny)).view(truth.shape)


def _pooled(errors: Tensor) -> Tensor:
    """A row's scale times a column's. An element that cancels to nothing keeps the error of those around it."""
    live = errors.sign()  # exact zeros, as under a causal mask, say nothing about scale
    in_row, in_column = live.sum(1, keepdim=True), live.sum(0, keepdim=True)
    del live
    rows = _scales(errors, in_row, 1)
    columns = _scales(errors / rows, in_column, 0)
    return _scales((errors / columns).nan_to_num_(0.0, 0.0), in_row, 1) * columns


def _scales(errors: Tensor, counts: Tensor, dim: int) -> Tensor:
    totals = errors.sum(dim, keepdim=True)
    means, overall = totals / counts.clamp(min=1), totals.sum() / counts.sum().clamp(min=1)
    sparse = (counts > 0) & (counts < _ENOUGH)
    return torch.maximum(means, overall * sparse).clamp_(min=torch.finfo(errors.dtype).tiny)
