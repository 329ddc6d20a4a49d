"""The quick gate: one set of guarded inputs, and what a call on them must give."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import TunerError, summary
from tuner.core.measurement import Measurement
from tuner.core.task import Shape, text_of
from tuner.core.template import Arguments, Function, Template
from tuner.gate.allowance import Truth
from tuner.gate.derived import Dependents, Derived
from tuner.gate.expected import Expected
from tuner.gate.guards import Block, GuardedAllocations, GuardedInputs, PoisonedAllocations
from tuner.gate.layout import Layout
from tuner.gate.reference import OUT_OF_MEMORY, Reference, argument_label, blamed_on, collect, named
from tuner.gate.storage import Copies, has_gaps, has_memory, unexpanded, words
from tuner.gate.tree import tensors_in
from tuner.gate.unused import with_unused_filled
from tuner.gate.variation import Variation, free_tensors, variable_arguments

Call = Callable[..., Any]
_PASSED = Measurement("ok")


class Case:
    """The inputs and expected results of one shape. It is built once, and checks any number of configs."""

    def __init__(
        self,
        template: Template,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
        variation: Variation | None = None,
        dtypes: Mapping[str, torch.dtype] | None = None,
        dependents: Dependents | None = None,
    ) -> None:
        self._template, self._shape, self._dtype, self._device = template, shape, dtype, device
        self._seed, self._variation = seed, variation
        self.dtypes = dict(dtypes or {})  # of the results that the kernel gives narrower than the reference does
        self._dependents = {} if dependents is None else dependents
        self._timed = self._has_derived = False
        self._build()

    @property
    def arguments(self) -> Arguments:
        """The arguments for timed runs. Call `restore` before each run."""
        self._timed = True
        return self._inputs.arguments()

    def restore(self) -> None:
        """Queues the copies that reset the arguments of an in-place kernel."""
        self._inputs.restore()

    def check(self, call: Call, round_: int = 0) -> Measurement:
        """Runs `call` once, with that round's poisons, and checks the guard bands, the inputs and the results."""
        verdict, doubtful = self._attempt(call, round_)
        return self._attempt(call, round_)[0] if doubtful else verdict

    def _build(self) -> None:
        reference = self._run_reference()
        self.is_slow = self._provisional = reference.is_slow
        self.changed, self.operators = list(reference.changed), reference.operators
        self.indices = {label: t for label, t in reference.inputs.items() if t.dtype in (torch.int32, torch.int64)}
        self.has_gaps = has_gaps(reference.inputs.values())
        scratch = reference.uninitialised()
        self.updates_inputs = not set(self.changed) <= set(scratch)  # a second call would see what the first wrote
        self._inputs = GuardedInputs(self._template, reference.arguments, [*self.changed, *scratch])
        self._layout = Layout(reference)
        read = [tensor for label, tensor in reference.inputs.items() if label not in scratch]
        written = [tensor for label, tensor in reference.tensors.items() if label not in reference.aliases]
        self.traffic_bytes = sum(unexpanded(tensor).nbytes for tensor in (*read, *written))
        self._expect(reference)

    def _expect(self, reference: Reference) -> None:
        judged = list(reference.tensors)
        self._own = None
        self._changed_only = reference.returned is None
        if self._template.compare is not None:
            # `compare` judges what is returned or, if nothing is, the changed arguments.
            self._own = _compared(reference.returned, reference.changed)
            left = [] if self._changed_only else [k for k in reference.changed if k not in reference.aliases.values()]
            judged = list(map(argument_label, left))
            if (
                self._variation is not None
                and self._variation.is_special
                and self._compare_failure(Copies().of(self._own))
            ):
                raise TunerError(f"`compare` refuses the reference's own results {self._variation}")
        self._expected: dict[str, Expected] = {}
        self.has_scores = False  # whether the reference exponentiates a product
        if judged:
            truth = Truth(reference, self.dtypes, self._variation, self._has_derived, self._provisional)
            self._expected, self.has_scores = {label: truth.expected[label] for label in judged}, truth.has_scores
        self._given = {label: tensor.dtype for label, tensor in reference.tensors.items()}
        held = [*(t for expected in self._expected.values() for t in expected.held), *tensors_in(self._own)]
        storages = {tensor.untyped_storage() for tensor in held if has_memory(tensor)}
        self.nbytes = self._inputs.nbytes + sum(storage.nbytes() for storage in storages)
        self._held_words = [part for storage in (*storages, *self._inputs.originals) for part in words(storage)]
        self._checksums = self._checksum()

    def _make_inputs(self) -> Arguments:
        # torch.manual_seed also records a stack trace for each kind of device that is not in use, which is slow.
        torch.default_generator.manual_seed(self._seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(self._seed)
        with blamed_on("inputs", self._template), PoisonedAllocations():
            return self._template.make_inputs(self._shape, self._dtype, self._device)

    def _run_reference(self) -> Reference:
        template, arguments = self._template, self._make_inputs()
        with blamed_on("shape", template):
            found = self.shape = template.shape_of(arguments)
        if any(found.get(name, value) != value for name, value in self._shape.items()):
            raise TunerError(f"`inputs` of {template.name} made {text_of(found)} when asked for {text_of(self._shape)}")
        variable_arguments(template, arguments)  # report a mistake in `vary` now; a variation would only be skipped
        run = partial(Reference, template, dtype=self._dtype, device=self._device)
        if self._variation is None:
            return run(arguments)
        free = free_tensors(template, arguments)
        derived = Derived(template, self._make_inputs, arguments, free, self._dependents)
        self._has_derived = bool(derived.storages)
        if self._variation.unused is not None:
            return with_unused_filled(run(arguments), self._variation.unused, derived.storages)
        varied = run(derived.matching(self._variation.apply(template, arguments, derived.storages)))
        extremes = varied.count_extremes(self.dtypes)
        if extremes and extremes > run(arguments).count_extremes(self.dtypes):
            raise TunerError(f"the reference does not stay finite {self._variation}")
        return varied

    def _checksum(self) -> list[int]:
        return [int(part.sum()) for part in self._held_words]

    def _attempt(self, call: Call, round_: int) -> tuple[Measurement, bool]:
        """The verdict, and whether an earlier call may have caused the failure."""
        inputs = self._inputs
        inputs.fill_bands(round_)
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
        if verdict.status == "wrong" and self._provisional and self._expected and self._checksum() == self._checksums:
            self._provisional = False
            self._expect_again()
            verdict = self._judge(returned, allocations.blocks, round_)  # the same results, or a race could hide
        if verdict.ok:
            return verdict, False
        # An earlier stray store may have hit the expected values, and a timing run may have left the inputs damaged.
        if self._checksum() != self._checksums:
            self._build()
            return verdict, True
        doubtful = self._timed and not _all([*inputs.unchanged(), *(block.intact() for block in inputs.blocks)])
        inputs.repair()
        return verdict, doubtful

    def _judge(self, returned: Any, allocated: list[Block], round_: int) -> Measurement:
        inputs, compare = self._inputs, self._template.compare
        changed = {label: inputs.tensor(label) for label in self.changed}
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
            if reason := next(filter(None, (block.stray_write() for block in blocks)), None) or inputs.gap_write():
                return Measurement("out_of_bounds", reason)
            reasons = (self._expected[label].explain(label, got, round_) for label, got in judged.items())
            reason = inputs.clobbered() or next(filter(None, reasons), "the results changed after the call returned")
        elif compare is not None:
            reason = self._compare_failure(_compared(None if self._changed_only else returned, changed))
        else:
            reason = matched if isinstance(matched, str) else None
        return _PASSED if reason is None else Measurement("wrong", reason)

    def _compare_failure(self, got: Any) -> str | None:
        """Why the template's `compare` refuses these results, if it does."""
        compare, pristine = self._template.compare, self._inputs.pristine
        assert compare is not None
        pristine = Copies().of(pristine) if wants_arguments(compare) else pristine
        return compare_failure(compare, got, Copies().of(self._own), named(self._template, pristine))

    def _adopt_dtypes(self, results: dict[str, Tensor]) -> None:
        """Rebuilds the allowances if a result has a narrower dtype than the reference's."""
        floats = {label: tensor.dtype for label, tensor in results.items() if tensor.is_floating_point()}
        dtypes = {label: dtype for label, dtype in floats.items() if dtype.itemsize < self._given[label].itemsize}
        if floats and dtypes != self.dtypes:
            self.dtypes = dtypes
            self._expect_again()

    def _expect_again(self) -> None:
        self._expect(Reference(self._template, self._inputs.pristine, self._dtype, self._device))


def _compared(returned: Any, changed: dict[str, Tensor]) -> Any:
    if returned is not None or not changed:
        return returned
    return next(iter(changed.values())) if len(changed) == 1 else tuple(changed.values())


def _all(signals: list[Tensor]) -> bool:
    """Whether all signals are true. This is the only place where a passing check waits for the device."""
    devices = {signal.device for signal in signals}
    return all(all(torch.stack([s for s in signals if s.device == device]).tolist()) for device in devices)


def compare_failure(compare: Function, got: Any, expected: Any, arguments: dict[str, Any]) -> str | None:
    """Why `compare` refuses these results, if it does."""
    args, kwargs = _asked_for(compare, arguments)
    try:
        verdict = compare(got, expected, *args, **kwargs)
        if isinstance(verdict, str):
            return verdict or "`compare` refused the results"
        passed = verdict is None or bool(verdict.all() if hasattr(verdict, "all") else verdict)
    except OUT_OF_MEMORY:
        raise
    except Exception as error:  # results of the wrong shape can make it raise anything
        return f"`compare` refused the results: {summary(error)}"
    return None if passed else "`compare` refused the results"


def wants_arguments(compare: Function) -> bool:
    return len(inspect.signature(compare).parameters) > 2


def _asked_for(compare: Function, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments that `compare` has parameters for: by name where the names match, else by position."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    values = list(arguments.values())
    for position, parameter in enumerate(list(inspect.signature(compare).parameters.values())[2:]):
        if parameter.kind is parameter.VAR_POSITIONAL:
            args = [*kwargs.values(), *values[position:]]
            return args, {}
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs = arguments | kwargs if all(name in arguments for name in kwargs) else kwargs
        elif parameter.name in arguments:
            kwargs[parameter.name] = arguments[parameter.name]
        elif parameter.default is parameter.empty and position < len(values):
            kwargs[parameter.name] = values[position]
    return args, kwargs
