"""A template in training: its backward pass in autograd, its casts under autocast, and noticing a lost gradient."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tuner.core.errors import TunerError
from tuner.core.template import Arguments, Backward, Function, Template
from tuner.runtime.forms import Slot, filled, leaves_of, map_leaves, slotted

_SETUP_PARAMETERS = ("ctx", "inputs", "keyword_only_inputs", "output")
_CAST = (torch.float16, torch.bfloat16, torch.float32)


def backward_of(template: Template, backward: Function, setup_context: Function | None, in_search: bool) -> Backward:
    """Checks what `register_autograd` was given."""
    for role, given in {"backward": backward, "setup_context": setup_context or backward}.items():
        if not callable(given):
            raise TunerError(f"the {role} of {template.name} must be a function, not {given!r:.60}")
    if setup_context is None:
        return Backward(backward, None, {}, in_search)
    parameters = inspect.signature(setup_context).parameters
    names = [name for name, each in parameters.items() if each.default is each.empty or name in _SETUP_PARAMETERS]
    if len(names) not in (3, 4):
        raise TunerError(
            f"the setup_context of {template.name} must take (ctx, inputs, output), "
            "or (ctx, inputs, keyword_only_inputs, output)"
        )
    roles = [role for role in _SETUP_PARAMETERS if len(names) == 4 or role != "keyword_only_inputs"]
    by_role = dict(zip(names if {*names} == {*roles} else roles, names, strict=True))
    return Backward(backward, setup_context, by_role, in_search)


class Formula:
    """A template's backward pass for one form of call, on flat lists: an item for each slot."""

    def __init__(self, template: Template, arguments: Arguments, results: Any) -> None:
        """`arguments` is the form of the bound arguments."""
        self._template, self._arguments, self._results = template, arguments, results

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        registered = self._template.backward
        if registered is None or registered.setup_context is None:
            return
        args, kwargs = filled(self._arguments, inputs)
        results = filled(self._results, [output] if isinstance(output, Tensor) else output)
        offered = dict(zip(_SETUP_PARAMETERS, (ctx, args, kwargs, results), strict=True))
        named = {name: offered[role] for role, name in registered.setup_parameters.items()}
        self._with_needs_by_argument(ctx, partial(registered.setup_context, **named))

    def backward(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        template = self._template
        if template.backward is None:
            raise RuntimeError(f"{template.name} has no backward pass; give it one with register_autograd")
        given = map_leaves(lambda leaf: gradients[leaf.number] if type(leaf) is Slot else None, self._results)
        call = partial(template.backward.function, ctx, *(given if isinstance(given, tuple) else [given]))
        try:
            returned = self._with_needs_by_argument(ctx, call)
        except RuntimeError as error:
            cause = str(error).partition(";")[0]
            if not (torch.is_grad_enabled() and cause.endswith("has no backward pass")):
                raise
            raise RuntimeError(f"{template.name} has no second derivative for create_graph=True: {cause}") from error
        found = dict(self._matched(returned if isinstance(returned, tuple) else (returned,)))
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))

    def _with_needs_by_argument(self, ctx: Any, call: Callable[[], Any]) -> Any:
        """During the call, `ctx.needs_input_grad` has an item for each of the host function's positional arguments."""
        by_slot = ctx.needs_input_grad

        def needs(form: Any) -> Any:
            if type(form) is Slot:
                return by_slot[form.number]
            return _holds_slots(form) and map_leaves(needs, form)

        ctx.needs_input_grad = tuple(map(needs, self._arguments[0]))
        try:
            return call()
        finally:
            ctx.needs_input_grad = by_slot

    def _matched(self, returned: tuple[Any, ...]) -> Iterator[tuple[int, Tensor]]:
        """Each gradient with its slot's number. Trailing arguments that are left at their defaults need none."""
        forms, name = self._arguments[0], self._template.name
        omitted = [
            each.default for each in islice(self._template.signature.parameters.values(), len(returned), len(forms))
        ]
        if inspect.Parameter.empty in omitted or any(extra is not None for extra in returned[len(forms) :]):
            raise RuntimeError(
                f"the backward of {name} returned {len(returned)} gradient(s) for {len(forms)} positional "
                "argument(s); return one for each, and None where there is none"
            )
        for position, (form, gradient) in enumerate(zip(forms, returned, strict=False)):
            if gradient is None:
                continue
            if type(form) is Slot and isinstance(gradient, Tensor):
                yield form.number, gradient
                continue
            slots, found = leaves_of(form, object), leaves_of(gradient, object)
            pairs = [(slot, each) for slot, each in zip(slots, found, strict=False) if each is not None]
            if len(slots) != len(found) or any(type(slot) is not Slot for slot, _ in pairs):
                raise RuntimeError(
                    f"the backward of {name} returned a gradient for argument {position} that does not match it: "
                    "a tensor gets a tensor, a list gets a list of its length, and all else gets None"
                )
            yield from ((slot.number, each) for slot, each in pairs)


