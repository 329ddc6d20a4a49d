"""Prepares a launch's recorded tensors for the gate: poisons its outputs, and adds noise to constant inputs.

Its outputs often hold the right answer already, from an earlier step or from memory that was used again. Its inputs may
be all zeros or all ones, on which a wrong config gives the right answer.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from tuner.capture.accesses import argument_of
from tuner.capture.replay.launch import Replay, Tensors
from tuner.capture.replay.tolerance import Tolerance, changed, varied_floats
from tuner.core.errors import TunerError
from tuner.gate.poison import poison
from tuner.gate.storage import Copies, bits, flat, has_memory, unexpanded

_FEW = 8  # elements. A constant tensor of no more is a setting, such as a scale.
_FILLER = 0x3C  # as every byte, an ordinary number in each floating dtype


def prepared(replay: Replay, tensors: Tensors) -> tuple[Tensors, list[str]]:
    """The tensors to gate on, and which of them the full gate may scale and shift."""
    replay.verify(tensors)
    after = _results(replay, tensors)
    stored, loaded = replay.accesses()
    written = changed(tensors, after)
    _refuse_writes_outside(
        replay, tensors, [label for label in tensors if label in written or argument_of(label) in stored]
    )
    candidates = []
    for label, tensor in tensors.items():
        name = argument_of(label)
        if tensor.is_floating_point():
            possible = label in written or name in stored or name not in loaded
        else:  # poison in an index or a lock could end the worker
            possible = name in stored and name not in loaded
        if possible and has_memory(tensor) and not tensor.is_complex() and name not in replay.zeroed():
            candidates.append(label)
    modified = {tensors[label].untyped_storage() for label in (*written, *_stored(replay, tensors, candidates, stored))}
    noisy_copy = _with_noise(
        tensors, [label for label, tensor in tensors.items() if tensor.untyped_storage() not in modified]
    )
    if noisy_copy is not None and _count_extremes(trial := _results(replay, noisy_copy)) <= _count_extremes(after):
        tensors, after, written = noisy_copy, trial, changed(noisy_copy, trial)
    expected = {
        label: after[label] for label in dict.fromkeys([*written, *candidates, *(after.keys() - tensors.keys())])
    }
    tolerance = Tolerance(replay, tensors, expected)
    outputs = [label for label in candidates if _is_output(replay, tensors, label, expected, tolerance)]
    for label in outputs:
        _poison(tensors[label])
    return tensors, _data(varied_floats(tensors, besides=outputs), written)


def _stored(replay: Replay, tensors: Tensors, labels: list[str], names: Collection[str]) -> list[str]:
    """The text names only a whole tuple, so runs on noise tell the members that it stores to from its inputs."""
    found = [label for label in labels if argument_of(label) in names]
    members = [label for label in found if label != argument_of(label)]
    moved = []
    for member in members:
        for noisy in ([member], [label for label in tensors if label != member]):
            if noisy_copy := _with_noise(tensors, noisy):
                moved += changed(noisy_copy, _results(replay, noisy_copy))
    return [label for label in found if label not in members or label in moved]


def _refuse_writes_outside(replay: Replay, tensors: Tensors, targets: list[str]) -> None:
    """Only the tensors are compared, so if the author's config writes beside one, a config that does less would win."""
    parts = [
        label for label in targets if unexpanded(tensors[label]).nbytes < tensors[label].untyped_storage().nbytes()
    ]
    if not parts:
        return
    before: Tensors = Copies().of(tensors)
    for label in parts:  # what lies there may be the answer already
        if before[label].is_floating_point():
            flat(before[label].untyped_storage(), torch.int8).fill_(_FILLER)
    _restore(before, tensors)
    after = _results(replay, before)
    _restore(after, before)
    for label in parts:
        if not torch.equal(*(flat(each[label].untyped_storage(), torch.int8) for each in (before, after))):
            raise TunerError(f"the author's config writes outside the view {label}, where no result can be checked")


def _restore(targets: Tensors, sources: Tensors) -> None:
    for label, source in sources.items():
        bits(unexpanded(targets[label])).copy_(bits(unexpanded(source)))


def _results(replay: Replay, tensors: Tensors) -> Tensors:
    return replay.run_as_written(Copies().of(tensors)).tensors


def _poison(tensor: Tensor) -> None:
    bits(unexpanded(tensor)).fill_(poison(tensor.dtype, "fresh", 0))


def _is_output(replay: Replay, tensors: Tensors, label: str, expected: Tensors, tolerance: Tolerance) -> bool:
    """Whether the kernel writes to this tensor, and nothing that it gives depends on what was there."""
    poisoned: Tensors = Copies().of(tensors)
    _poison(poisoned[label])
    after = _results(replay, poisoned)
    if torch.equal(bits(after[label]), bits(poisoned[label])):
        return False
    got = dict(after)
    for name, theirs in ((name, expected[name]) for name in expected.keys() & tensors.keys()):
        untouched = (bits(after[name]) == bits(poisoned[name])) & (bits(theirs) == bits(tensors[name]))
        got[name] = torch.where(untouched, bits(theirs), bits(after[name])).view(theirs.dtype)
    return tolerance.objection(got, expected) is None


def _with_noise(tensors: Tensors, inputs: list[str]) -> Tensors | None:
    """A copy with noise in the constant inputs, if there are any."""
    floats = {label: unexpanded(tensor) for label, tensor in varied_floats(tensors).items() if label in inputs}
    constant = [
        label for label, t in floats.items() if t.numel() > _FEW and bool(t.min() == t.max()) and t.max().isfinite()
    ]
    if not constant:
        return None
    noisy_copy: Tensors = Copies().of(tensors)
    for seed, label in enumerate(constant):
        value, target = float(floats[label].max()), unexpanded(noisy_copy[label])
        generator = torch.Generator(target.device).manual_seed(seed)
        target.copy_(torch.rand(target.shape, generator=generator, device=target.device).add_(1) * ((value or 1) / 2))
    return noisy_copy


def _count_extremes(tensors: Tensors) -> int:
    return sum(int((~tensor.isfinite()).count_nonzero()) for tensor in varied_floats(tensors).values())


def _data(floats: Tensors, written: list[str]) -> list[str]:
    """Those of both signs, or else the largest. Smaller ones of one sign are weights, masks or saved statistics."""
    ranges = {label: [*map(float, tensor.nan_to_num(0.0, 0.0, 0.0).aminmax())] for label, tensor in floats.items()}
    sizes = {label: floats[label].numel() for label, (low, high) in ranges.items() if low < high}
    signed = [label for label in sizes if ranges[label][0] < 0 < ranges[label][1]]
    chosen = signed or [label for label, size in sizes.items() if size == max(sizes.values())]
    # What is added to stays as it is, so that a small update which a config leaves out grows until it shows.
    read = [label for label in chosen if label not in written]
    return read if any(sizes[label] == max(map(sizes.__getitem__, chosen)) for label in read) else chosen
