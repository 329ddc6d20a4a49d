"""The quick gate: one set of guarded inputs, and what a call on them must give."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement
from tuner.core.task import Shape, text_of
from tuner.core.template import Arguments, Template
from tuner.gate.custom import objection, wants_arguments
from tuner.gate.expected import Expected
from tuner.gate.guards import Block, GuardedAllocations, PoisonedAllocations
from tuner.gate.inputs import GuardedInputs, named
from tuner.gate.reference import Reference, argument_label, blamed_on, collect
from tuner.gate.results import Layout
from tuner.gate.storage import Copies, has_gaps, has_memory, unexpanded, words
from tuner.gate.tree import tensors_in
from tuner.gate.truth import Truth
from tuner.gate.unused import with_unused_filled
from tuner.gate.variation import Variation, variable_arguments

Call = Callable[..., Any]
_PASSED = Measurement("ok")


class Case:
    """Built once for a shape, it judges any number of configs."""

    def __init__(
        self,
        template: Template,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
        variation: Variation | None = None,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        self._template, self._shape, self._dtype, self._device = template, shape, dtype, device
        self._seed, self._variation = seed, variation
        self.dtypes = dict(dtypes or {})  # of the results that the kernel gives narrower than the reference does
        self._lent = False
        self._build()

    @property
    def arguments(self) -> Arguments:
        """What to time on. Call `restore` before each run."""
        self._lent = True
        return self._inputs.arguments()

    def restore(self) -> None:
        """Enqueue what gives an in-place kernel fresh inputs."""
        self._inputs.restore()

    def check(self, call: Call, round_: int = 0) -> Measurement:
        """Run `call` once, with that round's poisons."""
        verdict, doubtful = self._attempt(call, round_)
        return self._attempt(call, round_)[0] if doubtful else verdict

    def _build(self) -> None:
        reference = self._run_reference()
        self._changed, self.operators = list(reference.changed), reference.operators
        self.indices = {label: t for label, t in reference.inputs.items() if t.dtype in (torch.int32, torch.int64)}
        self.has_gaps = has_gaps(reference.inputs.values())
        scratch = reference.uninitialised()
        self._inputs = GuardedInputs(self._template, reference.arguments, [*self._changed, *scratch])
        self._layout = Layout(reference)
        read = [tensor for label, tensor in reference.inputs.items() if label not in scratch]
        written = [tensor for label, tensor in reference.tensors.items() if label not in reference.echoes]
        self.traffic_bytes = sum(unexpanded(tensor).nbytes for tensor in (*read, *written))
        self._expect(reference)

    def _expect(self, reference: Reference) -> None:
        judged = list(reference.tensors)
        self._own = None
        self._changed_only = reference.returned is None
        if self._template.compare is not None:
            # It judges what is returned or, if nothing is, the changed arguments.
            self._own = _subject(reference.returned, reference.changed)
            left = [] if self._changed_only else [k for k in reference.changed if k not in reference.echoes.values()]
            judged = list(map(argument_label, left))
            if self._variation is not None and self._variation.is_special and self._objection(Copies().of(self._own)):
                raise TunerError(f"`compare` refuses the reference's own results {self._variation}")
        self._expected: dict[str, Expected] = {}
        self.steep = False  # whether the reference exponentiates a product
        if judged:
            truth = Truth(reference, self.dtypes, self._variation)
            self._expected, self.steep = {label: truth.expected[label] for label in judged}, truth.steep
        self._given = {label: tensor.dtype for label, tensor in reference.tensors.items()}
        held = [*(t for expected in self._expected.values() for t in expected.held), *tensors_in(self._own)]
        storages = {tensor.untyped_storage() for tensor in held if has_memory(tensor)}
        self.nbytes = self._inputs.nbytes + sum(storage.nbytes() for storage in storages)
        self._treasures = [part for storage in (*storages, *self._inputs.originals) for part in words(storage)]
        self._checksums = self._sum_treasures()

    def _run_reference(self) -> Reference:
        template = self._template
        # torch.manual_seed also records a stack trace for each kind of device that is not in use, which is slow.
        torch.default_generator.manual_seed(self._seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(self._seed)
        with blamed_on("inputs", template), PoisonedAllocations():
            arguments = template.make_inputs(self._shape, self._dtype, self._device)
        with blamed_on("shape", template):
            found = self.shape = template.shape_of(arguments)
        if any(found.get(name, value) != value for name, value in self._shape.items()):
            raise TunerError(f"`inputs` of {template.name} made {text_of(found)} when asked for {text_of(self._shape)}")
        variable_arguments(template, arguments)  # a mistake in `vary` must not pass for a variation that does not suit
        run = partial(Reference, template, dtype=self._dtype, device=self._device)
        if self._variation is None:
            return run(arguments)
        if self._variation.unused is not None:
            return with_unused_filled(run(arguments), self._variation.unused)
        varied = run(self._variation.apply(template, arguments))
        extremes = varied.count_extremes(self.dtypes)
        if extremes and extremes > run(arguments).count_extremes(self.dtypes):
            raise TunerError(f"the reference does not stay finite {self._variation}")
        return varied

    def _sum_treasures(self) -> list[int]:
        return [int(part.sum()) for part in self._treasures]

    def _attempt(self, call: Call, round_: int) -> tuple[Measurement, bool]:
        """The verdict, and whether something other than this call may be to blame for it."""
        inputs = self._inputs
        inputs.arm(round_)
        inputs.restore()
        args, kwargs = inputs.arguments()
        allocations = GuardedAllocations(self._device, round_)
        try:
            with allocations:
                returned = call(*args, **kwargs)
        except Exception:
            inputs.repair()
            raise
        verdict = self._judge(returned, allocations.blocks, round_)
        if verdict.ok:
            return verdict, False
        # An earlier wild store may have hit the truth, and a timing run may have left the inputs damaged.
        if self._sum_treasures() != self._checksums:
            self._build()
            return verdict, True
        doubtful = self._lent and not _all([*inputs.unchanged(), *(block.intact() for block in inputs.blocks)])
        inputs.repair()
        return verdict, doubtful

    def _judge(self, returned: Any, allocated: list[Block], round_: int) -> Measurement:
        inputs, compare = self._inputs, self._template.compare
        changed = {label: inputs.tensor(label) for label in self._changed}
        results = collect(returned, changed, self._dtype)
        matched = results if compare is not None else self._layout.match(returned, changed, results)
        blocks = [*allocated, *inputs.blocks]
        signals = [*(block.intact() for block in blocks), *inputs.unchanged()]
        judged = {} if isinstance(matched, str) else {k: t for k, t in matched.items() if k in self._expected}
        self._adopt_dtypes(judged)
        for label, got in judged.items():
            signals += self._expected[label].signals(got)
        if not _all(signals):
            for label, got in results.items():
                for block in allocated if isinstance(got, Tensor) else ():
                    block.label = label if got.untyped_storage() is block.storage else block.label
            if reason := next(filter(None, (block.breach() for block in blocks)), None) or inputs.trespass():
                return Measurement("out_of_bounds", reason)
            reasons = (self._expected[label].explain(label, got, round_) for label, got in judged.items())
            reason = inputs.clobbered() or next(filter(None, reasons), "the results changed after the call returned")
        elif compare is not None:
            reason = self._objection(_subject(None if self._changed_only else returned, changed))
        else:
            reason = matched if isinstance(matched, str) else None
        return _PASSED if reason is None else Measurement("wrong", reason)

    def _objection(self, got: Any) -> str | None:
        """Why the template's `compare` refuses these results, if it does."""
        compare, pristine = self._template.compare, self._inputs.pristine
        assert compare is not None
        pristine = Copies().of(pristine) if wants_arguments(compare) else pristine
        return objection(compare, got, Copies().of(self._own), named(self._template, pristine))

    def _adopt_dtypes(self, results: dict[str, Tensor]) -> None:
        """A result in a narrower dtype than the reference's is owed that dtype's allowance."""
        floats = {label: tensor.dtype for label, tensor in results.items() if tensor.is_floating_point()}
        dtypes = {label: dtype for label, dtype in floats.items() if dtype.itemsize < self._given[label].itemsize}
        if floats and dtypes != self.dtypes:
            self.dtypes = dtypes
            reference = Reference(self._template, self._inputs.pristine, self._dtype, self._device)
            self._expect(reference)


def _subject(returned: Any, changed: dict[str, Tensor]) -> Any:
    if returned is not None or not changed:
        return returned
    return next(iter(changed.values())) if len(changed) == 1 else tuple(changed.values())


def _all(signals: list[Tensor]) -> bool:
    """The one wait for the device."""
    devices = {signal.device for signal in signals}
    return all(all(torch.stack([s for s in signals if s.device == device]).tolist()) for device in devices)