def _holds_slots(form: Any) -> bool:
    return isinstance(form, (tuple, list, dict)) and bool(leaves_of(form, Slot))


class TunedKernel(torch.autograd.Function):
    """Its name shows in a result's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return run(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.tuner_formula.backward(ctx, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("a template has no forward-mode derivative")


def call_with_backward(template: Template, forward: Function, arguments: Arguments) -> Any:
    """Calls `forward` with these bound arguments, and gives its results the template's backward pass."""
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(f"{template.name} cannot run under the transforms of torch.func; use torch.autograd.grad")
    refuse_keyword_gradients(template, arguments[1])
    inputs: list[Any] = [None]  # the place of `run`, so that slots count as autograd does
    form, results = slotted(arguments, inputs), None

    def run(ctx: Any) -> tuple[Tensor, ...]:
        nonlocal results
        outputs: list[Tensor] = []
        results = slotted(forward(*arguments[0], **arguments[1]), outputs)
        outputs = [_without_base(output, inputs[1:] + outputs) for output in outputs]
        if not outputs:
            raise RuntimeError(f"{template.name} has a backward pass, so it must return tensors, not {results!r:.60}")
        ctx.tuner_formula = Formula(template, form, results)
        ctx.tuner_formula.setup_context(ctx, inputs, outputs)
        return tuple(outputs)

    outputs = TunedKernel.apply(run, *inputs[1:])
    return filled(results, outputs)


def _without_base(output: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Autograd forbids changing a view in place if a custom function made it. One of its own buffers is safe."""
    if output._base is None:
        return output
    storage = output.untyped_storage()
    is_shared = any(not each.is_sparse and each.untyped_storage() is storage for each in tensors if each is not output)
    return output if is_shared else output.detach()


@dataclass(frozen=True)
class Autocast:
    """What `register_autocast` was given."""

    device_type: str
    dtype: torch.dtype | Function | None

    def __post_init__(self) -> None:
        if self.device_type not in ("cuda", "cpu"):
            raise TunerError(f'the device type for autocast is "cuda" or "cpu", not {self.device_type!r:.60}')
        if not (self.dtype in (None, *_CAST) or callable(self.dtype)):
            raise TunerError(f"autocast casts to torch.float16, bfloat16 or float32, not to {self.dtype!r:.60}")

    def cast(self, template: Template, arguments: Arguments) -> Arguments | None:
        """The arguments of a call under autocast, or None if they are to stay as they are."""
        dtype: Any = self.dtype or torch.get_autocast_dtype(self.device_type)
        if callable(dtype):
            args, kwargs = template.bind(*arguments)
            if (dtype := dtype(*args, **kwargs)) is None:
                return None

        def cast(leaf: Any) -> Any:
            is_eligible = isinstance(leaf, Tensor) and leaf.dtype is not dtype and leaf.dtype in _CAST
            return leaf.to(dtype) if is_eligible and leaf.device.type == self.device_type else leaf

        return map_leaves(cast, arguments[0]), map_leaves(cast, arguments[1])


def refuse_keyword_gradients(template: Template, kwargs: dict[str, Any]) -> None:
    for name, value in kwargs.items():
        if value is not None and any(tensor.requires_grad for tensor in leaves_of(value)):
            raise RuntimeError(
                f"{name} requires a gradient, but a backward pass gives those only to positional arguments; "
                f"detach it, or make it a positional parameter of {template.name}"
            )


def loses_gradient(arguments: Any, returned: Any) -> bool:
    """Whether an argument requires a gradient that cannot reach it from the results.

    A call with no results of its own works in place, which autograd does not see. Integer results need no gradient.
    """
    given = leaves_of(arguments)
    own = [result for result in leaves_of(returned) if not any(result is tensor for tensor in given)]
    if own and not any(result.is_floating_point() or result.is_complex() for result in own):
        return False
    if not own and returned is not None and not leaves_of(returned):  # a number, or an object that may hold tensors
        return False
    wanted = {get_gradient_edge(tensor).node for tensor in given if tensor.requires_grad}
    seen, waiting = set[Any](), [result.grad_fn for result in own]
    while waiting and not wanted <= seen:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += () if node in wanted else (following for following, _ in node.next_functions)
    return not wanted <= seen
