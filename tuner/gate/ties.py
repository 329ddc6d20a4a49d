"""Which results depend on how ties are broken, and what must hold for them whichever way a kernel breaks them.

The reference runs again with its ties broken in other ways. A result that stays the same, such as the values of a
top-k, is judged as usual. Indices that change must still point to the right values. Any other result that changes,
such as the gradient of a max pool, must keep the totals that it has in every run.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.backends.dispatch import Operator
from tuner.core.errors import TunerError
from tuner.gate import operators
from tuner.gate.expected import Expected, Masked
from tuner.gate.operators import Operands
from tuner.gate.precision import unit
from tuner.gate.reference import Reference
from tuner.gate.storage import unexpanded
from tuner.gate.tree import tensors_in
from tuner.gate.wide import History, Results, Trace, Traced, WideRuns
from tuner.gate.wording import element, first_index

_RUNS = 6
# Breaking ties takes several float64 copies, so chance ties in larger inputs must go as they do in torch.
_MAX_ELEMENTS = 2**26
# If ties decide more of a result than this share, `inputs` made them on purpose, to hold kernels to torch's choice.
_BY_CHANCE = 0.25
# Shifted 16-bit data has many ties. Above this share they are often of three elements, which two runs cannot cover.
_RARE = 0.02


@dataclass(frozen=True)
class _Pick:
    """One call of an operator such as `topk` or `argmax`, with the ranked dimension kept in `indices`."""

    operand: Tensor
    indices: Tensor
    dim: int
    sorts: bool
    inexact: bool  # the operand was computed, so a kernel's may differ by rounding


class Ties:
    def __init__(self, reference: Reference, trace: Trace, truth: Results, shifted: bool) -> None:
        self._reference, self._trace, self._truth, self._shifted = reference, trace, truth, shifted
        self._picks: list[_Pick] = []
        self._others: list[Results] = []
        self._open: dict[str, Tensor] = {}  # the elements that change, for each result that has any
        small = trace.tied or all(tensor.numel() <= _MAX_ELEMENTS for tensor in reference.inputs.values())
        for number in range(_RUNS if small else 0):
            if number >= 2 and not (self._open and (trace.tied or shifted)):
                break
            self._run(number)
        if trace.tied and len(self._others) < 2:
            raise TunerError("the reference cannot run with its ties broken")

    def _run(self, number: int) -> None:
        trace, runs = self._trace, WideRuns(self._reference, self._trace.wide)
        # Where a choice may be made out of sight, as in numpy or a custom op, ties are broken in the inputs.
        hidden = trace.tied and (trace.equates or trace.custom or not (trace.decides or trace.thresholds))
        context = _TieBreaking(runs.trace, number, inputs=hidden, zeros=trace.equates)
        if (results := runs.run(context)) is None:
            return
        self._picks = self._picks or context.picks
        self._others.append(results)
        for label, truth in self._truth.items():
            if (differs := _differs(results[label].to(truth.dtype), truth)).any():
                self._open[label] = differs | self._open.get(label, False)

    def allow(self, label: str, expected: Expected, dtype: torch.dtype) -> Expected:
        """`expected`, or what takes its place if the result depends on ties."""
        if label not in self._open:
            return expected
        truth, tied = self._truth[label], self._trace.tied
        share = int(self._open[label].count_nonzero()) / truth.numel()
        by_chance = share <= _BY_CHANCE or self._shifted
        for pick in self._picks if not truth.is_floating_point() else ():
            indices = _leading(pick, self._others[0][label])
            # Torch promises the first index of equal maxima, and no order for equal values in a sort.
            if indices is not None and (tied or (not pick.inexact and (pick.sorts or by_chance))):
                return _Indices(pick, indices, 8 * unit(self._reference.dtype) if pick.inexact else 0.0)
        if tied or (self._shifted and share > _RARE):
            return _Totals(truth, [other[label] for other in self._others], dtype)
        return Masked(expected, self._open[label], truth) if by_chance else expected


class _TieBreaking(Traced):
    """Run 0 ranks later elements higher and run 1 lower. Further pairs of runs use a random order and its reverse."""

    def __init__(self, trace: Trace, number: int, inputs: bool, zeros: bool) -> None:
        super().__init__(trace)
        self.picks: list[_Pick] = []
        self._number, self._inputs, self._zeros, self._draws = number, inputs, zeros, 0

    def _order(self, like: Tensor, random: bool) -> Tensor:
        """A value between -1 and 1 for each element."""
        order = torch.linspace(-1, 1, like.numel(), dtype=torch.float64, device=like.device).view(like.shape)
        if random:
            self._draws += 1
            generator = torch.Generator(like.device).manual_seed(self._draws * _RUNS + self._number // 2)
            order.uniform_(-1, 1, generator=generator)
        return order.neg_() if self._number % 2 else order

    def note_input(self, tensor: Tensor, narrow: bool, read_only: bool) -> None:
        super().note_input(tensor, narrow, read_only)
        if self._inputs and tensor.is_floating_point():
            values = unexpanded(tensor)
            order = self._order(values, random=True).to(values.dtype)
            values.mul_(order * 2.0**-18 + 1).add_(order, alpha=1e-20 if self._zeros else 0.0)

    def decide(self, operator: Operator, operands: Operands) -> Any:
        (first, *rest), kwargs = operands
        inexact = History.INEXACT in self.history(first)
        result = super().decide(operator, operands)
        given = dict(zip(operator.parameters, operands[0], strict=False)) | kwargs
        indices = [tensor for tensor in tensors_in(result) if not tensor.is_floating_point()]
        if operator.name not in operators.PICKS or not indices or (given.get("stable") and not inexact):
            return result
        ranked = first.double().nan_to_num(1e300, 1e299, -1e299)
        ranked.addcmul_(self._order(first, self._number >= 2), ranked.abs().mul_(2.0**-26).add_(1e-200))
        options = {name: value for name, value in kwargs.items() if name not in operator.written}
        indices[0].copy_(tensors_in(getattr(torch.ops.aten, operator.name)(ranked, *rest, **options))[-1])
        if operator.name in operators.PICKS_ALONG_DIM and first.numel() and first.ndim:
            dim = given.get("dim", None if operator.name.startswith("arg") else -1)
            operand, dim = (first.flatten(), 0) if dim is None else (first, dim % first.ndim)
            picked = indices[0].reshape(*operand.shape[:dim], -1, *operand.shape[dim + 1 :])
            self.picks.append(_Pick(operand.clone(), picked.clone(), dim, operator.name in operators.SORTS, inexact))
        return result


class _Indices(Expected):
    """Indices that point to the same values as the reference's do, and to no element twice."""

    def __init__(self, pick: _Pick, indices: Tensor, tolerance: float) -> None:
        self._operand, self._dim, self._shape = pick.operand, pick.dim, indices.shape
        self._values = pick.operand.gather(pick.dim, indices)
        self._allowed = self._values.nan_to_num(0.0, 0.0, 0.0).abs_().amax(pick.dim, keepdim=True) * tolerance
        self.held = [self._operand, self._values]

    def _faults(self, got: Tensor) -> tuple[Tensor, Tensor]:
        """Which indices point to a wrong value, and which are repeats."""
        indices = got.reshape(self._shape).long()
        inside = indices.clamp(0, self._operand.shape[self._dim] - 1)
        values = self._operand.gather(self._dim, inside)
        same = (values == self._values) | ((values - self._values).abs() <= self._allowed)
        same |= values.isnan() & self._values.isnan()
        wrong = ~same | (inside != indices)
        if self._shape[self._dim] == 1:
            return wrong, torch.zeros_like(wrong)
        counts = torch.zeros_like(self._operand, dtype=torch.int32)
        counts.scatter_add_(self._dim, inside, torch.ones_like(inside, dtype=torch.int32))
        return wrong, counts.gather(self._dim, inside) > 1

    def signals(self, got: Tensor) -> list[Tensor]:
        return [~fault.any() for fault in self._faults(got)]

    def explain(self, label: str, got: Tensor, round_: int) -> str | None:
        wrong, repeated = (fault.reshape(got.shape) for fault in self._faults(got))
        if not (wrong | repeated).any():
            return None
        index = first_index(wrong if wrong.any() else repeated)
        found, value = f"{element(label, index)} is {int(got[index])}", float(self._values.reshape(got.shape)[index])
        return f"{found}, expected an index of the value {value:.6g}" if wrong.any() else f"{found}, which is repeated"


