"""What each result must be: the reference in higher precision, and the error that each element is allowed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tuner.core.errors import TunerError
from tuner.gate.expected import Close, Exact, Expected, Masked
from tuner.gate.operators import EXPONENTIALS
from tuner.gate.precision import ROUNDING, Precision, unit
from tuner.gate.reference import Reference
from tuner.gate.rounding import Biased, Rounded
from tuner.gate.storage import widened
from tuner.gate.ties import Ties
from tuner.gate.variation import RESULT_GRADIENTS, Variation
from tuner.gate.wide import Results, Trace, Traced, WideRuns

_MANY_RUNS = 8
# Safety factors on the simulated errors, and on the reference's own error.
SIMULATED, _OWN_LOSS = 1.5, 2.0
# The least allowance, in roundings of the result. A sum's errors are all simulated, while a fused operator may hide
# several roundings. fp8 gets less, since it is only a storage format.
_FLOOR, _SUM_FLOOR, _FP8_FLOOR = 2.6, 2.1, 1.3
# A row or column with fewer samples than this gives too noisy an estimate of its scale.
_MIN_SAMPLES = 16
# What a float32 probability loses when it is computed again as exp(x - logsumexp), with x up to 4,096.
_RECOMPUTED = 2.0**-12
# Simulated errors change how the elements are weighted in the norm. This share of it keeps a provisional one tighter.
_PROVISIONAL_NORM = 0.7


class Truth:
    """Builds an `Expected` for each result. `dtypes` names the results that the kernel gives in a narrower dtype.

    A `provisional` one simulates no rounding, which is most of the cost. Its allowances are therefore tighter than
    the real ones, so they can pass a result but not refuse it.
    """

    def __init__(
        self,
        reference: Reference,
        dtypes: Mapping[str, torch.dtype],
        variation: Variation | None,
        has_derived: bool,
        provisional: bool = False,
    ) -> None:
        self._provisional = provisional
        self._reference, self._variation, self._has_derived = reference, variation, has_derived
        self._dtypes = {label: dtypes.get(label, tensor.dtype) for label, tensor in reference.tensors.items()}
        given = [tensor.dtype for tensor in reference.inputs.values()]
        self._precision = Precision.of(reference.dtype, given, list(self._dtypes.values()), reference.device)
        self._sampled, self._tied = 0, variation is not None and variation.ties is not None
        truth, errors, others = self._sample()
        self.has_scores = self._trace.has_scores
        self.expected: dict[str, Expected] = {}
        unwritten = reference.unwritten()
        shifted = variation is not None and variation.offset != 0
        ties = Ties(reference, self._trace, truth, shifted) if self._tied or self._trace.picks else None
        for label, value in truth.items():
            seen = [other[label] for other in (reference.tensors, *others)]
            exact = not value.is_floating_point()
            expected = self._exact(value, seen) if exact else self._close(label, value, errors[label], seen)
            expected = ties.allow(label, expected, self._dtypes[label]) if ties else expected
            self.expected[label] = Masked(expected, unwritten[label], value) if label in unwritten else expected

    def _sample(self) -> tuple[Results, Results, list[Results]]:
        """The truth, each element's simulated error, and the results with close decisions biased either way."""
        truth, runs = self._highest()
        errors = {label: torch.zeros_like(value) for label, value in truth.items() if value.is_floating_point()}
        if self._tied and (runs is None or runs.trace.undefined):
            raise TunerError(f"the reference has no clear result {self._variation}")
        if runs is None:
            return truth, errors, []
        trace, precision = runs.trace, self._precision
        count = self._count_runs(errors) if trace.computes else 0
        if self._provisional:
            self._sampled = count  # the floors are those that go with a simulation
            trace.products.clear()
            return truth, errors, []
        for seed in range(count):
            if results := runs.run(Rounded(trace, precision, seed)):
                self._sampled += 1
                for label, error in errors.items():
                    distance = _distance(results.pop(label), truth[label], SIMULATED / count**0.5)
                    torch.hypot(error, distance, out=error)
        biased = []
        ties = self._variation is not None
        if trace.decides and (trace.computes or ties) and any(map(Tensor.is_floating_point, self._inputs())):
            biased = [runs.run(Biased(trace, precision, sign, ties)) for sign in (1, -1)]
        trace.products.clear()
        return truth, errors, list(filter(None, biased))

    def _inputs(self) -> list[Tensor]:
        return list(self._reference.inputs.values())

    def _highest(self) -> tuple[Results, WideRuns | None]:
        """The results in the highest precision in which the reference runs, which may be only its own."""
        # Against 16-bit results fp32 is as good as exact, takes half the memory, and is fast on every card.
        narrow = self._precision.stored.itemsize == 2 and all(
            dtype.itemsize <= 2 for dtype in self._dtypes.values() if dtype.is_floating_point
        )
        for wide in (torch.float32, torch.float64) if narrow else (torch.float64, torch.float32):
            runs = WideRuns(self._reference, wide, self._tied)
            if (results := runs.run(Traced(runs.trace))) is not None:
                self._trace = runs.trace
                return {label: _contiguous_copy(value, wide) for label, value in results.items()}, runs
        self._trace = Trace(torch.float32)
        return {label: _contiguous_copy(value, torch.float32) for label, value in self._reference.tensors.items()}, None

    def _count_runs(self, results: Results) -> int:
        """How many runs simulate rounding. Large results need few, as errors are pooled; huge ones have no memory."""
        largest = max((tensor.numel() for tensor in (*self._inputs(), *results.values())), default=0)
        if not results or largest > 2**30:
            return 0
        smallest = min(tensor.numel() for tensor in results.values())
        return _MANY_RUNS if largest <= 2**16 or smallest <= 1024 else 3 if largest <= 2**22 else 2

    def _close(self, label: str, truth: Tensor, error: Tensor, seen: list[Tensor]) -> Close:
        dtype, trace, precision = self._dtypes[label], self._trace, self._precision
        sized, finite = truth, None
        if not (fits := truth.abs() <= torch.finfo(dtype).max).all():
            # Past the dtype's range, the reference's own result decides between saturating and overflowing.
            truth = torch.where(fits, truth, seen[0].to(dtype).to(truth.dtype)).contiguous()
            finite = truth.abs() < torch.inf
            sized = truth.nan_to_num(0.0, 0.0, 0.0)
            error.mul_(fits)
        del fits
        relative = floor(dtype, precision, summed=trace.ends_in_sum and self._sampled > 0)
        if not self._sampled:  # nothing is known of how it computes, so any dimension may be summed over
            relative += precision.chain(max((size for tensor in self._inputs() for size in tensor.shape), default=0))
        torch.hypot(error, sized * relative, out=error)
        for other in seen:
            torch.maximum(error, _distance(other, truth, own_loss(dtype)), out=error)
        if self._variation is not None and self._variation.offset and precision.stored.itemsize == 2:
            error.mul_(3)  # shifted data gives partial sums so alike that they all round the same way
        if self._tied:  # equal values round alike, so their errors add up; a mishandled tie is a gross error anyway
            error.mul_(8).add_(sized.abs().mean(), alpha=0.005)
        # One rounding of a huge score can move a softmax's weight to another key, so only gross errors count.
        gross = (
            trace.has_scores and precision.rounds_factors and self._variation is not None and self._variation.enlarges
        )
        if gross:
            error.add_(sized.abs().mean(), alpha=0.25)
        if saturation := self._saturation_error(sized):
            error.add_(saturation)
        typical = steadied(error, sized, trusted=trace.ends_in_sum and self._sampled == _MANY_RUNS)
        minimum = max(least(dtype, precision), torch.finfo(error.dtype).tiny)
        typical.clamp_(min=minimum)
        whole = torch.linalg.vector_norm(torch.maximum(error, error.sign().mul_(minimum), out=error).div_(typical))
        share = _PROVISIONAL_NORM if self._provisional else 1.0
        return Close(truth, typical, finite, share * float(whole), each=not gross)

    def _saturation_error(self, truth: Tensor) -> float:
        """What any element may lose if these are gradients through a softmax or the like, on large inputs.

        Kernels find those from saved values, as small differences of large terms.
        """
        reference, enlarged = self._reference, self._variation is not None and self._variation.enlarges
        if not (enlarged and truth.numel() and reference.operators & EXPONENTIALS):
            return 0.0
        if RESULT_GRADIENTS in reference.arguments[1]:  # the terms are as large as those gradients, which are near 1
            return max(unit(self._precision.stored), _RECOMPUTED)
        if self._has_derived and any("backward" in name for name in reference.operators):
            return _RECOMPUTED * float(truth.abs().max())
        return 0.0

    def _exact(self, truth: Tensor, seen: list[Tensor]) -> Expected:
        if not self._trace.decides or all(torch.equal(other, truth) for other in seen):
            return Exact(seen[0].contiguous())
        low, high = truth, truth
        for other in seen:
            low, high = torch.minimum(low, other), torch.maximum(high, other)
        if self._trace.picks and truth.dtype in (torch.int32, torch.int64):
            # Any of several tied elements may be picked, and in a sort the ties shift each other.
            undecided = (low != high).any(-1, keepdim=True) if self._trace.sorts else low != high
            last = min(max(tensor.numel() for tensor in self._inputs()), torch.iinfo(truth.dtype).max)
            low = torch.where(undecided, low.clamp(max=0), low)
            high = torch.where(undecided, high.clamp(min=last), high)
        return Exact(truth, (low, high))


