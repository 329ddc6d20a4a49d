"""The reference in high precision, with errors like an honest kernel's put into each operator.

How far such runs land from the truth is how far a right kernel may: it follows cancellation, conditioning and
the scale of each element, whatever the reference computes.
"""

import math
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Operator
from tuner.gate import operators
from tuner.gate.precision import ROUNDING, Precision, split_roundings, unit
from tuner.gate.tree import map_tensors, tensors_in
from tuner.gate.widen import Call, Widened, map_operands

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
    """What the reference was seen to do."""

    computes: bool = False
    decides: bool = False  # takes a step or picks by rank
    picks: bool = False
    sorts: bool = False
    steep: bool = False  # exponentiates a product, as attention does
    ends_in_sum: bool = False
    products: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)  # of plain inputs, the same in every run


class Traced(Widened):
    """The run that gives the truth."""

    def __init__(self, wide: torch.dtype, narrow: list[Tensor], trace: Trace) -> None:
        super().__init__(wide)
        self.trace = trace
        self._histories: WeakKeyDictionary[UntypedStorage, History] = WeakKeyDictionary()
        self._histories.update({tensor.untyped_storage(): History.NARROW for tensor in narrow})
        self._products = 0

    def history(self, tensor: Tensor) -> History:
        return self._histories.get(tensor.untyped_storage(), History.NONE)

    def compute(self, operator: Operator, call: Call) -> Any:
        name, trace, operands = operator.name, self.trace, tensors_in(call)
        history = History.NONE
        for operand in operands:
            history |= self.history(operand)
        if not any(operand.is_floating_point() for operand in operands):
            result = super().compute(operator, call)
        elif name in operators.STEPS | operators.PICKS | operators.SORTS or _truncates(operator, call):
            trace.decides = True
            trace.sorts |= name in operators.SORTS
            trace.picks |= name in operators.PICKS | operators.SORTS
            result = self.decide(operator, call)
        elif name in operators.MOVES and not _accumulates(operator, call):
            result = super().compute(operator, call)
        else:
            trace.computes = True
            trace.steep |= operators.is_attention(name) or (
                name in operators.EXPONENTIALS and History.PRODUCT in history
            )
            trace.ends_in_sum = name in operators.SUMS or name in operators.PRODUCTS
            result = self.calculate(operator, call)
            history |= History.COMPUTED | (History.NONE if _is_sharp(operator, call) else History.BLURRED)
            history |= History.PRODUCT if name in operators.PRODUCTS else History.NONE
        for tensor in tensors_in(result):
            self._histories[tensor.untyped_storage()] = history
        return result

    def decide(self, operator: Operator, call: Call) -> Any:
        return operator.call(*call[0], **call[1])

    def calculate(self, operator: Operator, call: Call) -> Any:
        return self.exactly(operator, call, call)

    def exactly(self, operator: Operator, original: Call, call: Call) -> Any:
        """Run `call`, which stands in for `original`, unless an earlier run has kept its result."""
        if operator.name not in operators.PRODUCTS or operator.written:
            return operator.call(*call[0], **call[1])
        self._products += 1
        operands = tensors_in(original)
        depth = original[0][operators.PRODUCTS[operator.name]].shape[-1]
        if depth < _WORTH_KEEPING or any(History.COMPUTED in self.history(operand) for operand in operands):
            return operator.call(*call[0], **call[1])
        key = self._products, *(operand.shape for operand in operands)
        if key not in self.trace.products:
            self.trace.products[key] = operator.call(*call[0], **call[1])
        return self.trace.products[key].clone()


