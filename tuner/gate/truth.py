"""What each result must be: the reference in higher precision, and the error that honest rounding would leave."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tuner.gate import allowance
from tuner.gate.expected import PEAK, Close, Exact, Expected
from tuner.gate.precision import Precision, unit
from tuner.gate.reference import OUT_OF_MEMORY, Reference, collect
from tuner.gate.rounding import Pushed, Rounded, Trace, Traced
from tuner.gate.storage import Copies
from tuner.gate.variation import Variation
from tuner.gate.widen import Widened

Results = dict[str, Tensor]
_MANY_RUNS = 8


class Truth:
    """Works out the expectations for results of the given dtypes."""

    def __init__(self, reference: Reference, dtypes: Mapping[str, torch.dtype], variation: Variation | None) -> None:
        self._reference, self._variation = reference, variation
        self._own: Results = reference.tensors
        self._dtypes = {label: dtypes.get(label, tensor.dtype) for label, tensor in self._own.items()}
        given = [tensor.dtype for tensor in reference.inputs.values()]
        self._precision = Precision.of(reference.dtype, given, self._dtypes.values(), reference.device)
        self._trace = Trace()
        floats = [dtype for dtype in (*given, *self._dtypes.values()) if dtype.is_floating_point]
        # Against 16-bit results fp32 is as good as exact, and takes half the memory.
        narrow = all(dtype.itemsize <= 2 for dtype in self._dtypes.values() if dtype.is_floating_point)
        narrow &= any(dtype.itemsize <= 2 for dtype in floats) and torch.float64 not in floats
        self._wide = torch.float32
        self._copies = Copies()
        with _without_tf32():
            truth = self._highest([] if not floats else [torch.float32] if narrow else [torch.float64, torch.float32])
            self.expected = self._expectations(truth)
        self.steep = self._trace.steep

    def _highest(self, precisions: list[torch.dtype]) -> Results | None:
        for self._wide in precisions:
            self._copies, self._trace = Copies(self._wide), Trace()
            results = self._run(lambda narrow: Traced(self._wide, narrow, self._trace))
            if results is not None:
                return results
        self._trace = Trace()
        return None

    def _run(self, context: Callable[[list[Tensor]], Widened]) -> Results | None:
        """The results of one wide run, or None if the reference cannot run that way."""
        reference = self._reference
        self._copies.forget({reference.inputs[label].untyped_storage() for label in reference.changed})
        narrow = self._copies.of([t for t in reference.inputs.values() if t.is_floating_point() and t.itemsize <= 2])
        try:
            returned, after = reference.run(self._copies.of(reference.arguments), context(narrow))
            results = collect(returned, {label: after[label] for label in reference.changed}, reference.dtype)
            found = {label: results[label].to(own.device) for label, own in self._own.items()}
        except OUT_OF_MEMORY:
            raise
        except Exception:
            return None
        alike = (t.shape == o.shape and t.is_floating_point() == o.is_floating_point() for t, o in self._beside(found))
        return found if all(alike) else None

    def _beside(self, results: Results) -> Iterator[tuple[Tensor, Tensor]]:
        return ((results[label], own) for label, own in self._own.items())

    def _expectations(self, highest: Results | None) -> dict[str, Expected]:
        trace, precision = self._trace, self._precision
        truth = {label: self._settled(label, value) for label, value in (highest or self._own).items()}
        del highest
        errors = {label: torch.zeros_like(value) for label, value in truth.items() if value.is_floating_point()}
        runs = self._count_runs(errors) if trace.computes else 0
        for seed in range(runs):
            results = self._run(lambda narrow, seed=seed: Rounded(self._wide, narrow, trace, precision, seed))  # type: ignore[misc]
            for label, error in errors.items() if results else ():
                torch.hypot(error, _distance(results[label], truth[label], allowance.SIMULATED / runs**0.5), out=error)  # type: ignore[index]
        ties = self._variation is not None and self._variation.offset != 0
        others = [self._own]
        if trace.decides and (runs or ties or trace.computes):
            for sign in (1, -1):
                others.append(
                    self._run(lambda narrow, sign=sign: Pushed(self._wide, narrow, trace, precision, sign, ties))
                    or self._own
                )  # type: ignore[misc]
        self._copies = Copies()
        trace.products.clear()
        return {
            label: self._close(label, value, errors.pop(label), [other[label] for other in others], runs)
            if value.is_floating_point()
            else self._exact(value, [other[label] for other in others])
            for label, value in truth.items()
        }

    def _count_runs(self, results: Results) -> int:
        """Large results lend each other samples, and cost more. The largest leave no memory for runs at all."""
        largest = max((t.numel() for t in (*self._reference.inputs.values(), *results.values())), default=0)
        if not results or largest > 2**30:
            return 0
        smallest = min(tensor.numel() for tensor in results.values())
        return _MANY_RUNS if largest <= 2**16 or smallest <= 1024 else 3 if largest <= 2**22 else 2

    def _settled(self, label: str, value: Tensor) -> Tensor:
        """A private, contiguous copy."""
        dtype = self._wide if value.is_floating_point() and value.itemsize < self._wide.itemsize else value.dtype
        return value.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()

    def _close(self, label: str, truth: Tensor, error: Tensor, others: list[Tensor], runs: int) -> Close:
        dtype, trace, precision = self._dtypes[label], self._trace, self._precision
        finite = None
        fits = truth.abs() <= torch.finfo(dtype).max
        if not fits.all():
            # Past the dtype's range, only the reference itself knows whether to saturate or to overflow.
            truth = torch.where(fits, truth, others[0].to(dtype).to(truth.dtype)).contiguous()
            finite = truth.abs() < torch.inf
            error.mul_(fits)
        del fits
        for other in others:
            torch.maximum(error, _distance(other, truth, allowance.OWN_LOSS), out=error)
        relative = allowance.floor(dtype, precision)
        if not runs:  # nothing was seen of how it computes, so any dimension may be summed over
            longest = max((size for t in self._reference.inputs.values() for size in t.shape), default=1)
            relative = 1.5 * relative + precision.chain(longest)
        sized = truth if finite is None else truth.nan_to_num(0.0, 0.0, 0.0)
        typical = allowance.typical_error(sized, error, relative, dtype, trace.ends_in_sum and runs == _MANY_RUNS)
        coarse = precision.truncation or unit(precision.factors) > unit(torch.float32)
        if trace.steep and coarse and self._variation is not None and self._variation.enlarges:
            # One rounding of a huge score can hand a softmax to another key, so only gross errors mean anything.
            return Close(truth, typical.add_(sized.abs().mean(), alpha=0.25), finite, 1e6)
        return Close(truth, typical, finite, PEAK)

    def _exact(self, truth: Tensor, others: list[Tensor]) -> Exact:
        if not self._trace.decides or all(torch.equal(other, truth) for other in others):
            return Exact(others[0].contiguous())
        low, high = truth, truth
        for other in others:
            low, high = torch.minimum(low, other), torch.maximum(high, other)
        if self._trace.picks and truth.dtype in (torch.int32, torch.int64):
            # Any of several tied elements may be picked, and in a sort the ties shift each other.
            undecided = low != high
            undecided = undecided.any(-1, keepdim=True) if self._trace.sorts else undecided
            longest = max(tensor.numel() for tensor in self._reference.inputs.values())
            low = torch.where(undecided, low.clamp(max=0), low)
            high = torch.where(undecided, high.clamp(min=min(longest, torch.iinfo(truth.dtype).max)), high)
        return Exact(truth, (low.contiguous(), high.contiguous()))


def _distance(values: Tensor, truth: Tensor, weight: float) -> Tensor:
    """A run that overflows says nothing about an element, and so allows it nothing."""
    values = values.to(truth.dtype) if values.itemsize == 1 else values
    return (values - truth).abs_().mul_(weight).nan_to_num_(0.0, 0.0).to(truth.dtype)


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
