"""Which config a launch takes from the tuned ones, when it has no pin of its own. docs/capture.md states the rule."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tuner.core.space import check_value
from tuner.core.task import Config, Shape
from tuner.formats.config_file import Entry

NOTE = "nearby"  # the key of a pin file's entry that holds a `Nearby`
MIN_SHAPES = 3  # at which a winner must have passed the gate
_UNLIKE = 100.0  # the distance of sizes that cannot be compared


@dataclass(frozen=True)
class Evidence:
    """The shapes of one family at which a winner passed the gate. It failed at none."""

    config: Config
    passed: list[list[int]]  # the sizes of each

    def covers(self, sizes: Sequence[int], tiles: Iterable[tuple[int, int]]) -> bool:
        """`tiles` are the integer constants that the winner changes: its own value of each, and the author's."""
        if len(self.passed) < MIN_SHAPES or any(len(each) != len(sizes) for each in self.passed):
            return False
        # A block may have to cover a row, or to fit in one.
        below = any(all(a <= b for a, b in zip(each, sizes, strict=True)) for each in self.passed)
        above = any(all(a >= b for a, b in zip(each, sizes, strict=True)) for each in self.passed)
        columns = zip(sizes, zip(*self.passed, strict=True), strict=True)
        varied = [(size, seen) for size, seen in columns if len(set(seen)) > 1]
        return below and above and all(_masks_are_shown(ours, theirs, varied) for ours, theirs in tiles)


def _masks_are_shown(ours: int, theirs: int, varied: Sequence[tuple[int, tuple[int, ...]]]) -> bool:
    """Whether the sizes that were `seen` end in a partial tile in every way that the new ones do."""
    # Sizes that were always equal, as those of queries and keys may be, show nothing of an offset between them.
    if len(set(varied)) > len({seen for _, seen in varied}):
        return False
    for size, seen in varied:
        # The kernel may divide its tile, or a size, by a power of two.
        if size % math.gcd(ours << 63, *seen):
            return False
        # It may drop its masks where the author's tile divides the size.
        if size % ours and not size % theirs and not any(each % ours and not each % theirs for each in seen):
            return False
    return ours == 1 or any(each % ours for _, seen in varied for each in seen)


@dataclass(frozen=True)
class Nearby:
    """What a pin knows that serves other shapes."""

    family: str | None = None
    sizes: list[int] = field(default_factory=list)
    authors: list[Config] = field(default_factory=list)  # their own configs, fastest first
    launches: list[str] = field(default_factory=list)  # of a call: each kernel's source, a hyphen and the family
    evidence: Evidence | None = None

    @cached_property
    def kernels(self) -> set[str]:
        """The source of each kernel that a call launches."""
        return {launch.partition("-")[0] for launch in self.launches}

    @classmethod
    def of(cls, entry: Entry) -> "Nearby":
        """An older or a damaged note says nothing, and evidence holds only for the config that it names."""
        try:
            note = entry.notes[NOTE]
            authors = [{name: check_value(name, value) for name, value in each.items()} for each in note["authors"]]
            evidence = None
            if (given := note.get("evidence")) and given["config"] == entry.config:
                evidence = Evidence(entry.config, [[*map(_integer, each)] for each in given["passed"]])
            launches = [*map(str, note["launches"])]
            return cls(note["family"], [*map(_integer, note["sizes"])], authors, launches, evidence)
        except Exception:
            return cls()


def _integer(value: Any) -> int:
    if type(value) is not int:
        raise ValueError(value)
    return value


@dataclass(frozen=True)
class Pin:
    entry: Entry

    @cached_property
    def nearby(self) -> Nearby:
        return Nearby.of(self.entry)

    @cached_property
    def shown(self) -> Mapping[str, float]:
        return _logarithms(self.entry.shape)


def nearest_first(pins: Iterable[Pin], family: str, dtype: str, shape: Shape) -> list[Pin]:
    """By family, then by dtype, then by the ratios of the dimensions that are shown. The id breaks ties."""
    ours = _logarithms(shape)

    def distance(pin: Pin) -> tuple[bool, bool, float, str]:
        theirs = pin.shown
        apart = sum(abs(value - theirs[name]) if name in theirs else _UNLIKE for name, value in ours.items())
        return pin.nearby.family != family, pin.entry.dtype != dtype, apart, str(pin.entry.shape.get("id"))

    return sorted(pins, key=distance)


def _logarithms(shape: Shape) -> dict[str, float]:
    """Of each dimension. `size=2x64` has two."""
    parts = ((name, str(value).split("x")) for name, value in shape.items() if name != "id")
    numbers = ((f"{name}{at}", part) for name, each in parts for at, part in enumerate(each) if part.isdecimal())
    return {name: math.log2(1 + int(part[:30])) for name, part in numbers}
