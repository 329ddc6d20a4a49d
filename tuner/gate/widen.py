"""Running a reference in another precision than the one it asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.backends.dispatch import Interceptor, Operator
from tuner.gate.operators import is_attention
from tuner.gate.storage import widened
from tuner.gate.tree import map_tensors, tensors_in

Call = tuple[tuple[Any, ...], dict[str, Any]]


def map_operands(function: Callable[[Tensor], Tensor], operator: Operator, call: Call) -> Call:
    """A call with each floating tensor that it only reads replaced."""

    def replace(name: str, value: Any) -> Any:
        if name in operator.written:
            return value
        return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, value)

    args, kwargs = call
    return tuple(map(replace, operator.parameters, args)), {name: replace(name, v) for name, v in kwargs.items()}


class Widened(Interceptor):
    """No float is narrower than `wide`, even after `.half()` or `.float()`."""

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
        call = tuple(map(self._dtype, args)), {name: self._dtype(value) for name, value in kwargs.items()}
        result = self.compute(operator, map_operands(self._tensor, operator, call))
        return map_tensors(self._tensor, result) if operator.allocates else result

    def compute(self, operator: Operator, call: Call) -> Any:
        return operator.call(*call[0], **call[1])

    def _dtype(self, value: Any) -> Any:
        return widened(value, self.wide) if isinstance(value, torch.dtype) else value

    def _tensor(self, tensor: Tensor) -> Tensor:
        dtype = widened(tensor.dtype, self.wide)
        return tensor if dtype == tensor.dtype else tensor.to(dtype)


class Emulated(Interceptor):
    """An operator that torch lacks for a narrow dtype runs in fp32, and its result is rounded."""

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return operator.call(*args, **kwargs)
        except RuntimeError:
            narrow = [t.dtype for t in tensors_in(args) if widened(t.dtype, torch.float32) != t.dtype]
            # Mixed dtypes are the reference's own mistake.
            if (
                not narrow
                or not operator.allocates
                or len({t.dtype for t in tensors_in(args) if t.is_floating_point()}) > 1
            ):
                raise
        args, kwargs = map_operands(Tensor.float, operator, (args, kwargs))
        return map_tensors(lambda t: t.to(narrow[0]) if t.is_floating_point() else t, operator.call(*args, **kwargs))