class _Totals(Expected):
    """Any result with the reference's sum and sum of magnitudes, as far as those are the same in every run."""

    def __init__(self, truth: Tensor, others: list[Tensor], dtype: torch.dtype) -> None:
        self._totals = _totals(truth)
        size = self._totals[1]
        self._fixed = torch.stack([(_totals(other) - self._totals).abs() <= 1e-5 * size for other in others]).all(0)
        self._allowed = size * (max(8 * unit(dtype), 0.005) if dtype.is_floating_point else 0.0)
        self.held = []

    def _wrong(self, got: Tensor) -> Tensor:
        return self._fixed & ~((_totals(got) - self._totals).abs() <= self._allowed)

    def signals(self, got: Tensor) -> list[Tensor]:
        return [~self._wrong(got).any()]

    def explain(self, label: str, got: Tensor, round_: int) -> str | None:
        totals = zip(("sum", "sum of magnitudes"), self._wrong(got), _totals(got), self._totals, strict=True)
        for name, wrong, found, right in totals:
            if wrong:
                return f"the {name} of {label} is {found:.6g}, expected {right:.6g} whichever way ties are broken"
        return None


def _totals(tensor: Tensor) -> Tensor:
    values = tensor.detach().double().nan_to_num(torch.nan, 0.0, 0.0)
    return torch.stack([values.sum(), values.abs().sum()])


def _differs(other: Tensor, truth: Tensor) -> Tensor:
    if not truth.is_floating_point():
        return other != truth
    sample = truth.flatten()[:: truth.numel() // 4096 + 1].abs().nan_to_num_(0.0, 0.0)
    return ~torch.isclose(other, truth, 1e-3, 1e-3 * float(sample.median().nan_to_num()), equal_nan=True)


def _leading(pick: _Pick, result: Tensor) -> Tensor | None:
    """The pick's indices, or the first few of each row, if `result` is just those."""
    length = pick.indices.shape[pick.dim]
    indices = pick.indices.narrow(pick.dim, 0, min(length, length * result.numel() // max(pick.indices.numel(), 1)))
    return indices if torch.equal(indices.flatten(), result.flatten().long()) else None
