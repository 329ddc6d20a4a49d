"""Choosing among exported entries. Every process makes the same choice, and nothing is measured."""

from collections.abc import Collection, Iterable
from fractions import Fraction

from tuner.core.task import Shape
from tuner.formats.config_file import Entry


def may_serve(tuned: Shape, shape: Shape, exact: Collection[str]) -> bool:
    """Whether the shapes differ only in integers that may be approximated."""
    return tuned.keys() == shape.keys() and all(
        tuned[name] == value or (type(value) is type(tuned[name]) is int and name not in exact)
        for name, value in shape.items()
    )


def nearest_first(entries: Iterable[Entry], shape: Shape, dtype: str, exact: Collection[str]) -> list[Entry]:
    """The entries that may serve a shape: its own, then by distance, with ties to the smaller shape."""
    sizes = [name for name, value in shape.items() if type(value) is int]
    ranked = []
    for entry in entries:
        tuned = entry.shape
        if entry.dtype != dtype or not may_serve(tuned, shape, exact):
            continue
        # The product of the ratios orders as the sum of their logs does, and has no rounding to break a tie.
        distance, volume = Fraction(1), 1
        for name in sizes:
            theirs, ours = max(abs(int(tuned[name])), 1), max(abs(int(shape[name])), 1)
            distance *= Fraction(max(theirs, ours), min(theirs, ours))
            volume *= theirs
        ranked.append(((tuned != shape, distance, volume, entry.order), entry))
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]
