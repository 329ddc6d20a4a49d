"""How far a config's results may lie from those of the author's config, when there is no better truth.

The author's config is run again on inputs whose last bit is changed. What that does to each result is what rounding
can do to it, with cancellation and the order of atomics included, and so is what another order of the same sums may do.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tuner.capture.replay.launch import Replay, Tensors
from tuner.gate import allowance
from tuner.gate.expected import Close, Exact, Expected
from tuner.gate.poison import ROUNDS, poison
from tuner.gate.precision import Precision
from tuner.gate.storage import Copies, bits, has_memory, unexpanded
from tuner.gate.wording import element, first_index

_MIXERS = (0x2545F491, 0x61C88647, 0x45D9F3B5)  # odd; one for each run
# A last bit of float32 seldom reaches a long sum, so it is nudged by as much as a running sum of thousands loses.
_FINE_STEPS = {torch.float32: 2.0**-18, torch.float64: 2.0**-47}
_TF32_STEP = 2.0**-11
# On the program's own data no element is allowed more than this many steps, however a nudge upsets it.
_MOST_STEPS, _LEAST_CAP = 8, 1e-3
# Without a dot or atomics, another order only flips a 16-bit rounding here and there, so the whole is held closer.
_FLIPS = 0.25
_SENTINEL = 8192.0  # A larger value may be a mask's -1e4 or -1e9, which must not lend its row an allowance.


@dataclass(frozen=True)
class _Allowed:
    typical: Tensor
    whole: float


class Tolerance:
    def __init__(self, replay: Replay, before: Tensors, after: Tensors, varied: Collection[str] = ()) -> None:
        """`after` is what the author's config made of the tensors to judge. The full gate changed the `varied`."""
        steps = _steps(before, varied, replay.traits.dots)
        floats = {label: _wide(tensor) for label, tensor in after.items() if tensor.is_floating_point()}
        errors = {label: torch.zeros_like(truth) for label, truth in floats.items()}
        for mixer in _MIXERS if steps and floats else ():
            nudged: Tensors = Copies().of(before)
            for label, step in steps.items():
                _nudge(unexpanded(nudged[label]), unexpanded(before[label]), step, mixer)
            nudged = replay.run_as_written(nudged).tensors
            for label, error in errors.items():
                distance = (nudged[label].to(error.dtype) - floats[label]).nan_to_num_(0.0, 0.0, 0.0)
                torch.hypot(error, distance.div_(len(_MIXERS) ** 0.5), out=error)
        cap = None if varied else max([_LEAST_CAP, *(_MOST_STEPS * step for step in steps.values())])
        narrow = any(before[label].itemsize == 2 for label in steps)
        share = _FLIPS if narrow and not (replay.traits.dots or replay.traits.atomics) else 1.0
        self._allowed = {
            label: _allow(error, floats[label], after[label].dtype, _terms(before, error), cap, share)
            for label, error in errors.items()
        }

    def objection(self, got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
        for label, theirs in expected.items():
            ours = got.get(label)
            if ours is None or ours.shape != theirs.shape:
                return f"{label} has another shape than the author's"
            if torch.equal(bits(ours), bits(theirs)):
                continue
            ours = _with_first_poison(ours, theirs)
            if theirs.itemsize > 1:
                extra = (bits(theirs) == poison(theirs.dtype, "fresh", 0)) & (bits(ours) != bits(theirs))
                if extra.any():
                    return f"{element(label, first_index(extra))} is written, and the author's config leaves it alone"
            ours, judge = self._judge(label, ours, theirs)
            if not all(map(bool, judge.signals(ours))):
                return judge.explain(label, ours, 0) or f"{label} differs from the author's"
        return None

    def _judge(self, label: str, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Expected]:
        if label not in self._allowed:
            return bits(ours), Exact(bits(theirs))
        truth, allowed = _wide(theirs), self._allowed[label]
        finite = truth.isfinite()
        return ours, Close(truth, allowed.typical, None if finite.all() else finite, allowed.whole, each=True)


def _with_first_poison(ours: Tensor, theirs: Tensor) -> Tensor:
    """Where neither side wrote to a tensor that it allocated, each holds the poison of its own round of the gate."""
    unwritten = bits(theirs) == poison(theirs.dtype, "fresh", 0)
    if not unwritten.any():
        return ours
    poisons = bits(theirs).new_tensor([poison(theirs.dtype, "fresh", round_) for round_ in range(ROUNDS)])
    return torch.where(unwritten & torch.isin(bits(ours), poisons), bits(theirs), bits(ours)).view(ours.dtype)


def changed(before: Tensors, after: Tensors) -> list[str]:
    return [
        label for label, was in before.items() if has_memory(was) and not torch.equal(bits(was), bits(after[label]))
    ]


def varied_floats(tensors: Tensors, besides: Collection[str] = ()) -> Tensors:
    """fp8 has no bit to spare."""
    floats = {label: t for label, t in tensors.items() if t.is_floating_point() and t.itemsize > 1 and has_memory(t)}
    return {label: tensor for label, tensor in floats.items() if label not in besides}


def _steps(tensors: Tensors, varied: Collection[str], dots: bool) -> dict[str, float]:
    """The relative nudge of each input. Whole numbers may be masks, counts or indices, and get none."""
    steps = {}
    for label, tensor in varied_floats(tensors).items():
        if label in varied or bool((tensor.frac().abs_() > 0).any()):  # a shift may round data to whole numbers
            tf32 = dots and tensor.is_cuda and tensor.dtype == torch.float32
            steps[label] = _TF32_STEP if tf32 else _FINE_STEPS.get(tensor.dtype, 0.75 * torch.finfo(tensor.dtype).eps)
    return steps


def _nudge(target: Tensor, source: Tensor, step: float, mixer: int) -> None:
    """Up or down by a hash of the magnitude, so that values which were equal, as a row's maximum is, stay so."""
    wide = _wide(source)
    sign = wide.abs().float().view(torch.int32).mul_(mixer).sign_().mul_(wide.abs() < _SENTINEL)
    target.copy_(torch.addcmul(wide, wide, sign.to(wide.dtype), value=step))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32).contiguous()


def _terms(inputs: Tensors, result: Tensor) -> int:
    """The most terms that one element is likely to be the sum of."""
    sides = [size for tensor in inputs.values() if tensor.ndim > 1 for size in tensor.shape]
    return max([1, *sides, *(tensor.numel() // result.numel() for tensor in inputs.values())])


def _allow(error: Tensor, truth: Tensor, dtype: torch.dtype, terms: int, cap: float | None, share: float) -> _Allowed:
    precision = Precision.of(dtype, [], [dtype], truth.device)
    size = truth.nan_to_num(0.0, 0.0, 0.0).abs_()
    if cap is not None:
        torch.minimum(error, torch.maximum(size, size.mean()).mul_(cap), out=error)
    torch.hypot(error, (size < _SENTINEL).mul(size).mul_(precision.fine), out=error)  # all there is, with no nudge
    typical = allowance.steadied(error, size, trusted=False)
    least = allowance.least(dtype, precision)
    floor = size.mul_(allowance.floor(dtype, precision) + precision.chain(terms))
    torch.hypot(typical, floor, out=typical).clamp_(min=least)
    torch.hypot(error.mul_(share), floor, out=error)
    torch.maximum(error, error.sign().mul_(least), out=error)
    return _Allowed(typical, float(torch.linalg.vector_norm(error.div_(typical))))