def _contiguous_copy(value: Tensor, wide: torch.dtype) -> Tensor:
    return torch.empty(value.shape, dtype=widened(value.dtype, wide), device=value.device).copy_(value)


def _distance(values: Tensor, truth: Tensor, weight: float) -> Tensor:
    """The weighted absolute error. It is 0 where a run overflowed, so that an overflow widens no allowance."""
    return values.to(truth.dtype, copy=True).sub_(truth).abs_().mul_(weight).nan_to_num_(0.0, 0.0)


def floor(dtype: torch.dtype, precision: Precision, summed: bool = False) -> float:
    """The relative error that a result of this dtype may always have."""
    times = _FP8_FLOOR if dtype.itemsize == 1 else _SUM_FLOOR if summed else _FLOOR
    return max(ROUNDING * unit(dtype) * times, 4 * precision.fine)


def own_loss(dtype: torch.dtype) -> float:
    """How many times the reference's own error a result may have. In fp8, twice would admit truncating."""
    return _FP8_FLOOR if dtype.itemsize == 1 else _OWN_LOSS


def least(dtype: torch.dtype, precision: Precision) -> float:
    """The absolute error that is always allowed: a GPU may flush fp32 and bf16 subnormals to zero."""
    tiny = torch.finfo(dtype).tiny
    return tiny if tiny <= torch.finfo(torch.float32).tiny else tiny * floor(dtype, precision)


def steadied(errors: Tensor, truth: Tensor, trusted: bool) -> Tensor:
    """Each element's error, raised to that of its row and column, since its own few samples may be small by chance.

    `trusted` means that there were enough samples to keep each element near its own estimate in a narrow result.
    """
    if not errors.numel():
        return errors.clone()
    width = next((size for size in reversed(truth.shape) if size > 1), 1)
    own = errors.view(-1, width)
    pooled = _pooled(own)
    if trusted and min(own.shape) < _MIN_SAMPLES:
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
    sparse = (counts > 0) & (counts < _MIN_SAMPLES)
    return torch.maximum(means, overall * sparse).clamp_(min=torch.finfo(errors.dtype).tiny)
