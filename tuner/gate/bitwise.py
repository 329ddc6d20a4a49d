"""`--bitwise`: whether a config's results equal those of the default config, bit for bit."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tuner.backends.launch_hooks import no_dispatch_modes
from tuner.core.measurement import Measurement
from tuner.core.template import Template
from tuner.gate.case import Call, Case
from tuner.gate.reference import as_tensor, collect, labelled
from tuner.gate.storage import bits, has_memory
from tuner.gate.tree import leaves
from tuner.gate.wording import element, first_index, short

Results = dict[str, Any]


class BitwiseCheck:
    """Stands in for `Case.check`. `default_at` gives the default's call for a case."""

    def __init__(self, template: Template, default_at: Callable[[Case], Call], is_default: bool) -> None:
        self._template, self._default_at, self._is_default = template, default_at, is_default

    def __call__(self, case: Case, call: Call, round_: int = 0) -> Measurement:
        verdict, ours = self._run(case, call, round_)
        if not verdict.ok:
            return verdict
        # The same round has the same poisons, so memory that both leave unwritten is equal too.
        _, theirs = self._run(case, self._default_at(case), round_)
        if (difference := first_difference(ours, theirs)) is None:
            return verdict
        what = "the default gives other bits on each run" if self._is_default else "not the default's bits"
        # No hash covers the default, so a later search must compare again.
        return Measurement("wrong", f"{what} (--bitwise): {difference}", doubtful=True)

    def _run(self, case: Case, call: Call, round_: int) -> tuple[Measurement, Results]:
        """The verdict, and a copy of all that the call returned or changed."""
        results: Results = {}

        def keeping(*args: Any, **kwargs: Any) -> Any:
            tensors = labelled(self._template, (args, kwargs))
            changed = {label: tensors[label].detach() for label in case.changed}  # the call may reshape its arguments
            returned = call(*args, **kwargs)
            with no_dispatch_modes():
                for label, value in collect(returned, changed, torch.float64).items():
                    results.update(_copies(value, label))
            return returned

        return case.check(keeping, round_), results


def _copies(value: Any, label: str, owners: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """An object of the user's own class, which a template's `compare` may judge, is replaced by its attributes."""
    if isinstance(value := as_tensor(value, torch.float64), Tensor):
        yield label, value.to_dense().clone()
    elif not (attributes := _attributes(value)):
        yield label, value
    elif id(value) not in owners:
        for name, held in attributes.items():
            for inner, leaf in leaves(held, f"{label}.{name}"):
                yield from _copies(leaf, inner, (*owners, id(value)))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    state: Any = None if isinstance(value, type | ModuleType) else object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def first_difference(ours: Results, theirs: Results) -> str | None:
    """A NaN equals only a NaN of the same bits, and -0.0 does not equal 0.0."""
    if ours.keys() != theirs.keys():
        return f"the results are {', '.join(ours)}, not {', '.join(theirs)}"
    for label, got in ours.items():
        expected = theirs[label]
        if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
            if type(got) is not type(expected) or got != expected:
                return f"{label} is {got!r:.60}, not {expected!r:.60}"
            continue
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return (
                f"{label} is {short(got.dtype)} {list(got.shape)}, not {short(expected.dtype)} {list(expected.shape)}"
            )
        if has_memory(got) and (differs := bits(got) != bits(expected)).any():
            index, count = first_index(differs), f"{int(differs.sum()):,} of {got.numel():,} elements differ"
            return f"{element(label, index)} is {got[index].item()!r}, not {expected[index].item()!r}; {count}"
    return None
