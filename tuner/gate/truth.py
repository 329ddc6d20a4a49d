"""What each result must be: the reference in higher precision, and the error that honest rounding would leave."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tuner.core.errors import TunerError
from tuner.gate import allowance
from tuner.gate.expected import Close, Exact, Expected, Masked
from tuner.gate.precision import Precision
from tuner.gate.reference import Reference
from tuner.gate.rounding import Pushed, Rounded
from tuner.gate.runs import Results, WideRuns
from tuner.gate.storage import widened
from tuner.gate.ties import Ties
from tuner.gate.trace import Trace, Traced
from tuner.gate.variation import Variation

_MANY_RUNS = 8


class Truth:
    """Works out the expectations for results of the reference's dtypes, or of those in `dtypes`."""

    def __init__(self, reference: Reference, dtypes: Mapping[str, torch.dtype], variation: Variation | None) -> None:
        self._reference, self._variation = reference, variation
        self._dtypes = {label: dtypes.get(label, tensor.dtype) for label, tensor in reference.tensors.items()}
        given = [tensor.dtype for tensor in reference.inputs.values()]
        self._precision = Precision.of(reference.dtype, given, list(self._dtypes.values()), reference.device)
        self._sampled, self._tied = 0, variation is not None and variation.ties is not None
        truth, errors, others = self._sample()
        self.steep = self._trace.steep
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
        """The truth, each element's simulated error, and the results with close decisions pushed either way."""
        truth, runs = self._highest()
        errors = {label: torch.zeros_like(value) for label, value in truth.items() if value.is_floating_point()}
        if self._tied and (runs is None or runs.trace.undefined):
            raise TunerError(f"the reference has no clear result {self._variation}")
        if runs is None:
            return truth, errors, []
        trace, precision = runs.trace, self._precision
        count = self._count_runs(errors) if trace.computes else 0
        for seed in range(count):
            if results := runs.run(Rounded(trace, precision, seed)):
                self._sampled += 1
                for label, error in errors.items():
                    distance = _distance(results.pop(label), truth[label], allowance.SIMULATED / count**0.5)
                    torch.hypot(error, distance, out=error)
        pushed = []
        ties = self._variation is not None
        if trace.decides and (trace.computes or ties) and any(map(Tensor.is_floating_point, self._inputs())):
            pushed = [runs.run(Pushed(trace, precision, sign, ties)) for sign in (1, -1)]
        trace.products.clear()
        return truth, errors, list(filter(None, pushed))

    def _inputs(self) -> list[Tensor]:
        return list(self._reference.inputs.values())

    def _highest(self) -> tuple[Results, WideRuns | None]:
        """The results in the best precision in which the reference runs, at worst its own."""
        # Against 16-bit results fp32 is as good as exact, takes half the memory, and is fast on every card.
        narrow = self._precision.stored.itemsize == 2 and all(
            dtype.itemsize <= 2 for dtype in self._dtypes.values() if dtype.is_floating_point
        )
        for wide in (torch.float32, torch.float64) if narrow else (torch.float64, torch.float32):
            runs = WideRuns(self._reference, wide, self._tied)
            if (results := runs.run(Traced(runs.trace))) is not None:
                self._trace = runs.trace
                return {label: _private(value, wide) for label, value in results.items()}, runs
        self._trace = Trace(torch.float32)
        return {label: _private(value, torch.float32) for label, value in self._reference.tensors.items()}, None

    def _count_runs(self, results: Results) -> int:
        """The elements of a large result lend each other samples. The largest leave no memory for any run."""
        largest = max((tensor.numel() for tensor in (*self._inputs(), *results.values())), default=0)
        if not results or largest > 2**30:
            return 0
        smallest = min(tensor.numel() for tensor in results.values())
        return _MANY_RUNS if largest <= 2**16 or smallest <= 1024 else 3 if largest <= 2**22 else 2

    def _close(self, label: str, truth: Tensor, error: Tensor, seen: list[Tensor]) -> Close:
        dtype, trace, precision = self._dtypes[label], self._trace, self._precision
        sized, finite = truth, None
        if not (fits := truth.abs() <= torch.finfo(dtype).max).all():
            # Past the dtype's range, only the reference itself knows whether to saturate or to overflow.
            truth = torch.where(fits, truth, seen[0].to(dtype).to(truth.dtype)).contiguous()
            finite = truth.abs() < torch.inf
            sized = truth.nan_to_num(0.0, 0.0, 0.0)
            error.mul_(fits)
        del fits
        relative = allowance.floor(dtype, precision, summed=trace.ends_in_sum and self._sampled > 0)
        if not self._sampled:  # nothing is known of how it computes, so any dimension may be summed over
            relative += precision.chain(max((size for tensor in self._inputs() for size in tensor.shape), default=0))
        torch.hypot(error, sized * relative, out=error)
        for other in seen:
            torch.maximum(error, _distance(other, truth, allowance.own_loss(dtype)), out=error)
        if self._variation is not None and self._variation.offset and precision.stored.itemsize == 2:
            error.mul_(3)  # shifted data gives partial sums so alike that they all round the same way
        if self._tied:  # equal values round alike, so their errors add up; a mishandled tie is a gross error anyway
            error.mul_(8).add_(sized.abs().mean(), alpha=0.005)
        # One rounding of a huge score can hand a softmax to another key, so there only gross errors mean anything.
        gross = trace.steep and precision.rounds_factors and self._variation is not None and self._variation.enlarges
        if gross:
            error.add_(sized.abs().mean(), alpha=0.25)
        typical = allowance.steadied(error, sized, trusted=trace.ends_in_sum and self._sampled == _MANY_RUNS)
        least = max(allowance.least(dtype, precision), torch.finfo(error.dtype).tiny)
        typical.clamp_(min=least)
        whole = torch.linalg.vector_norm(torch.maximum(error, error.sign().mul_(least), out=error).div_(typical))
        return Close(truth, typical, finite, float(whole), each=not gross)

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


def _private(value: Tensor, wide: torch.dtype) -> Tensor:
    """A contiguous copy."""
    return torch.empty(value.shape, dtype=widened(value.dtype, wide), device=value.device).copy_(value)


def _distance(values: Tensor, truth: Tensor, weight: float) -> Tensor:
    """A run that overflows says nothing about an element, and so allows it nothing."""
    return values.to(truth.dtype, copy=True).sub_(truth).abs_().mul_(weight).nan_to_num_(0.0, 0.0)
