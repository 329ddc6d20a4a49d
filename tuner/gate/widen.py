"""Running a reference in its own precision, or in a higher one than it asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.gate.operators import UNINITIALISED, is_attention
from tuner.gate.storage import flat, has_memory, widened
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


class Initialised(Interceptor):
    """Fills what torch leaves uninitialised with zeros or, if `marked`, with NaN (ones for integers)."""

    def __init__(self, marked: bool = False) -> None:
        super().__init__()
        self.filled = False
        self._marked = marked

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        resizes = operator.name in ("resize", "resize_as")
        kept = args[0].untyped_storage().nbytes() if resizes else 0
        result = operator.call(*args, **kwargs)
        if (resizes or operator.name in UNINITIALISED) and has_memory(result):
            self.filled = True
            mark = torch.nan if result.is_floating_point() or result.is_complex() else 1
            flat(result.untyped_storage(), result.dtype)[kept // result.itemsize :].fill_(mark if self._marked else 0)
        return result


class Native(Initialised):
    """Notes what runs and what is written to. An operator that torch lacks for a narrow dtype runs in fp32."""

    def __init__(self, watched: set[UntypedStorage], marked: bool = False) -> None:
        super().__init__(marked)
        self.operators: set[str] = set()
        self.written: set[UntypedStorage] = set()
        self._watched = watched

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operators.add(operator.name)
        self.written |= self._watched & {tensor.untyped_storage() for tensor in written_by(operator, (args, kwargs))}
        try:
            return super().run(operator, args, kwargs)
        except RuntimeError:
            dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
            # Mixed dtypes are the reference's own mistake.
            if not operator.allocates or len(dtypes) != 1 or (narrow := dtypes.pop()).itemsize > 2:
                raise
        args, kwargs = map_operands(Tensor.float, operator, (args, kwargs))
        return map_tensors(lambda t: t.to(narrow) if t.is_floating_point() else t, operator.call(*args, **kwargs))
