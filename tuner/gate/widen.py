"""Running a reference in its own precision, or in a higher one than it asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.gate.operators import is_attention
from tuner.gate.storage import widened
from tuner.gate.tree import map_tensors, tensors_in

Operands = tuple[tuple[Any, ...], dict[str, Any]]


def map_operands(function: Callable[[Tensor], Tensor], operator: Operator, operands: Operands) -> Operands:
    """The operands with each floating tensor that is only read replaced."""

    def replace(name: str, value: Any) -> Any:
        if name in operator.written:
            return value
        return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, value)

    args, kwargs = operands
    return tuple(map(replace, operator.parameters, args)), {name: replace(name, v) for name, v in kwargs.items()}


def written_by(operator: Operator, operands: Operands) -> list[Tensor]:
    given = dict(zip(operator.parameters, operands[0], strict=False)) | operands[1]
    return tensors_in([given.get(name) for name in operator.written])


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


class Native(Interceptor):
    """Notes what is written to. An operator that torch lacks for a narrow dtype runs in fp32, and is rounded."""

    def __init__(self, watched: set[UntypedStorage]) -> None:
        super().__init__()
        self.written: set[UntypedStorage] = set()
        self._watched = watched

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.written |= self._watched & {tensor.untyped_storage() for tensor in written_by(operator, (args, kwargs))}
        try:
            return operator.call(*args, **kwargs)
        except RuntimeError:
            dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
            # Mixed dtypes are the reference's own mistake.
            if not operator.allocates or len(dtypes) != 1 or (narrow := dtypes.pop()).itemsize > 2:
                raise
        args, kwargs = map_operands(Tensor.float, operator, (args, kwargs))
        return map_tensors(lambda t: t.to(narrow) if t.is_floating_point() else t, operator.call(*args, **kwargs))