class Rounded(Traced):
    """A run with random errors."""

    def __init__(self, wide: torch.dtype, narrow: list[Tensor], trace: Trace, precision: Precision, seed: int) -> None:
        super().__init__(wide, narrow, trace)
        self.precision = precision
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def noise(self, like: Tensor) -> Tensor:
        """Random signs and sizes, with a root mean square of 1. None is near 0, so that a few runs are enough."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._seed)
        values = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        values.uniform_(-0.655, 0.655, generator=self._generators[like.device])
        return values.add_(values.sign(), alpha=0.655)

    def jitter(self, tensor: Tensor, relative: float | Tensor) -> Tensor:
        return self.noise(tensor).mul_(relative).add_(1).mul_(tensor)

    def calculate(self, operator: Operator, call: Call) -> Any:
        name = operator.name
        if name in operators.PRODUCTS:
            return self._product(operator, call)
        if name in operators.SUMS | operators.SCATTERS:
            return self._sum(operator, call)
        return self._function(operator, call)

    def _is_storable(self, tensor: Tensor) -> bool:
        """Whether a kernel might hold this value in a narrow dtype, and lose by it."""
        return History.NARROW | History.COMPUTED in self.history(tensor)

    def _factor(self, tensor: Tensor) -> Tensor:
        if History.COMPUTED not in self.history(tensor):
            return tensor
        dtype = self.precision.factors
        relative: float | Tensor = ROUNDING * unit(dtype)
        if dtype == torch.float16:  # small values are subnormal there
            relative = (torch.finfo(dtype).tiny / tensor.abs()).clamp_(1, 1024).mul_(relative)
        return self.jitter(tensor, relative)

    def _product(self, operator: Operator, call: Call) -> Any:
        precision, first = self.precision, operators.PRODUCTS[operator.name]
        left, right = call[0][first : first + 2]
        result = self.exactly(operator, call, map_operands(self._factor, operator, call))
        depth = max(left.shape[-1], 1)
        matrix = right.ndim > 1
        rows = torch.linalg.vector_norm(left, dim=-1, keepdim=matrix) * (call[1].get("alpha", 1) / depth**0.5)
        columns = torch.linalg.vector_norm(right, dim=-2 if matrix else -1, keepdim=matrix)
        relative = precision.chain(depth) + precision.truncation + precision.partial_sums(split_roundings(depth))
        if precision.tensor_cores:  # their accumulators round toward zero, so the error grows with the depth
            relative += unit(precision.accumulator) * depth / 16
        # Partial sums are as large as the terms' norm, even where the total cancels.
        size = torch.maximum((rows * columns).abs_(), result.abs()).clamp_(min=2 * torch.finfo(precision.stored).tiny)
        return result.add_(size.nan_to_num_(0.0, 0.0).mul_(self.noise(result)), alpha=relative)

    def _sum(self, operator: Operator, call: Call) -> Any:
        precision, name = self.precision, operator.name
        args, kwargs = map_operands(self._factor, operator, call)
        energy = _on_copies(operator, call, torch.square)
        scatters = name in operators.SCATTERS
        counts = _on_copies(operator, call, torch.ones_like) if scatters else None
        result = operator.call(*args, **kwargs)
        if not result.is_floating_point() or not result.numel():
            return result
        terms = max(_terms(operator, args, result), 1)
        energy = energy / terms if name == "mean" else energy
        size = torch.maximum(energy.abs().sqrt_(), result.abs())
        if counts is not None:
            error = size * (counts - 1).clamp_(min=0).sqrt_() * (precision.fine + precision.partial_sums(0.5))
        else:
            error = size * (precision.chain(terms) + precision.partial_sums(1))
            error += size * precision.truncation if name == "convolution" else precision.drift(result, energy, terms)
        return result.add_(error.nan_to_num_(0.0, 0.0).mul_(self.noise(result)))

    def _function(self, operator: Operator, call: Call) -> Any:
        precision, name = self.precision, operator.name
        # Whatever is not pointwise may hide a sum, as softmax and layer_norm do.
        longest = max((size for tensor in tensors_in(call) for size in tensor.shape), default=1)
        relative = precision.fine if operator.pointwise else precision.chain(longest)

        def operand(tensor: Tensor) -> Tensor:
            if operators.is_attention(name):
                return self.jitter(tensor, relative + precision.truncation + ROUNDING * unit(precision.factors))
            stored = name in operators.ARITHMETIC and self._is_storable(tensor)
            return self.jitter(tensor, relative + (ROUNDING * unit(precision.stored) if stored else 0))

        def spoil(tensor: Tensor) -> None:
            if tensor.is_floating_point() and tensor.numel():
                terms = max(t.numel() for t in tensors_in(call)) // tensor.numel()
                tensor.copy_(
                    self.jitter(tensor, relative if operator.pointwise else precision.chain(max(terms, longest)))
                )
                if name in operators.NEAR_ONE:
                    tensor.add_(self.noise(tensor), alpha=relative)

        args, kwargs = map_operands(operand, operator, call)
        result = operator.call(*args, **kwargs)
        map_tensors(spoil, result)
        return result


class Pushed(Rounded):
    """A run that leans on every close decision. Two of them, with opposite signs, show which ones are open."""

    def __init__(
        self, wide: torch.dtype, narrow: list[Tensor], trace: Trace, precision: Precision, sign: int, ties: bool
    ) -> None:
        accumulator = precision.accumulator
        super().__init__(wide, narrow, trace, Precision(accumulator, accumulator, accumulator, False), 0)
        self._sign, self._ties = sign, ties

    def noise(self, like: Tensor) -> Tensor:
        return super().noise(like).mul_(4 * self._sign)

    def calculate(self, operator: Operator, call: Call) -> Any:
        if operator.pointwise:
            return operator.call(*call[0], **call[1])
        return super().calculate(operator, call)

    def decide(self, operator: Operator, call: Call) -> Any:
        first, *rest = call[0]
        push = 4 * self.precision.fine
        blurred = any(History.BLURRED in self.history(tensor) for tensor in tensors_in(call))
        if operator.name in operators.PICKS | operators.SORTS:
            if (blurred or self._ties) and first.is_floating_point():
                first = self.jitter(first, push)
        elif blurred and first.is_floating_point():
            first = first.mul_(1 + self._sign * push) if "self" in operator.written else first * (1 + self._sign * push)
        return operator.call(first, *rest, **call[1])


def _truncates(operator: Operator, call: Call) -> bool:
    dtype = call[1].get("dtype")
    return operator.name == "_to_copy" and dtype is not None and not dtype.is_floating_point


def _accumulates(operator: Operator, call: Call) -> bool:
    return operator.name == "index_put" and bool(call[0][3:] and call[0][3])


def _is_sharp(operator: Operator, call: Call) -> bool:
    if operator.name in ("mul", "div"):
        return isinstance(call[0][1], int | float) and abs(math.frexp(call[0][1])[0]) == 0.5
    return operator.name in ("add", "sub", "rsub")


def _on_copies(operator: Operator, call: Call, change: Any) -> Tensor:
    """A linear operator's result for changed operands. Of squares it gives the terms' energy, of ones their count."""
    args, kwargs = map_tensors(lambda tensor: change(tensor) if tensor.is_floating_point() else tensor, call)
    result: Tensor = operator.call(*args, **kwargs)
    return result


def _terms(operator: Operator, args: tuple[Any, ...], result: Tensor) -> int:
    if operator.name == "cumsum":
        return int(args[0].shape[args[1]]) if args[0].ndim else 1
    return int(args[1][0].numel() if operator.name == "convolution" else args[0].numel() // result.numel())
