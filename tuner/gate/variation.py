"""Inputs made large, small, far from zero, or full of ties."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

from tuner.core.errors import TunerError, choices
from tuner.core.template import Arguments, Template
from tuner.gate.reference import named
from tuner.gate.storage import Copies, has_memory, unexpanded
from tuner.gate.tree import tensors_in

# With more zeros than this share, they are taken for structure, such as a triangle or padding, and are kept.
_SPARSE = 0.1
# Larger inputs get no ties, since judging those takes several float64 copies.
_MAX_TIED = 2**28
# The keyword argument that gradients.py adds to a call. A backward pass is linear in it, so it is never varied.
RESULT_GRADIENTS = "gradients_of_results"


@dataclass(frozen=True)
class Variation:
    scale: float = 1.0
    offset: float = 0.0  # times the mean magnitude, where that is over 1
    alternate: bool = False  # every second input gets the opposite offset
    centred: bool = False  # data of one sign loses its mean: only sums that cancel show a narrow accumulator
    ties: Literal["zero rows", "zeros", "no zeros"] | None = None  # rounded to a few distinct values
    unused: float | None = None  # what to put in the elements that the reference never uses; see unused.py

    def __str__(self) -> str:
        if self.unused is not None:
            fill = "NaN" if math.isnan(self.unused) else "large values"
            return f"with {fill} in the input elements that the reference never uses"
        if self.ties:
            return "with ties in the inputs" if self.ties == "no zeros" else "with ties and exact zeros in the inputs"
        if self.centred:
            return "with the inputs centred on zero"
        if self.alternate:
            return f"with the inputs shifted by {self.offset:+g} and {-self.offset:+g} in turn"
        return (
            f"with the inputs shifted by {self.offset:+g}" if self.offset else f"with the inputs times {self.scale:g}"
        )

    @property
    def enlarges(self) -> bool:
        return self.scale > 1 or self.offset != 0

    @property
    def is_special(self) -> bool:
        """Whether it makes values that random data never has, and that a `compare` may not be written for."""
        return self.ties is not None or self.unused is not None

    def apply(self, template: Template, arguments: Arguments, derived: Collection[UntypedStorage]) -> Arguments:
        """Varied copies of the arguments. The originals stay, since `inputs` may keep them."""
        varied: Arguments = Copies().of(arguments)
        sources, targets = _candidates(template, arguments), _candidates(template, varied)
        chosen = [index for index in _chosen(template, sources) if sources[index].untyped_storage() not in derived]
        if self.centred:
            chosen = [index for index in chosen if not _is_signed(sources[index])]
        if not chosen or (self.ties and max(source.numel() for source in sources) > _MAX_TIED):
            raise TunerError("no input may be varied")
        for turn, index in enumerate(chosen):
            source, target = sources[index], targets[index]
            if self.ties:
                self._round_coarsely(source, target, turn)
                continue
            if not (offset := self._offset(source, turn)):
                torch.mul(source, self.scale, out=target)
                continue
            torch.add(source, offset, out=target)
            if source.sign().abs_().mean() < 1 - _SPARSE:
                target.mul_(source != 0)
        return varied

    def _round_coarsely(self, source: Tensor, target: Tensor, turn: int) -> None:
        """Rounds to multiples of a power of two. Normal data gets about 15 values, and a fifth of it becomes zero."""
        step = 2.0 ** (math.frexp(_magnitude(source))[1] - 1)
        steps = source.double().div(step) if source.itemsize == 8 else source.float().div(step)
        steps = steps.abs().ceil_().copysign_(steps) if self.ties == "no zeros" else steps.round_()
        target.copy_(steps.mul_(step).add_(0.0))  # adding 0.0 turns -0.0 into 0.0
        if self.ties == "zero rows" and target.ndim > 1 and target.shape[-2] > 2:
            target[(0,) * (target.ndim - 2)][turn % target.shape[-2]] = 0

    def _offset(self, source: Tensor, turn: int) -> float:
        if self.centred:
            return -float(source.nan_to_num(0.0, 0.0, 0.0).mean())
        if not self.offset:
            return 0.0
        return self.offset * max(_magnitude(source), 1) * (-1 if self.alternate and turn % 2 else 1)


def variable_arguments(template: Template, arguments: Arguments) -> list[object]:
    """The arguments that `vary` names, or all."""
    values = named(template, arguments)
    values.pop(RESULT_GRADIENTS, None)
    names = list(values)
    if template.vary is None:
        return list(values.values())
    known: list[object] = [*names, *range(len(names))]
    for name in template.vary:
        if name not in known:
            raise TunerError(f"`vary` of {template.name} names no argument {name!r}; {choices(str(name), names)}")
    return [value for position, (name, value) in enumerate(values.items()) if {name, position} & set(template.vary)]


def free_tensors(template: Template, arguments: Arguments) -> list[Tensor]:
    """The tensors that a variation changes, unless they are derived from each other."""
    candidates = _candidates(template, arguments)
    return [candidates[index] for index in _chosen(template, candidates)]


def _chosen(template: Template, candidates: list[Tensor]) -> list[int]:
    return _free_to_vary(candidates) if template.vary is None else list(range(len(candidates)))


def _candidates(template: Template, arguments: Arguments) -> list[Tensor]:
    """The tensors that could be varied: not integers, which may be indices, nor fp8, whose range is too small."""
    tensors = tensors_in(variable_arguments(template, arguments))
    return [unexpanded(t) for t in tensors if t.is_floating_point() and t.itemsize > 1 and has_memory(t)]


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num_(0.0, 0.0).mean())


def _is_signed(tensor: Tensor) -> bool:
    low, high = tensor.aminmax()
    return float(low) < 0 < float(high)


def _free_to_vary(tensors: list[Tensor]) -> list[int]:
    """Which to vary by default. Beside signed data, a tensor of one sign is taken for weights or a mask, and kept."""
    ranges = [(float(low), float(high)) for low, high in (t.nan_to_num(0.0, 0.0, 0.0).aminmax() for t in tensors)]
    signed = [low < 0 < high for low, high in ranges]
    largest = max((tensor.numel() for tensor, both in zip(tensors, signed, strict=True) if both), default=0)
    return [
        index
        for index, (low, high) in enumerate(ranges)
        if signed[index] or (tensors[index].numel() > largest and low < high)
    ]
