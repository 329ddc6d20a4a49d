"""Ranges of sizes in a shape, such as `M=1..8192`. A shape holds a range as that text."""

import math
import random
import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice, product

from tuner.core.errors import TunerError
from tuner.core.task import Shape

_RANGE = re.compile(r"([0-9]{1,19})\.\.([0-9]{1,19})(?::([0-9]{1,19}))?")
_MAX_SIZE = 2**63 - 2
_MAX_CORNERS = 64
# Half the draws are multiples of 16, as programs' sizes often are, and Triton compiles other code for those.
_ALIGNMENTS = (1, 1, 1, 1, 16, 16, 64, 128)


def is_range(value: object) -> bool:
    return isinstance(value, str) and _RANGE.fullmatch(value) is not None


def has_range(shape: Mapping[str, object]) -> bool:
    return any(map(is_range, shape.values()))


def ranges_in(shape: Mapping[str, object]) -> dict[str, range]:
    """The dimensions that are written `FIRST..LAST` or `FIRST..LAST:STEP`. Both ends are included."""
    found = {}
    for name, value in shape.items():
        if isinstance(value, str) and (written := _RANGE.fullmatch(value)):
            first, last, step = map(int, written.groups("1"))
            if last > _MAX_SIZE:
                raise TunerError(f"{name} is larger than the limit of 2^63 - 1")
            if first > last:
                raise TunerError(f"{name} is {value}; write the smaller end first, as in {last}..{first}")
            if not step or (last - first) % step:
                raise TunerError(f"{name} is {value}, but steps of {step} from {first} do not reach {last}")
            found[name] = range(first, last + 1, step)
    return found


def overlaps(shape: Shape, other: Shape) -> bool:
    """Whether some of `other` lies within `shape`. It may have more dimensions. Of two ranges only the ends count."""
    ours, theirs = ranges_in(shape), ranges_in(other)

    def agree(name: str) -> bool:
        if name in ours and name in theirs:
            return ours[name][0] <= theirs[name][-1] and theirs[name][0] <= ours[name][-1]
        if name in ours or name in theirs:
            sizes, size = (ours[name], other[name]) if name in ours else (theirs[name], shape[name])
            return type(size) is int and size in sizes
        return shape[name] == other[name]

    return shape.keys() <= other.keys() and all(map(agree, shape))


def draw_shapes(shape: Shape, count: int, seed: int = 0) -> list[tuple[Shape, int]]:
    """About `count` shapes within the ranges, in order, each with the number of times that it was drawn.

    The corners are always among them, and so is every shape if there are no more than `count`.
    """
    ranges, rng = ranges_in(shape), random.Random(seed)
    # Half the shapes are log-uniform in all their sizes and half uniform, so that small and large ones are both common.
    kinds = (number % 2 == 0 for number in range(count if ranges else 0))
    drawn = Counter(tuple(_draw(sizes, by_logarithm, rng) for sizes in ranges.values()) for by_logarithm in kinds)
    if math.prod(map(len, ranges.values())) <= count:
        drawn.update(product(*ranges.values()))
    else:
        drawn.update(islice(product(*((sizes[0], sizes[-1]) for sizes in ranges.values())), _MAX_CORNERS))
        drawn[tuple(sizes[-1] for sizes in ranges.values())] += 1
    return [(shape | dict(zip(ranges, sizes, strict=True)), times) for sizes, times in sorted(drawn.items())]


def _draw(sizes: range, by_logarithm: bool, rng: random.Random) -> int:
    low, high, at = max(sizes[0], 1), sizes[-1] + sizes.step, rng.random()
    size = int(low * (high / low) ** at if by_logarithm else low + (high - low) * at)
    aligned = size + -size % (alignment := rng.choice(_ALIGNMENTS))
    if aligned in sizes and size >= alignment:
        return aligned
    return sizes[max(0, min((size - sizes[0]) // sizes.step, len(sizes) - 1))]


def alignment_of(size: int, most: int) -> int:
    """The largest power of 2 that divides the size, up to `most`."""
    return math.gcd(size, most)
