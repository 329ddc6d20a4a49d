"""A tuned kernel inside `torch.compile`: an opaque operator that looks its config up at run time.

A lookup that Dynamo could trace would make one graph for each config. Importing this module imports Dynamo.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import TunerError
from tuner.runtime.calls import KERNELS, leading_tensor

_SCHEMA_TYPES = {"Tensor": Tensor, "SymInt": int | torch.SymInt, "float": float | torch.SymFloat}


@dataclass(frozen=True)
class _Operand:
    """In a call's arguments or results, the place of one of the operator's arguments."""

    number: int
    kind: str


@dataclass(frozen=True)
class _Output:
    number: int
    place: int  # among the results' tensors, of which some may be changed arguments
    dtype: torch.dtype
    order: tuple[int, ...]  # its dimensions, from the outermost in memory


def call(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any], config: Mapping[str, Any] | None) -> Any:
    kernel, tensor = KERNELS[handle], leading_tensor((*args, *kwargs.values()))
    if type(tensor) in (Tensor, torch.nn.Parameter):  # after a graph break, or in a graph that is run as it is
        untraced = torch.compiler.disable(kernel.__call__)  # type: ignore[no-untyped-call]
        return untraced(*args, **kwargs, config=config)
    operands: list[Any] = []
    form = _map(lambda leaf: _lift(leaf, operands), (args, kwargs, config))
    if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in operands):
        raise RuntimeError(f"{kernel.template.name} has no backward pass; call it under torch.no_grad()")
    operator = _Operator(kernel, form, operands)
    outputs = operator.registered()(*operands)
    return _fill(operator.results, operands, [outputs] if isinstance(outputs, Tensor) else outputs or ())


torch.compiler.allow_in_graph(call)  # type: ignore[no-untyped-call]


class _Operator:
    """One form of call. The reference, run on tensors without data, shows what it returns and changes."""

    def __init__(self, kernel: Any, form: Any, operands: Sequence[Any]) -> None:
        self._kernel, self._form = kernel, form
        with torch.inference_mode(False), torch.no_grad():  # only ordinary tensors count their changes
            probes = _probes(operands)
            returned = self._predict(probes)
        self._changed = [number for number, probe in enumerate(probes) if isinstance(probe, Tensor) and probe._version]
        self._outputs: list[_Output] = []
        places = count()

        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                if leaf is not None:
                    raise TunerError(f"under torch.compile, {kernel.template.name} may return only tensors")
                return None
            place = next(places)
            for number in self._changed:
                if leaf is probes[number]:
                    return _Operand(number, "Tensor")
            self._outputs.append(_Output(len(self._outputs), place, leaf.dtype, tuple(leaf.dim_order())))
            return self._outputs[-1]

        self.results = _map(describe, returned)

    def registered(self) -> Any:
        # Inductor's caches know an operator by its name, so that must follow from all that the operator does.
        identity = repr((self._kernel.handle, self._kernel.template.source, self._form, self._changed, self.results))
        name = f"call_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        if not hasattr(torch.ops.tuner, name):
            parameters = (
                f"{operand.kind}{f'(a{operand.number}!)' * (operand.number in self._changed)} x{operand.number}"
                for operand in _leaves(self._form, _Operand)
            )
            returns = ", ".join(["Tensor"] * len(self._outputs))
            torch.library.define(f"tuner::{name}", f"({', '.join(parameters)}) -> ({returns})")
            torch.library.impl(f"tuner::{name}", "default", self._run)
            torch.library.register_fake(f"tuner::{name}", self._run_without_data)
        return getattr(torch.ops.tuner, name).default

    def _predict(self, operands: Sequence[Any]) -> Any:
        template, (args, kwargs, _) = self._kernel.template, _fill(self._form, operands, ())
        args, kwargs = template.bind(args, kwargs)
        return (template.outputs or template.reference)(*args, **kwargs)

    def _run_without_data(self, *operands: Any) -> Any:
        found = _leaves(self._predict(_probes(operands)), Tensor)
        return _packed(_empty(found[output.place], output) for output in self._outputs)

    def _run(self, *operands: Any) -> Any:
        args, kwargs, config = _fill(self._form, operands, ())
        found = _leaves(self._kernel(*args, **kwargs, config=config), Tensor)
        taken = {value.untyped_storage() for value in operands if isinstance(value, Tensor)}
        outputs = []
        for output in self._outputs:
            if output.place >= len(found) or found[output.place].dtype != output.dtype:
                raise TunerError(
                    f"{self._kernel.template.name} and its reference return different tensors; "
                    "for torch.compile, give the template `outputs=`"
                )
            # The graph was built for fresh tensors with the reference's layout.
            tensor = found[output.place]
            if tensor.untyped_storage() in taken or not tensor.permute(output.order).is_contiguous():
                tensor = _empty(tensor, output).copy_(tensor)
            taken.add(tensor.untyped_storage())
            outputs.append(tensor)
        return _packed(outputs)


def _probes(operands: Sequence[Any]) -> list[Any]:
    """Stand-ins that the reference may change."""
    return [torch.empty_like(value) if isinstance(value, Tensor) else value for value in operands]


def _empty(like: Tensor, output: _Output) -> Tensor:
    return torch.empty_permuted(like.shape, output.order, dtype=output.dtype, device=like.device)


def _packed(outputs: Any) -> Any:
    outputs = tuple(outputs)
    return outputs[0] if len(outputs) == 1 else outputs or None


def _lift(leaf: Any, operands: list[Any]) -> Any:
    """Tensors and numbers become the operator's arguments. All else is part of the operator."""
    if isinstance(leaf, bool | torch.SymBool):
        return bool(leaf)
    for kind, types in _SCHEMA_TYPES.items():
        if isinstance(leaf, types):
            operands.append(leaf)
            return _Operand(len(operands) - 1, kind)
    return leaf


def _fill(form: Any, operands: Sequence[Any], outputs: Sequence[Tensor]) -> Any:
    sources = {_Operand: operands, _Output: outputs}
    return _map(lambda leaf: sources[type(leaf)][leaf.number] if type(leaf) in sources else leaf, form)


def _leaves(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    _map(found.append, value)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map(function, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return tuple(items) if isinstance(value, tuple) else items
    return function(value)
