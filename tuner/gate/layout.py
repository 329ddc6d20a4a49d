"""Checks that a call's results have the nesting, shapes and dtypes of the reference's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.gate.reference import OUTPUT, Reference, is_same
from tuner.gate.tree import leaves
from tuner.gate.wording import short


@dataclass(frozen=True)
class Form:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Layout:
    def __init__(self, reference: Reference) -> None:
        self._working, self._untyped, self._aliases = (
            reference.dtype,
            reference.untyped,
            reference.aliases,
        )
        self._forms = {
            label: Form(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value
            for label, value in reference.results.items()
        }
        self._returns_nothing = reference.returned is None

    def match(self, returned: Any, changed: dict[str, Tensor], results: dict[str, Any]) -> dict[str, Tensor] | str:
        """The tensors to judge, or why the results cannot be right whatever their values."""
        forms, outputs = self._forms, dict(leaves(returned, OUTPUT))
        # An in-place function may return the arguments that it changed, or nothing.
        aliased = [label for label, leaf in outputs.items() if any(is_same(leaf, t) for t in changed.values())]
        if (self._returns_nothing and aliased == list(outputs)) or (returned is None and self._only_aliases()):
            forms, results = ({k: v for k, v in d.items() if not k.startswith(OUTPUT)} for d in (forms, results))
        if forms.keys() != results.keys():
            return f"the call gave {', '.join(results) or 'nothing'}, but the reference gives {', '.join(forms)}"
        for label, form in forms.items():
            typed = isinstance(outputs.get(label), Tensor) and label not in self._untyped
            if reason := self._mismatch(label, results[label], form, typed):
                return reason
        return {label: results[label].to(form.device) for label, form in forms.items() if isinstance(form, Form)}

    def _only_aliases(self) -> bool:
        return all(label in self._aliases for label in self._forms if label.startswith(OUTPUT))

    def _mismatch(self, label: str, got: Any, form: Any, typed: bool) -> str | None:
        if not isinstance(form, Form):
            if isinstance(got, Tensor):
                return f"{label} is a tensor or a number, expected {form!r:.60}"
            return None if got == form else f"{label} is {got!r:.60}, expected {form!r:.60}"
        if not isinstance(got, Tensor):
            return f"{label} is {got!r:.60}, expected a tensor of shape {list(form.shape)}"
        if got.shape != form.shape:
            return f"{label} has shape {list(got.shape)}, expected {list(form.shape)}"
        same_kind = got.is_floating_point() == form.dtype.is_floating_point
        if not same_kind or (typed and not self._may_be(got.dtype, form.dtype)):
            return f"{label} has dtype {short(got.dtype)}, expected {short(form.dtype)}"
        if typed and got.device.type != form.device.type:
            return f"{label} is on {got.device}, expected on {form.device}"
        return None

    def _may_be(self, got: torch.dtype, expected: torch.dtype) -> bool:
        """Whether a kernel may give this dtype. References often leave a result upcast, by `.float()` or as int64."""
        usual = (self._working, torch.float32, torch.int32)
        return got == expected or (got in usual and expected.itemsize >= 4 and got.itemsize < expected.itemsize)
