"""Running a template's reference on copies of the inputs, and naming its results."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tuner.backends.dispatch import Interceptor, Operator
from tuner.core.errors import TunerError, summary
from tuner.core.template import Arguments, Template
from tuner.gate.operators import UNINITIALISED, map_operands, written_by
from tuner.gate.poison import poison
from tuner.gate.storage import Copies, bits, flat, has_memory, unexpanded
from tuner.gate.tree import leaves, map_tensors, tensors_in

OUTPUT = "output"
OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)
# A reference is slow past any of these: operators, as when it loops over experts; input elements; seconds for one run.
_MANY_OPERATORS, _MANY_ELEMENTS, _SLOW_S = 500, 2**28, 0.5


@contextmanager
def blamed_on(role: str, template: Template) -> Iterator[None]:
    """Turns an exception from a template's own function into a `TunerError` that names the function."""
    try:
        yield
    except (TunerError, *OUT_OF_MEMORY):
        raise
    except Exception as error:
        if "can't allocate memory" in str(error):  # torch has no type for this on the CPU
            raise MemoryError(summary(error)) from None
        raise TunerError(f"`{role}` of {template.name} failed: {summary(error)}") from None


class Reference:
    """The reference's results in the working dtype, and which arguments are among them."""

    def __init__(self, template: Template, arguments: Arguments, dtype: torch.dtype, device: torch.device) -> None:
        self.template, self.arguments, self.dtype, self.device = template, arguments, dtype, device
        self.inputs = labelled(template, arguments)
        copied = Copies().of(arguments)
        after = labelled(template, copied)
        native = Native({tensor.untyped_storage() for tensor in after.values()})
        start = time.perf_counter()
        with blamed_on("reference", template):
            self.returned = self.call(copied, native)
        self.operators, self.allocates_empty = native.operators, native.filled
        differing = [label for label, was in self.inputs.items() if not torch.equal(bits(was), bits(after[label]))]
        elements, seconds = sum(unexpanded(t).numel() for t in self.inputs.values()), time.perf_counter() - start
        self.is_slow = native.count > _MANY_OPERATORS or elements > _MANY_ELEMENTS or seconds > _SLOW_S
        # A write may leave these values as they were, as `relu_` leaves positive ones.
        quiet = native.written - {after[label].untyped_storage() for label in differing}
        self.changed = {label: t for label, t in after.items() if label in differing or t.untyped_storage() in quiet}
        self.results = collect(self.returned, self.changed, dtype)
        self.tensors = {label: value for label, value in self.results.items() if isinstance(value, Tensor)}
        outputs = dict(leaves(self.returned, OUTPUT))
        # A Python number has no dtype that the kernel's result must match.
        self.untyped = {label for label, leaf in outputs.items() if not isinstance(leaf, Tensor)}
        self.aliases = {
            label: k for label, leaf in outputs.items() for k, t in self.changed.items() if is_same(leaf, t)
        }

    def call(self, arguments: Arguments, context: Interceptor) -> Any:
        with torch.enable_grad(), context:  # the reference of a backward pass may use autograd
            return self.template.reference(*arguments[0], **arguments[1])

    def uninitialised(self) -> list[str]:
        """The arguments that `inputs` never filled. They hold nothing that a kernel could clobber."""
        return [label for label, tensor in self.inputs.items() if tensor.itemsize > 1 and _is_fresh(tensor)]

    def unwritten(self) -> dict[str, Tensor]:
        """For each result that has any, a mask of the elements that come from uninitialised memory."""
        masks = self._unwritten_allocations() if self.allocates_empty else {}
        for label, after in self.changed.items():
            before = self.inputs[label]
            if after.shape != before.shape or after.itemsize == 1 or after.is_complex():
                continue
            if after.is_floating_point():
                mask = before.isnan() & after.isnan()
            else:
                mask = (after == before) & _is_fresh(before)
            names = [
                argument_label(label),
                *(output for output, aliased in self.aliases.items() if aliased == label),
            ]
            masks |= {name: masks.get(name, False) | mask for name in names}
        return {label: mask for label, mask in masks.items() if mask.any()}

    def _unwritten_allocations(self) -> dict[str, Tensor]:
        """Runs the reference again with other values in what it allocates, and sees where they show."""
        copied = Copies().of(self.arguments)
        after = labelled(self.template, copied)
        with blamed_on("reference", self.template):
            returned = self.call(copied, Native(set(), marked=True))
        marked = collect(returned, {label: after[label] for label in self.changed}, self.dtype)
        masks = {}
        for label, own in self.tensors.items():
            other = marked.get(label)
            if isinstance(other, Tensor) and other.shape == own.shape and own.numel():
                masks[label] = other.isnan() & ~own.isnan() if own.is_floating_point() else other != own
        for label, mask in masks.items():
            # A buffer that is left alone beside other results still holds zeros. One that was added to does not.
            if mask.all() and (bits(self.tensors[label]).any() or all(other.all() for other in masks.values())):
                raise TunerError(f"`reference` of {self.template.name} makes all of {label} from uninitialised memory")
        return masks

    def count_extremes(self, dtypes: Mapping[str, torch.dtype]) -> int:
        """How many values are not finite, or so near to overflow that a partial sum might not be."""
        count = 0
        for label, tensor in self.tensors.items():
            if tensor.is_floating_point():
                info = torch.finfo(dtypes.get(label, tensor.dtype))
                values, limit = (tensor.float(), info.max) if info.bits == 8 else (tensor, info.max / 4)
                fits = values.abs() <= limit
                count += 0 if fits.all() else tensor.numel() - int(fits.count_nonzero())
        return count


def collect(returned: Any, changed: Mapping[str, Tensor], working: torch.dtype) -> dict[str, Any]:
    """All of a call's results by label, with numbers as real tensors."""
    found = dict(leaves(returned, OUTPUT)) | {argument_label(label): tensor for label, tensor in changed.items()}
    return {label: as_tensor(value, working) for label, value in found.items()}


def as_tensor(value: Any, working: torch.dtype) -> Any:
    if isinstance(value, float):
        # Assume that it came from the narrowest dtype that holds it exactly.
        dtypes = [working, torch.float32] if working in (torch.float16, torch.bfloat16) else [torch.float32]
        exact = torch.tensor(value, dtype=torch.float64)
        value = next((exact.to(dtype) for dtype in dtypes if exact.to(dtype).item() == value), exact)
    elif isinstance(value, int | np.ndarray | np.number | np.bool_):
        value = torch.tensor(value)
    if not isinstance(value, Tensor):
        return value
    value = value.detach() if value.requires_grad else value
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def argument_label(label: str) -> str:
    return f"argument {label}"


def is_same(leaf: Any, tensor: Tensor) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_set_to(tensor)


def _is_fresh(tensor: Tensor) -> bool:
    values = bits(unexpanded(tensor))
    pattern = poison(tensor.dtype, "fresh", 0)
    return int(values[(0,) * values.ndim]) == pattern and bool((values == pattern).all())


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
        self.count = 0
        self.written: set[UntypedStorage] = set()
        self._watched = watched

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operators.add(operator.name)
        self.count += 1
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


def named(template: Template, arguments: Arguments) -> dict[str, Any]:
    return dict(template.signature.bind(*arguments[0], **arguments[1]).arguments)


def labelled(template: Template, arguments: Arguments) -> dict[str, Tensor]:
    """Every tensor among the arguments, by the expression that reaches it."""
    found = (pair for name, value in named(template, arguments).items() for pair in leaves(value, name))
    return {label: leaf for label, leaf in found if isinstance(leaf, Tensor) and has_memory(leaf)}
