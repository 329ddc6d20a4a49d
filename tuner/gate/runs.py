"""The reference's runs in high precision: one for the truth, and some with errors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from tuner.gate.inputs import labelled
from tuner.gate.reference import OUT_OF_MEMORY, Reference, collect
from tuner.gate.storage import Copies
from tuner.gate.trace import Trace, Traced
from tuner.gate.widen import Initialised

Results = dict[str, Tensor]


class WideRuns:
    def __init__(self, reference: Reference, wide: torch.dtype, tied: bool = False) -> None:
        self.trace = Trace(wide, tied)
        self._reference, self._copies = reference, Copies(wide)
        self._changing = {reference.inputs[label].untyped_storage() for label in reference.changed}

    def run(self, context: Traced) -> Results | None:
        """The results of one run, or None if the reference cannot run that way."""
        reference = self._reference
        self._copies.forget(self._changing)
        arguments = self._copies.of(reference.arguments)
        inputs = labelled(reference.template, arguments)
        for label, given in reference.inputs.items():
            narrow = given.is_floating_point() and given.itemsize <= 2
            context.meet(inputs[label], narrow, read_only=given.untyped_storage() not in self._changing)
        try:
            with _without_tf32(), Initialised() if reference.allocates_empty else nullcontext():
                returned = reference.call(arguments, context)
            results = collect(returned, {label: inputs[label] for label in reference.changed}, reference.dtype)
            pairs = {label: (results[label].to(own.device), own) for label, own in reference.tensors.items()}
        except OUT_OF_MEMORY:
            raise
        except Exception:
            return None
        if any(t.shape != own.shape or t.is_floating_point() != own.is_floating_point() for t, own in pairs.values()):
            return None
        return {label: tensor for label, (tensor, _) in pairs.items()}


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as undo:
        # torch has two switches for this, and raises when they disagree. The older one sets both.
        for backend, setting in ((matmul, matmul), (cudnn, cudnn.conv)):  # type: ignore[attr-defined]
            if setting.fp32_precision == "tf32":
                backend.allow_tf32 = False  # type: ignore[union-attr]
                undo.callback(setattr, backend, "allow_tf32", True)
        yield
