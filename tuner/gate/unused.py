"""Finding the input elements that the reference never uses, such as stale slots of a cache, and filling them.

The reference's operators are recorded, and "this element is used" is followed back through them from the results.
An element that is only multiplied by zero is used. So is one that is dropped because of a float's value, as by ReLU.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Operator
from tuner.core.errors import TunerError
from tuner.gate import operators
from tuner.gate.operators import Operands, accumulates, written_by
from tuner.gate.reference import Native, Reference, argument_label, collect, labelled
from tuner.gate.storage import Copies, bits, flat, has_memory, unexpanded
from tuner.gate.tree import map_tensors, tensors_in
from tuner.gate.variation import variable_arguments


def with_unused_filled(clean: Reference, value: float, derived: Collection[UntypedStorage]) -> Reference:
    """The reference on the same inputs with `value` in each unused element. Raises `TunerError` if there is none."""
    arguments = Copies().of(clean.arguments)
    inputs, filled = labelled(clean.template, arguments), False
    for label, unused in _find_unused(clean).items():
        # A kernel may read a saved mean where the reference computes it again from the data, or the other way round.
        if clean.inputs[label].untyped_storage() in derived or (derived and unused.all()):
            continue
        data = flat(inputs[label].untyped_storage(), inputs[label].dtype)
        # Zeros, infinities and constants are padding that `inputs` made on purpose, and a kernel may rely on it.
        values = data.float() if data.itemsize == 1 else data
        unused &= values.isfinite() & (values != 0)
        found = values[unused]
        if len(found) == 1 or (len(found) and found.min() < found.max()):
            fill = torch.tensor(min(value, torch.finfo(data.dtype).max), device="cpu").to(data.dtype)
            bits(data).masked_fill_(unused, int(bits(fill)))
            filled = True
    if filled and _agrees(varied := Reference(clean.template, arguments, clean.dtype, clean.device), clean):
        return varied
    raise TunerError("the reference uses all of its inputs")


def _find_unused(clean: Reference) -> dict[str, Tensor]:
    """For each storage of floats that may be varied, the label of an argument in it and a mask of its elements."""
    arguments = Copies().of(clean.arguments)
    inputs = labelled(clean.template, arguments)
    variable = {id(tensor) for tensor in tensors_in(variable_arguments(clean.template, arguments))}
    floats = {label: tensor for label, tensor in inputs.items() if tensor.is_floating_point()}
    fixed = {t.untyped_storage() for label, t in inputs.items() if label not in floats or id(t) not in variable}
    changed = {inputs[label].untyped_storage() for label in clean.changed}
    tape = _Tape(list(floats.values()), changed)
    try:
        results = tensors_in(collect(clean.call(arguments, tape), {}, clean.dtype))
        tape.follow_back([tensor for tensor in results if tensor.untyped_storage() not in changed])
    except RuntimeError:  # such as a view of the data in a dtype of another size
        return {}
    labels = {tensor.untyped_storage(): label for label, tensor in floats.items()}
    return {
        label: ~tape.used[storage]
        for storage, label in labels.items()
        if storage not in fixed and not tape.used[storage].all()
    }


def _agrees(varied: Reference, clean: Reference) -> bool:
    """Whether the results stayed the same. They do not if data went around the operators, as through numpy."""
    arguments = {argument_label(label): label for label in clean.changed}
    changed = {tensor.untyped_storage() for tensor in clean.changed.values()}
    for label, was in clean.tensors.items():
        now = varied.tensors.get(label)
        if now is None or now.shape != was.shape:
            return False
        same = bits(now) == bits(was)
        if (name := arguments.get(label)) and was.shape == clean.inputs[name].shape:  # what is left alone stays filled
            same |= (bits(was) == bits(clean.inputs[name])) & (bits(now) == bits(varied.inputs[name]))
        elif was.untyped_storage() in changed:
            continue
        if was.is_floating_point():  # atomics may add in another order
            now, was = now.float(), was.float()
            same |= torch.isclose(now, was, 0.03, 0.03 * float(was.abs().nan_to_num_(0.0, 0.0).mean().nan_to_num_()))
        if not same.all():
            return False
    return True


@dataclass(frozen=True)
class _Step:
    """One operator's call. Each tensor that comes from the inputs' floats is replaced by its mask of used elements."""

    operator: Operator
    operands: Operands
    sources: list[Tensor]
    results: list[Tensor]
    by_value: bool  # what it selects depends on the inputs' floats
    updates_input: bool


class _Tape(Native):
    def __init__(self, inputs: list[Tensor], changed: set[UntypedStorage]) -> None:
        super().__init__(set())
        self.used: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._steps: list[_Step] = []
        self._changed = changed
        for tensor in inputs:
            self._mask(tensor)

    @torch.inference_mode(False)  # the masks are written to after the reference has returned
    def _mask(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        count = storage.nbytes() // tensor.itemsize
        if storage not in self.used:
            self.used[storage] = torch.zeros(count, dtype=torch.bool, device=tensor.device)
        return self.used[storage].view(count).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, written = operator.name, written_by(operator, (args, kwargs))
        data = [t for t in tensors_in((args, kwargs)) if has_memory(t) and t.untyped_storage() in self.used]
        reads = (operator.allocates or written) and not (name.endswith("_like") or name.startswith("new_"))
        if not data or not reads or operator.custom:  # the operators inside a custom op are recorded
            return super().run(operator, args, kwargs)
        masks = {id(tensor): self._mask(tensor) for tensor in data}
        with torch.inference_mode(False):
            operands = map_tensors(lambda t: masks[id(t)] if id(t) in masks else t.detach().clone(), (args, kwargs))
        result = super().run(operator, args, kwargs)
        results = [self._mask(tensor) for tensor in tensors_in(result)]
        by_value = name in operators.PICKS | operators.STEPS or not all(map(Tensor.is_floating_point, data))
        updates = any(tensor.untyped_storage() in self._changed for tensor in written)
        self._steps.append(_Step(operator, operands, list(masks.values()), results, by_value, updates))
        return result

    def follow_back(self, results: list[Tensor]) -> None:
        for tensor in filter(has_memory, results):
            _mark(self._mask(tensor))
        while self._steps:
            step = self._steps.pop()
            wanted = [mask.clone() for mask in step.results]
            for mask in step.results if step.operator.written else ():
                unexpanded(mask).fill_(False)
            for mask, used in zip(step.sources, _used_by(step, wanted), strict=True):
                _mark(mask, used)


def _used_by(step: _Step, wanted: list[Tensor]) -> list[Tensor | bool]:
    """Which elements of each source go into the `wanted` elements of the results."""
    name, everything = step.operator.name, list[Tensor | bool]([True] * len(step.sources))
    if step.updates_input:  # all that is written is a result, but the elements that are left alone are not used
        if name not in operators.OVERWRITES or accumulates(name, step.operands):
            return everything
        used = zip(step.sources, _by_gradient(step, wanted), strict=True)
        return [each if mask is step.operands[0][0] else True for mask, each in used]
    if wanted and not any(mask.any() for mask in wanted):
        return [False] * len(step.sources)
    selects = name in operators.SELECTS and not step.by_value
    if not selects and all(mask.all() for mask in wanted):
        return everything
    if not selects and (step.operator.pointwise or name in ("_to_copy", "clone")):
        return [wanted[0]] * len(step.sources)
    return _by_gradient(step, wanted)


def _by_gradient(step: _Step, wanted: list[Tensor]) -> list[Tensor | bool]:
    """A gradient of NaN reaches every element that goes into a result, even one that is multiplied by zero."""
    if step.by_value:
        return [True] * len(step.sources)
    ones = {id(mask): torch.ones_like(mask, dtype=torch.float32, requires_grad=True) for mask in step.sources}

    def stand_in(tensor: Tensor) -> Tensor:
        return (
            ones[id(tensor)].clone() if id(tensor) in ones else tensor.float() if tensor.is_floating_point() else tensor
        )

    try:
        with torch.enable_grad():
            args, kwargs = map_tensors(stand_in, step.operands)
            results = zip(tensors_in(step.operator.call(*args, **kwargs)), wanted, strict=True)
            total = torch.stack([(result * torch.where(mask, torch.nan, 0.0)).sum() for result, mask in results]).sum()
            return [gradient != 0 for gradient in torch.autograd.grad(total, list(ones.values()))]
    except RuntimeError:  # it has no gradient
        return [True] * len(step.sources)


def _mark(mask: Tensor, used: Tensor | bool = True) -> None:
    target = unexpanded(mask)
    if isinstance(used, Tensor):
        target |= used if used.shape == target.shape else used.float().sum_to_size(target.shape) > 0
    elif used:
        target.fill_(True)
