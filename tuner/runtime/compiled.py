"""A tuned kernel inside `torch.compile` or `torch.export`: an opaque operator that looks its config up at run time.

A lookup that Dynamo could trace would make one graph for each config. Importing this module imports Dynamo.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from tuner.core.errors import TunerError
from tuner.runtime.autograd import Formula, refuse_keyword_gradients
from tuner.runtime.calls import KERNELS, leading_tensor
from tuner.runtime.forms import Slot, filled, leaves_of, map_leaves, slotted

# Tensors and numbers become the operator's arguments. All else is part of the operator.
_SCHEMA_TYPES = {"Tensor": Tensor, "SymInt": int | torch.SymInt, "float": float | torch.SymFloat}


@dataclass(frozen=True)
class _Output:
    place: int  # among the results' tensors, of which some may be changed arguments
    dtype: torch.dtype
    order: tuple[int, ...]  # its dimensions, from the outermost in memory


def call(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any], config: Mapping[str, Any] | None) -> Any:
    kernel, tensor = KERNELS[handle], leading_tensor((*args, *kwargs.values()))
    if type(tensor) in (Tensor, torch.nn.Parameter):  # after a graph break, or in a graph that is run as it is
        untraced = torch.compiler.disable(kernel.__call__)  # type: ignore[no-untyped-call]
        return untraced(*args, **kwargs, config=config)
    for device_type, autocast in kernel.autocast.items():
        if torch.is_autocast_enabled(device_type):
            args, kwargs = autocast.cast(kernel.template, (args, kwargs)) or (args, kwargs)
    operands: list[Any] = []
    form = map_leaves(lambda leaf: _lift(leaf, operands), (args, kwargs, config))
    operator, template = _Operator(kernel, form, operands), kernel.template
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves_of(operands)):
        if template.backward is not None:
            refuse_keyword_gradients(template, template.bind(args, kwargs)[1])
            if operator.changed:
                raise RuntimeError(f"{template.name} changes its arguments, so it cannot have a backward pass")
        elif not torch.compiler.is_exporting():  # an exported program raises only if it is asked for the gradient
            raise RuntimeError(f"{template.name} has no backward pass; call it under torch.no_grad()")
    outputs = leaves_of(operator.registered()(*operands))
    return filled(operator.results, [*outputs, *operands[::-1]])


torch.compiler.allow_in_graph(call)  # type: ignore[no-untyped-call]


class _Operator:
    """One form of call. The reference, run on tensors without data, shows what it returns and changes.

    In the form of the `results`, slots count the outputs from 0, and the operands that are returned from -1 down.
    """

    def __init__(self, kernel: Any, form: Any, operands: Sequence[Any]) -> None:
        self._kernel, self._form = kernel, form
        self._kinds = [next(k for k, types in _SCHEMA_TYPES.items() if isinstance(each, types)) for each in operands]
        self._outputs: list[_Output] = []
        places = count()

        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                if leaf is not None:
                    raise TunerError(f"under torch.compile, {kernel.template.name} may return only tensors")
                return None
            place = next(places)
            for number in self.changed:
                if leaf is probes[number]:
                    return Slot(-1 - number)
            self._outputs.append(_Output(place, leaf.dtype, tuple(leaf.dim_order())))
            return Slot(len(self._outputs) - 1)

        with _outside_the_graph():
            probes, returned = self._predict(operands)
            self.changed = [number for number, each in enumerate(probes) if isinstance(each, Tensor) and each._version]
            self.results = map_leaves(describe, returned)

    def registered(self) -> Any:
        # Inductor's caches know an operator by its name, so that must follow from all that the operator does.
        kernel = self._kernel
        traits = (kernel.handle, kernel.template.source, self._form, self._kinds, self.changed, self._outputs)
        name = f"call_{hashlib.sha256(repr((traits, self.results)).encode()).hexdigest()[:16]}"
        if not hasattr(torch.ops.tuner, name):
            self._define(f"tuner::{name}")
        return getattr(torch.ops.tuner, name).default

    def _define(self, name: str) -> None:
        parameters = (f"{kind}{f'(a{n}!)' * (n in self.changed)} x{n}" for n, kind in enumerate(self._kinds))
        torch.library.define(name, f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(self._outputs))})")
        torch.library.impl(name, "default", self._run)
        torch.library.register_fake(name, self._run_without_data)
        if self._outputs and not self.changed:
            template = self._kernel.template
            formula = Formula(template, template.bind(*self._form[:2]), self.results)
            torch.library.register_autograd(name, formula.backward, setup_context=formula.setup_context)

    def _predict(self, operands: Sequence[Any]) -> tuple[list[Any], Any]:
        """Stand-ins for the operands, which the reference may have changed, and what it returns."""
        template = self._kernel.template
        # Only ordinary tensors count their changes. Leaving inference mode also lets the reference use autograd,
        # which has to stay in this thread: a card's own autograd thread cannot handle tensors without data.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            _without_autocast(operands),
        ):
            probes = [torch.empty_like(value) if isinstance(value, Tensor) else value for value in operands]
            args, kwargs = template.bind(*filled(self._form[:2], probes))
            return probes, (template.outputs or template.reference)(*args, **kwargs)

    def _run_without_data(self, *operands: Any) -> Any:
        found = leaves_of(self._predict(operands)[1])
        return _packed(_empty(found[output.place], output) for output in self._outputs)

    def _run(self, *operands: Any) -> Any:
        args, kwargs, config = filled(self._form, operands)
        with torch.no_grad():
            found = leaves_of(self._kernel(*args, **kwargs, config=config))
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


@contextmanager
def _outside_the_graph() -> Iterator[None]:
    """Neither the operators that run meanwhile are recorded, nor the switches of autograd and autocast."""
    with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing():
        yield


def _without_autocast(operands: Sequence[Any]) -> AbstractContextManager[Any]:
    """Autocast would change the dtypes that the reference returns, but not those of a kernel."""
    device = leading_tensor(operands).device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def _empty(like: Tensor, output: _Output) -> Tensor:
    return torch.empty_permuted(like.shape, output.order, dtype=output.dtype, device=like.device)


def _packed(outputs: Any) -> Any:
    outputs = tuple(outputs)
    return outputs[0] if len(outputs) == 1 else outputs or None


def _lift(leaf: Any, operands: list[Any]) -> Any:
    if isinstance(leaf, bool | torch.SymBool):
        return bool(leaf)
    return slotted(leaf, operands, tuple(_SCHEMA_TYPES.values()))
