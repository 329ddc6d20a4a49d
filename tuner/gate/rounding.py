"""The reference in high precision, with errors like a correct kernel's put into each operator.

How far such runs land from the truth is how far a right kernel may. That follows cancellation, conditioning and
the scale of each element, whatever the reference computes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.backends.dispatch import Operator
from tuner.gate import operators
from tuner.gate.operators import Operands, map_operands
from tuner.gate.precision import ROUNDING, Precision, split_roundings, unit
from tuner.gate.tree import map_tensors, tensors_in
from tuner.gate.wide import History, Trace, Traced, is_exact

# Noise is uniform between this and twice this in size, which gives it a root mean square of 1.
_LEAST_NOISE = 0.655
_UNDERFLOW = 100.0  # exp of minus this is zero in float32


class Rounded(Traced):
    """A run with random errors."""

    def __init__(self, trace: Trace, precision: Precision, seed: int) -> None:
        super().__init__(trace)
        self.precision, self._seed = precision, seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def noise(self, like: Tensor) -> Tensor:
        """Random signs and sizes. None is near 0, so that a few runs are enough."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._seed)
        values = torch.empty_like(like).uniform_(-_LEAST_NOISE, _LEAST_NOISE, generator=self._generators[like.device])
        return values.add_(values.sign(), alpha=_LEAST_NOISE)

    def jitter(self, tensor: Tensor, relative: float | Tensor) -> Tensor:
        return self.noise(tensor).mul_(relative).add_(1).mul_(tensor)

    def calculate(self, operator: Operator, operands: Operands) -> Any:
        if operator.name in operators.PRODUCTS:
            return self._product(operator, operands)
        if operator.name in operators.SUMS or operator.name in operators.SCATTERS:
            return self._sum(operator, operands)
        if self._trace.tied and is_exact(operator.name, operands) and History.INEXACT not in self.history(operands):
            return super().calculate(operator, operands)  # `x + bias` cancels to exactly zero in any kernel
        return self._function(operator, operands)

    def _factor(self, tensor: Tensor) -> Tensor:
        """A computed value goes into a product or a sum in the inputs' dtype, as P does in attention."""
        history, dtype = self.history(tensor), self.precision.factors
        if History.COMPUTED not in history:
            return tensor
        relative: float | Tensor = ROUNDING * unit(dtype)
        if dtype == torch.float16:  # small values are subnormal there
            relative = (torch.finfo(dtype).tiny / tensor.abs()).clamp_(1, 1024).mul_(relative)
        rounded = self.jitter(tensor, relative)
        self.remember(rounded, history)
        return rounded

    def _product(self, operator: Operator, operands: Operands) -> Any:
        precision, first = self.precision, operators.PRODUCTS[operator.name]
        left, right = operands[0][first : first + 2]
        result = super().calculate(operator, map_operands(self._factor, operator, operands))
        depth, matrix = max(left.shape[-1], 1), right.ndim > 1
        rows = torch.linalg.vector_norm(left, dim=-1, keepdim=matrix) * (abs(operands[1].get("alpha", 1)) / depth**0.5)
        columns = torch.linalg.vector_norm(right, dim=-2 if matrix else -1, keepdim=matrix)
        relative = precision.chain(depth) + precision.tensor_core_error(depth)
        relative += precision.partial_sums(split_roundings(depth))
        # Partial sums are as large as the terms' norm, even where the total cancels.
        size = torch.maximum(rows * columns, result.abs()).clamp_(min=2 * torch.finfo(precision.stored).tiny)
        return self._add_error(result, size.mul_(relative))

    def _sum(self, operator: Operator, operands: Operands) -> Any:
        precision, name = self.precision, operator.name
        squares = _of_changed(operator, operands, torch.square)
        counts = _of_changed(operator, operands, torch.ones_like) if name in operators.SCATTERS else None
        result = super().calculate(operator, map_operands(self._factor, operator, operands))
        if not result.is_floating_point() or not result.numel():
            return result
        terms = max(_count_terms(name, operands[0], result), 1)
        squares = squares / terms if name == "mean" else squares
        size = torch.maximum(squares.abs().sqrt_(), result.abs())
        stored = precision.partial_sums(0.4)
        if counts is not None:
            return self._add_error(result, size * (counts - 1).clamp_(min=0).sqrt_() * (precision.fine + stored))
        if name == "convolution":
            return self._add_error(
                result, size * (precision.chain(terms) + stored + precision.tensor_core_error(terms))
            )
        return self._add_error(
            result, size * (precision.chain(terms) + stored) + precision.drift(result, squares, terms)
        )

    def _add_error(self, result: Tensor, size: Tensor) -> Tensor:
        return result.add_(size.nan_to_num_(0.0, 0.0).mul_(self.noise(result)))

    def _function(self, operator: Operator, operands: Operands) -> Any:
        precision, name, given = self.precision, operator.name, tensors_in(operands)
        # Whatever is not pointwise may hide a sum, as softmax and layer_norm do.
        longest = 0 if operator.pointwise else max((size for tensor in given for size in tensor.shape), default=0)
        relative = precision.chain(longest)
        may_be_narrow = name in operators.ARITHMETIC or name in operators.FROM_RESULT

        def rounded(tensor: Tensor) -> Tensor:
            if operators.is_attention(name):  # noise in Q, K and V stands for the rounding of the scores and of P
                factor = precision.tensor_core_error(0) + ROUNDING * unit(precision.factors)
                return self.jitter(tensor, relative + factor) if any(tensor is t for t in given[:3]) else tensor
            if name in operators.SOFTMAXES and tensor.numel():  # the maximum may be subtracted in the inputs' dtype
                gap = (tensor - tensor.amax(operands[0][1], keepdim=True)).clamp_(min=-_UNDERFLOW)
                return self._add_error(self.jitter(tensor, relative), gap.mul_(precision.partial_sums(1)))
            stored = may_be_narrow and (History.NARROW | History.COMPUTED) in self.history(tensor)
            return self.jitter(tensor, relative + (precision.partial_sums(1) if stored else 0))

        result = super().calculate(operator, map_operands(rounded, operator, operands))
        for tensor in tensors_in(result):
            if tensor.is_floating_point() and tensor.numel():
                terms = max(longest, *(operand.numel() // tensor.numel() for operand in given))
                tensor.mul_(self.noise(tensor).mul_(precision.chain(terms)).add_(1))
                if name in operators.NEAR_ONE:
                    tensor.add_(self.noise(tensor), alpha=relative)
        return result


class Biased(Rounded):
    """A run that biases every close decision one way. Two with opposite signs show which ones could go either way."""

    def __init__(self, trace: Trace, precision: Precision, sign: int, ties: bool) -> None:
        super().__init__(trace, precision.at_best(), seed=0)
        self._sign, self._ties = sign, ties

    def noise(self, like: Tensor) -> Tensor:
        return super().noise(like).mul_(4 * self._sign)

    def calculate(self, operator: Operator, operands: Operands) -> Any:
        if operator.pointwise:
            return Traced.calculate(self, operator, operands)
        return super().calculate(operator, operands)

    def decide(self, operator: Operator, operands: Operands) -> Any:
        (first, *rest), kwargs = operands
        bias, inexact = 4 * self.precision.fine, History.INEXACT in self.history(operands)
        if isinstance(first, Tensor) and first.is_floating_point():
            if operator.name in operators.PICKS:
                if inexact or (self._ties and not self._trace.tied):  # values that underflowed to 0 are tied too
                    first = self.jitter(first, bias).add_(self.noise(first), alpha=1e-30)
            elif inexact or (self._ties and operator.name == "round"):
                first = (first if "self" in operator.written else first.clone()).mul_(1 + self._sign * bias)
        return super().decide(operator, ((first, *rest), kwargs))


def _of_changed(operator: Operator, operands: Operands, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The operator's sum with `change` applied to each term, such as the sum of squares or the count of terms."""
    args, kwargs = map_tensors(lambda tensor: change(tensor) if tensor.is_floating_point() else tensor, operands)
    result: Tensor = operator.call(*args, **kwargs)
    return result


def _count_terms(name: str, args: tuple[Any, ...], result: Tensor) -> int:
    if name == "cumsum":
        return int(args[0].shape[args[1]]) if args[0].ndim else 1
    return int(args[1][0].numel() if name == "convolution" else args[0].numel() // result.numel())
