"""Running the reference in a higher precision than its own, and recording what kinds of operator it uses."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.gate import operators
from tuner.gate.operators import Operands, accumulates, is_attention, map_operands, written_by
from tuner.gate.reference import OUT_OF_MEMORY, Initialised, Reference, collect, labelled
from tuner.gate.storage import Copies, widened
from tuner.gate.tree import map_tensors, tensors_in

# Products at least this deep cost more to repeat than to keep.
_MIN_CACHED_DEPTH = 512
Results = dict[str, Tensor]


class Widened(Interceptor):
    """No float is narrower than `wide`, even after `.half()` or `.float()`."""

    enters_custom_ops = False  # one may launch a kernel, whose rounding can only be simulated from outside

    def __init__(self, wide: torch.dtype) -> None:
        super().__init__()
        self.wide = wide

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.random and not is_attention(operator.name):
            raise NotImplementedError("random numbers differ between dtypes")
        if not operator.allocates and not operator.written:
            result = operator.call(*args, **kwargs)
            if operator.name == "view" and args[0].is_floating_point() and result.itemsize != args[0].itemsize:
                raise NotImplementedError("bit patterns differ between dtypes")
            return result
        operands = tuple(map(self._dtype, args)), {name: self._dtype(value) for name, value in kwargs.items()}
        result = self.compute(operator, map_operands(self._tensor, operator, operands))
        return map_tensors(self._tensor, result) if operator.allocates else result

    def compute(self, operator: Operator, operands: Operands) -> Any:
        return operator.call(*operands[0], **operands[1])

    def _dtype(self, value: Any) -> Any:
        return widened(value, self.wide) if isinstance(value, torch.dtype) else value

    def _tensor(self, tensor: Tensor) -> Tensor:
        dtype = widened(tensor.dtype, self.wide)
        return tensor if dtype == tensor.dtype else tensor.to(dtype)


class History(Flag):
    """What went into a tensor."""

    NONE = 0
    NARROW = auto()  # an input of 16 bits or fewer
    COMPUTED = auto()  # arithmetic
    INEXACT = auto()  # arithmetic that kernels do in different ways: all but adding, and scaling by a power of two
    PRODUCT = auto()  # a matrix product


@dataclass
class Trace:
    """What the high-precision runs of one reference have found out about it."""

    wide: torch.dtype
    tied: bool = False  # the inputs were given ties and zeros
    computes: bool = False
    decides: bool = False  # has an operator from STEPS or PICKS
    picks: bool = False  # has one from PICKS
    sorts: bool = False  # has one from SORTS
    thresholds: bool = False  # has one from THRESHOLDS
    equates: bool = False  # tests two tensors for equality, as the gradient of a maximum does
    custom: bool = False  # calls a custom op
    undefined: bool = False  # decides on a NaN; only looked for if `tied`
    has_scores: bool = False  # exponentiates a product, as attention does
    ends_in_sum: bool = False
    products: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)  # of plain inputs, the same in every run


class Traced(Widened):
    """Fills in a `Trace`. Subclasses add errors in `calculate`, for arithmetic, and `decide`, for decisions."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.wide)
        self._trace = trace
        self._histories: WeakKeyDictionary[UntypedStorage, History] = WeakKeyDictionary()
        self._read_only: set[UntypedStorage] = set()
        self._products = 0

    def note_input(self, tensor: Tensor, narrow: bool, read_only: bool) -> None:
        """Records whether an input has 16 bits or fewer, and whether the reference only reads it."""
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
            if name in operators.STEPS:  # a whole number, which the next step must not bias again
                history &= ~History.INEXACT
        elif not floating or (name in operators.MOVES and not accumulates(name, operands)):
            result = super().compute(operator, operands)
        else:
            trace.computes = True
            trace.has_scores |= is_attention(name)
            trace.has_scores |= name in operators.EXPONENTIALS and History.PRODUCT in history
            trace.ends_in_sum = name in operators.SUMS or name in operators.PRODUCTS
            result = self.calculate(operator, operands)
            history |= History.COMPUTED if is_exact(name, operands) else History.COMPUTED | History.INEXACT
            history |= History.PRODUCT if name in operators.PRODUCTS else History.NONE
        self.remember(result, history)
        return result

    def decide(self, operator: Operator, operands: Operands) -> Any:
        return super().compute(operator, operands)

    def calculate(self, operator: Operator, operands: Operands) -> Any:
        if operator.name not in operators.PRODUCTS or operator.written or History.COMPUTED in self.history(operands):
            return super().compute(operator, operands)
        if operands[0][operators.PRODUCTS[operator.name]].shape[-1] < _MIN_CACHED_DEPTH:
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


def is_exact(name: str, operands: Operands) -> bool:
    if name in ("mul", "div"):
        return isinstance(operands[0][1], int | float) and abs(math.frexp(operands[0][1])[0]) == 0.5
    return name in ("add", "sub", "rsub")


class WideRuns:
    def __init__(self, reference: Reference, wide: torch.dtype, tied: bool = False) -> None:
        self.trace = Trace(wide, tied)
        self._reference, self._copies = reference, Copies(wide)
        self._changing = {reference.inputs[label].untyped_storage() for label in reference.changed}

    def run(self, context: Traced) -> Results | None:
        """The results of one run, or None if the reference cannot run that way."""
        reference = self._reference
        self._copies.forget(self._changing)
        arguments = self._copies.of(reference.arguments)
        inputs = labelled(reference.template, arguments)
        for label, given in reference.inputs.items():
            narrow = given.is_floating_point() and given.itemsize <= 2
            context.note_input(inputs[label], narrow, read_only=given.untyped_storage() not in self._changing)
        try:
            with _without_tf32(), Initialised() if reference.allocates_empty else nullcontext():
                returned = reference.call(arguments, context)
            results = collect(returned, {label: inputs[label] for label in reference.changed}, reference.dtype)
            pairs = {label: (results[label].to(own.device), own) for label, own in reference.tensors.items()}
        except OUT_OF_MEMORY:
            raise
        except Exception:
            return None
        if any(t.shape != own.shape or t.is_floating_point() != own.is_floating_point() for t, own in pairs.values()):
            return None
        return {label: tensor for label, (tensor, _) in pairs.items()}


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as undo:
        # torch has two switches for this, and raises when they disagree. The older one sets both.
        for backend, setting in ((matmul, matmul), (cudnn, cudnn.conv)):  # type: ignore[attr-defined]
            if setting.fp32_precision == "tf32":
                backend.allow_tf32 = False  # type: ignore[union-attr]
                undo.callback(setattr, backend, "allow_tf32", True)
        yield
