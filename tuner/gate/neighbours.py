"""Ragged shapes near a tuned one, which the runtime would serve with the same config."""

from collections.abc import Callable, Collection
from itertools import cycle

from tuner.core.task import Shape

_ALIGNMENTS = (2, 4, 8, 16, 32, 64, 128, 256)
# Triton compiles one binary for all sizes that are multiples of this.
_ALIGNED = 16


def neighbours(shape: Shape, exact: Collection[str], allowed: Callable[[Shape], bool]) -> list[Shape]:
    """At most three: every dimension a little smaller, a little larger, and smaller but as aligned as it was."""
    sizes = {name: value for name, value in shape.items() if type(value) is int and name not in exact and value >= 0}
    # Each dimension has its own step, so that a square shape stops being square.
    odd = dict(zip(sizes, cycle((1, 3, 5, 7))))
    plans = [{name: [sign * step for step in (odd[name], 1, *_ALIGNMENTS)] for name in sizes} for sign in (-1, 1)]
    plans.append({name: [-_ALIGNED] for name, value in sizes.items() if value % _ALIGNED == 0})
    found: list[Shape] = []
    for plan in plans:
        near = dict(shape)
        for name, steps in plan.items():
            tries = ({**near, name: sizes[name] + step} for step in steps if -sizes[name] < step <= max(sizes[name], 8))
            near = next(filter(allowed, tries), near)
        if near != shape and near not in found:
            found.append(near)
    return found
