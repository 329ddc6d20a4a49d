"""What the results must be: a fast test for each kind of result, and the message for a failure."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from tuner.gate.poison import poison
from tuner.gate.storage import bits
from tuner.gate.wording import Index, element, first_index, unravel

_PEAK = 7.0
# A margin for random variation in the norm. It matters only for a small result.
_NORM_MARGIN = 3.0
# Elements checked at a time, which limits the size of temporaries.
_CHUNK = 2**26


class Expected(ABC):
    held: list[Tensor]

    @abstractmethod
    def signals(self, got: Tensor) -> list[Tensor]:
        """Booleans on the device, all true if `got` is right. Nothing waits for the device."""

    @abstractmethod
    def explain(self, label: str, got: Tensor, round_: int) -> str | None:
        """Why `got` is wrong, if it is."""


class Exact(Expected):
    """Integers. An element may lie between `low` and `high` where rounding could change a decision."""

    def __init__(self, truth: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> None:
        self._truth, self._bounds = truth, bounds
        self.held = [truth, *(bounds or ())]

    def _right(self, got: Tensor) -> Tensor:
        return got == self._truth if self._bounds is None else (got >= self._bounds[0]) & (got <= self._bounds[1])

    def signals(self, got: Tensor) -> list[Tensor]:
        return [self._right(got).all()]

    def explain(self, label: str, got: Tensor, round_: int) -> str | None:
        wrong = ~self._right(got)
        if not wrong.any():
            return None
        index = first_index(wrong)
        found = f"{element(label, index)} is {got[index].item()}, expected {self._truth[index].item()}"
        return found + _extent(int(wrong.count_nonzero()), got) + _hint(got, index, round_)


class Close(Expected):
    """Floats. In units of their typical errors, each must be within `_PEAK`, and all within a norm of `whole`."""

    def __init__(self, truth: Tensor, typical: Tensor, finite: Tensor | None, whole: float, each: bool) -> None:
        self._truth, self._typical = truth.view(-1), typical.view(-1)
        self._finite = None if finite is None else finite.view(-1)
        self._limit = whole + _NORM_MARGIN
        self._peak = _PEAK if each else self._limit
        self.held = [truth, typical, *([] if finite is None else [finite])]

    def _ratios(self, got: Tensor) -> Iterator[Tensor]:
        """Errors in units of the typical one, a chunk at a time. An unexpected NaN or infinity stays one."""
        values = got.reshape(-1)
        for start in range(0, len(values), _CHUNK):
            part = slice(start, start + _CHUNK)
            found, truth = values[part], self._truth[part]
            found = found.to(truth.dtype) if found.itemsize == 1 else found  # fp8 has no arithmetic
            ratio = (found - truth).div_(self._typical[part])
            if self._finite is not None:
                ratio.masked_fill_(~self._finite[part] & ((found == truth) | (found.isnan() & truth.isnan())), 0)
            yield ratio

    def signals(self, got: Tensor) -> list[Tensor]:
        signals, whole = [], None
        for ratio in self._ratios(got):
            signals.append(torch.linalg.vector_norm(ratio, torch.inf) <= self._peak)
            norm = torch.linalg.vector_norm(ratio)
            whole = norm if whole is None else torch.hypot(whole, norm)
        return signals if whole is None else [*signals, whole <= self._limit]

    def explain(self, label: str, got: Tensor, round_: int) -> str | None:
        worst, position, wrong, squares = -1.0, 0, 0, 0.0
        for number, ratio in enumerate(self._ratios(got)):
            squares += float(torch.linalg.vector_norm(ratio)) ** 2
            ratio.abs_().nan_to_num_(torch.inf, torch.inf)
            wrong += int((ratio > self._peak).count_nonzero())
            at = int(ratio.argmax())
            if float(ratio[at]) > worst:
                worst, position = float(ratio[at]), number * _CHUNK + at
        if not wrong and squares**0.5 <= self._limit:
            return None
        index, truth = unravel(position, got.shape), float(self._truth[position])
        digits = 5 if got.itemsize <= 2 else 8
        found = f"{element(label, index)} is {float(got[index]):.{digits}g}, expected {truth:.{digits}g}"
        if not wrong:
            times = squares**0.5 / self._limit
            return f"{label} is imprecise as a whole, with {times:.2f} times the allowed error; at worst {found}"
        if worst < torch.inf:
            found += f" (allowed error {self._peak * float(self._typical[position]):.2g})"
        return found + _extent(wrong, got) + _hint(got, index, round_)


class Masked(Expected):
    """Judges all elements but the `ignored`."""

    def __init__(self, inner: Expected, ignored: Tensor, right: Tensor) -> None:
        self._inner, self._ignored, self._right = inner, ignored, right
        self.held = [*inner.held, ignored, right]

    def _patched(self, got: Tensor) -> Tensor:
        return torch.where(self._ignored, bits(self._right.to(got.dtype)), bits(got)).view(got.dtype)

    def signals(self, got: Tensor) -> list[Tensor]:
        return self._inner.signals(self._patched(got))

    def explain(self, label: str, got: Tensor, round_: int) -> str | None:
        return self._inner.explain(label, self._patched(got), round_)


def _extent(wrong: int, got: Tensor) -> str:
    return f"; {wrong} of {got.numel()} elements are wrong" if wrong > 1 else ""


def _hint(got: Tensor, index: Index, round_: int) -> str:
    value = got[index]
    if got.itemsize > 1 and int(bits(value)) == poison(got.dtype, "fresh", round_):
        return "; it comes from memory that was never written"
    if got.is_floating_point() and not abs(float(value)) < 0.5 * torch.finfo(got.dtype).max:
        return "; look for an overflow, or a read outside an input or of unwritten memory"
    return ""
