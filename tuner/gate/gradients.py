"""A template's forward and backward pass as one call that returns gradients, so that the gate can judge those.

That call takes the template's arguments and a random gradient for each result. Its reference is autograd of the
template's reference.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import TunerError
from tuner.core.task import Shape
from tuner.core.template import Arguments, Function, Template
from tuner.gate.case import Call, Case, compare_failure, wants_arguments
from tuner.gate.reference import OUTPUT, Reference, labelled
from tuner.gate.storage import bits
from tuner.gate.tree import leaves, map_tensors, tensors_in
from tuner.gate.variation import RESULT_GRADIENTS
from tuner.runtime.autograd import call_with_backward

Limit = Callable[[], AbstractContextManager[Any]]
Tensors = dict[str, Tensor]
_ROW_PADDING = 3
_GRADIENT_LABEL = re.compile(rf"""{OUTPUT}\[(['"])(.+?)\1\]""")  # the call returns gradients by their arguments' labels


class BackwardPass:
    """Runs `forward` with the template's backward pass, each run of which lies inside `limit()`."""

    def __init__(self, template: Template, forward: Call, limit: Limit = nullcontext) -> None:
        self._template, self._forward, self._limit = template, forward, limit
        self._omitted: set[str] = set()  # the arguments that got None in the last run
        self._results: dict[str, torch.dtype] = {}

    def probe(self, case: Case) -> bool:
        """Runs it on a case of the template itself, to learn which results take a gradient, and in which dtypes.

        False if no argument can have a gradient, as when all are integers.
        """
        if case.changed:
            raise TunerError(f"{self._template.name} changes {case.changed[0]}, so it cannot have a backward pass")
        if not _tracked(self._template, case.arguments)[1]:
            return False
        case.check(self._probe)
        if not self._results:
            raise TunerError(f"no result of {self._template.name} is differentiable")
        return True

    def _probe(self, *args: Any, **kwargs: Any) -> Any:
        arguments, inputs = _tracked(self._template, (args, kwargs))
        with _autograd():
            returned = call_with_backward(self._template, self._forward, arguments)
            results = _differentiable(returned)
            self._results = {label: result.dtype for label, result in results.items()}
            zeros = {label: torch.zeros_like(result) for label, result in results.items()}
            usual = self._backward(results, inputs, zeros)
            for label in _saved_statistics(results, inputs):
                found = self._backward(results, inputs, zeros | {label: torch.randn_like(results[label])})
                if all(torch.equal(bits(found[name]), bits(usual[name])) for name in inputs):
                    del self._results[label]  # the backward ignores its gradient
        return map_tensors(Tensor.detach, returned)

    def template(self) -> Template:
        """The template of the call, with the built-in allowance. Call `probe` first."""
        own = {each.name: getattr(self._template, each.name) for each in fields(Template)}
        own |= {"reference": partial(_reference_gradients, self._template), "compare": None, "backward": None}
        return _GradientTemplate(**own, forward=self._template, results=self._results)

    def with_own_compare(self) -> Template | None:
        """The same with the template's `compare` for each gradient, if that takes no more than two tensors."""
        compare = self._template.compare
        if compare is None or wants_arguments(compare) or list(self._results) != [OUTPUT]:
            return None
        return replace(self.template(), compare=partial(_compare_each, compare))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensors:
        given = kwargs.pop(RESULT_GRADIENTS)
        return self._gradients((args, kwargs), given)

    def one_at_a_time(self, *args: Any, **kwargs: Any) -> Tensors:
        """The same gradients, each from a call in which only its argument requires one."""
        given, found = kwargs.pop(RESULT_GRADIENTS), Tensors()
        for label in _tracked(self._template, (args, kwargs))[1]:
            found |= self._gradients((args, kwargs), given, only=[label])
        return found

    def strided(self, *args: Any, **kwargs: Any) -> Tensors:
        """The same gradients, with those of the results transposed and with gaps. Autograd promises no layout."""
        given = map_tensors(_with_other_strides, kwargs.pop(RESULT_GRADIENTS))
        return self._gradients((args, kwargs), given)

    def _gradients(self, arguments: Arguments, given: Tensors, only: Collection[str] = ()) -> Tensors:
        arguments, inputs = _tracked(self._template, arguments, only)
        with _autograd():
            results = _differentiable(call_with_backward(self._template, self._forward, arguments))
            return self._backward(results, inputs, given)

    def _backward(self, results: Tensors, inputs: Tensors, given: Tensors) -> Tensors:
        with self._limit():
            found = _grad(results, inputs, given)
            if any(tensor.is_cuda for tensor in inputs.values()):
                torch.cuda.synchronize()
        self._omitted = inputs.keys() - found.keys()
        return _or_zeros(found, inputs)

    def reworded(self, reason: str) -> str:
        """A reason of the gate's, with `x.grad` for the gradient of x, and with advice."""
        for label in self._results:
            reason = reason.replace(f"{RESULT_GRADIENTS}[{label!r}]", f"{label}.grad")
        omitted = [label for label in self._omitted if f"{OUTPUT}[{label!r}]" in reason]
        reason = _GRADIENT_LABEL.sub(r"\2.grad", reason)
        if omitted:
            reason += f" (the backward gave None; if {omitted[0]} needs no gradient, detach it in the reference)"
        return reason


@dataclass(frozen=True, kw_only=True)
class _GradientTemplate(Template):
    forward: Template
    results: Mapping[str, torch.dtype]  # those that the kernel takes a gradient for
    lay_out: Callable[[Tensor], Tensor] = Tensor.contiguous  # is applied to each of their random gradients

    @cached_property
    def signature(self) -> inspect.Signature:
        added = inspect.Parameter(RESULT_GRADIENTS, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*self.forward.signature.parameters.values(), added], key=lambda each: each.kind)
        return self.forward.signature.replace(parameters=parameters)

    def make_inputs(self, shape: Shape, dtype: Any, device: Any) -> Arguments:
        args, kwargs = self.forward.make_inputs(shape, dtype, device)
        with torch.enable_grad():
            tracked = _tracked(self.forward, (args, kwargs))[0]
            results = _differentiable(Reference(self.forward, tracked, dtype, device).returned)
        given = {
            label: self.lay_out(torch.randn(results[label].shape, dtype=kind, device=results[label].device))
            for label, kind in self.results.items()
            if label in results
        }
        if not given:
            raise TunerError(f"autograd cannot differentiate the reference of {self.name}; write it in torch operators")
        return args, {**kwargs, RESULT_GRADIENTS: given}

    def shape_of(self, arguments: Arguments) -> Shape:
        args, kwargs = arguments
        return self.forward.shape_of((args, {k: value for k, value in kwargs.items() if k != RESULT_GRADIENTS}))


def with_other_layouts(template: Template) -> dict[str, Template]:
    """A template of a `BackwardPass` with each further layout of the results' gradients, under its description.

    `torch.cat` gives padded rows and a sum gives an expanded gradient. That has other values, so it needs its own case.
    """
    assert isinstance(template, _GradientTemplate)
    layouts: dict[str, Callable[[Tensor], Tensor]] = {
        "whose rows are padded": _with_padded_rows,
        "that is expanded from one row": partial(_expanded, kept=1),
        "that is expanded from one number": partial(_expanded, kept=0),
    }
    return {f"with a gradient of the result {k}": replace(template, lay_out=each) for k, each in layouts.items()}


def _reference_gradients(template: Template, /, *args: Any, **kwargs: Any) -> Tensors:
    given = kwargs.pop(RESULT_GRADIENTS)
    (args, kwargs), inputs = _tracked(template, (args, kwargs))
    with _autograd():
        return _or_zeros(_grad(_differentiable(template.reference(*args, **kwargs)), inputs, given), inputs)


def _compare_each(compare: Function, got: Tensors, expected: Tensors) -> str | None:
    reasons = ((label, compare_failure(compare, got[label], right, {})) for label, right in expected.items())
    return next((f"{label}.grad: {reason}" for label, reason in reasons if reason), None)


@contextmanager
def _autograd() -> Iterator[None]:
    """The backward pass stays in this thread, where the gate watches the operators and the card is current."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


def _tracked(template: Template, arguments: Arguments, only: Collection[str] = ()) -> tuple[Arguments, Tensors]:
    """Detached arguments, and those of them that now require a gradient.

    Those are the positional ones for which `inputs` asked for a gradient or, if it asked for none, all that can.
    """
    positional = {id(tensor) for tensor in tensors_in(arguments[0])}
    tensors = labelled(template, arguments).items()
    floats = {k: t for k, t in tensors if id(t) in positional and t.is_floating_point() and t.itemsize > 1}
    wanted = only or [label for label, tensor in floats.items() if tensor.requires_grad] or floats
    detached = map_tensors(Tensor.detach, arguments)
    return detached, {k: t.requires_grad_() for k, t in labelled(template, detached).items() if k in wanted}


def _differentiable(returned: Any) -> Tensors:
    return {label: leaf for label, leaf in leaves(returned, OUTPUT) if isinstance(leaf, Tensor) and leaf.requires_grad}


def _grad(results: Tensors, inputs: Tensors, given: Tensors) -> Tensors:
    outputs = [results[label] for label in given]
    found = torch.autograd.grad(outputs, [*inputs.values()], [*given.values()], retain_graph=True, allow_unused=True)
    return {label: gradient for label, gradient in zip(inputs, found, strict=True) if gradient is not None}


def _or_zeros(gradients: Tensors, inputs: Tensors) -> Tensors:
    """To autograd, None is a gradient of zero."""
    return {k: gradients[k].to_dense() if k in gradients else torch.zeros_like(t) for k, t in inputs.items()}


def _saved_statistics(results: Tensors, inputs: Tensors) -> list[str]:
    """Those of the later results that `setup_context` keeps, and that are smaller than an input, as a row's mean is."""
    labels, largest = list(results)[1:], max((tensor.numel() for tensor in inputs.values()), default=0)
    if not labels:
        return []
    context: Any = results[labels[0]].grad_fn
    saved = tensors_in([context.saved_tensors, vars(context)])
    return [k for k in labels if results[k].numel() < largest and any(map(results[k].is_set_to, saved))]


def _with_padded_rows(tensor: Tensor) -> Tensor:
    if not tensor.ndim:
        return tensor
    *leading, width = tensor.shape
    return tensor.new_zeros((*leading, width + _ROW_PADDING))[..., :width].copy_(tensor)


def _expanded(tensor: Tensor, kept: int) -> Tensor:
    """Its first values, with a stride of 0 in all but the last `kept` dimensions."""
    return tensor[(slice(1),) * (tensor.ndim - kept)].clone().expand(tensor.shape)


def _with_other_strides(tensor: Tensor) -> Tensor:
    transposed = tensor.new_empty((*reversed(tensor.shape), 2))[..., 0]
    return transposed.permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor)
