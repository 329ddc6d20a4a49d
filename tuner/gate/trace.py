"""The run that gives the truth, and what it learns about the reference on the way."""

import math
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Operator
from tuner.gate import operators
from tuner.gate.tree import tensors_in
from tuner.gate.widen import Operands, Widened, written_by

# Products at least this deep cost more to repeat than to keep.
_WORTH_KEEPING = 512


class History(Flag):
    """What went into a tensor."""

    NONE = 0
    NARROW = auto()  # an input of 16 bits or fewer
    COMPUTED = auto()  # arithmetic
    BLURRED = auto()  # arithmetic that kernels do in different ways: all but adding, and scaling by a power of two
    PRODUCT = auto()  # a matrix product


@dataclass
class Trace:
    """What the wide runs of one reference share."""

    wide: torch.dtype
    tied: bool = False  # the inputs were given ties and zeros
    computes: bool = False
    decides: bool = False  # takes a step or picks by rank
    picks: bool = False
    sorts: bool = False
    thresholds: bool = False
    equates: bool = False  # tests two tensors for equality, as the gradient of a maximum does
    custom: bool = False  # calls a custom op
    undefined: bool = False  # decides on a NaN; only looked for if `tied`
    steep: bool = False  # exponentiates a product, as attention does
    ends_in_sum: bool = False
    products: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)  # of plain inputs, the same in every run


class Traced(Widened):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.wide)
        self._trace = trace
        self._histories: WeakKeyDictionary[UntypedStorage, History] = WeakKeyDictionary()
        self._read_only: set[UntypedStorage] = set()
        self._products = 0

    def meet(self, tensor: Tensor, narrow: bool, read_only: bool) -> None:
        """Learn of an input."""
        if narrow:
            self.remember(tensor, History.NARROW)
        if read_only:
            self._read_only.add(tensor.untyped_storage())

    def remember(self, value: Any, history: History) -> None:
        self._histories.update({tensor.untyped_storage(): history for tensor in tensors_in(value)})

    def history(self, value: Any) -> History:
        history = History.NONE
        for tensor in tensors_in(value):
            history |= self._histories.get(tensor.untyped_storage(), History.NONE)
        return history

    def compute(self, operator: Operator, operands: Operands) -> Any:
        if any(tensor.untyped_storage() in self._read_only for tensor in written_by(operator, operands)):
            raise NotImplementedError("a cast that made a copy in the working dtype makes none in this one")
        name, trace, history = operator.name, self._trace, self.history(operands)
        floating = any(tensor.is_floating_point() for tensor in tensors_in(operands))
        trace.custom |= operator.custom
        trace.thresholds |= name in operators.THRESHOLDS
        trace.equates |= floating and name in ("eq", "ne") and len(tensors_in(operands)) > 1
        if floating and (name in operators.STEPS or name in operators.PICKS or _truncates(name, operands)):
            trace.decides = True
            trace.picks |= name in operators.PICKS
            trace.sorts |= name in operators.SORTS
            trace.undefined |= trace.tied and any(_is_undefined(name, tensor) for tensor in tensors_in(operands))
            result = self.decide(operator, operands)
            if name in operators.STEPS:  # a whole number, which the next step must not push again
                history &= ~History.BLURRED
        elif not floating or (name in operators.MOVES and not accumulates(name, operands)):
            result = super().compute(operator, operands)
        else:
            trace.computes = True
            trace.steep |= operators.is_attention(name)
            trace.steep |= name in operators.EXPONENTIALS and History.PRODUCT in history
            trace.ends_in_sum = name in operators.SUMS or name in operators.PRODUCTS
            result = self.calculate(operator, operands)
            history |= History.COMPUTED if is_sharp(name, operands) else History.COMPUTED | History.BLURRED
            history |= History.PRODUCT if name in operators.PRODUCTS else History.NONE
        self.remember(result, history)
        return result

    def decide(self, operator: Operator, operands: Operands) -> Any:
        return super().compute(operator, operands)

    def calculate(self, operator: Operator, operands: Operands) -> Any:
        if operator.name not in operators.PRODUCTS or operator.written or History.COMPUTED in self.history(operands):
            return super().compute(operator, operands)
        if operands[0][operators.PRODUCTS[operator.name]].shape[-1] < _WORTH_KEEPING:
            return super().compute(operator, operands)
        self._products += 1
        key = self._products, *(tensor.shape for tensor in tensors_in(operands))
        if key not in self._trace.products:
            self._trace.products[key] = super().compute(operator, operands)
        return self._trace.products[key].clone()


def _truncates(name: str, operands: Operands) -> bool:
    dtype = operands[1].get("dtype")
    return name == "_to_copy" and dtype is not None and not dtype.is_floating_point


def _is_undefined(name: str, operand: Tensor) -> bool:
    """Kernels differ in how they rank NaN, and in which integer they make of an infinity."""
    return bool((~operand.isfinite() if name == "_to_copy" else operand.isnan()).any())


def accumulates(name: str, operands: Operands) -> bool:
    return name == "index_put" and any(operands[0][3:4])


def is_sharp(name: str, operands: Operands) -> bool:
    if name in ("mul", "div"):
        return isinstance(operands[0][1], int | float) and abs(math.frexp(operands[0][1])[0]) == 0.5
    return name in ("add", "sub", "rsub")
