"""The tuned shape nearest to a new one, found in a k-d tree. The distance is the sum of the sizes' absolute log ratios.

`--format python` copies this file into the module that it writes, so it imports only the standard library.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from heapq import heappop, heappush
from math import dist, inf, log, prod
from operator import or_, sub
from typing import Any

_LEAF = 6  # shapes
_FAR = 1.0  # from a box this far away, a split says little of which half is nearer
_SMALL = 256  # shapes, among which another search costs less than asking about the examples
_MAX_EXAMPLES = 32  # shapes, each with a bit of its own
_ROUNDING = 1e-9  # distances closer than this are compared again as fractions


class NearestShapes:
    """Each shape is a list of sizes, and has a bit. Shapes that share a bit can be ruled out together."""

    def __init__(self, shapes: Sequence[Sequence[int]], bits: Sequence[int]) -> None:
        self._shapes, self._bits = [[abs(size) or 1 for size in shape] for shape in shapes], bits
        self._axes = [axis for axis, sizes in enumerate(zip(*self._shapes)) if min(sizes) < max(sizes)]  # noqa: B905
        self._logs = [tuple(log(shape[axis]) for axis in self._axes) for shape in self._shapes]
        examples = list({bit: position for position, bit in enumerate(bits)}.values())
        self._examples = examples[:_MAX_EXAMPLES] if len(shapes) > _SMALL else []
        self._root = self._node(list(range(len(shapes))))

    def _node(self, members: list[int]) -> tuple[Any, ...]:
        """Its members' bits, its bounding box, the axis that it splits or None, and its members or its two halves.

        Between the halves lie the end of the first and the start of the second.
        """
        columns = zip(*(self._logs[member] for member in members))  # noqa: B905
        box = tuple((axis, min(column), max(column)) for axis, column in enumerate(columns))
        if len(members) <= _LEAF or not box:
            leaf = tuple((self._logs[member], self._bits[member], member) for member in members)
            return reduce(or_, (bit for _, bit, _ in leaf)), box, None, leaf
        axis = max(box, key=lambda side: side[2] - side[1])[0]
        members.sort(key=lambda member: self._logs[member][axis])
        low, high = self._node(members[: len(members) // 2]), self._node(members[len(members) // 2 :])
        return low[0] | high[0], box, axis, low, low[1][axis][2], high[1][axis][1], high

    def find(self, sizes: Sequence[int], refuse: Callable[[int], int]) -> int | None:
        """The position of the nearest shape that is not refused. Ties go to the smaller shape, then to the first.

        `refuse` takes a position. It returns 0 to accept that shape, or else the bits of all that it rules out.
        """
        logs, wanted, refusals = tuple([log(abs(sizes[axis]) or 1) for axis in self._axes]), -1, 0
        while tied := self._nearest(logs, wanted):
            position = min(tied, key=lambda each: self._rank(each, sizes)) if len(tied) > 1 else tied[0]
            if not (refused := refuse(position)):
                return position
            wanted, refusals = wanted & ~refused, refusals + 1
            # Few shapes may serve this one, and asking about each bit is quicker than searching for each.
            for example in self._examples if refusals == 2 else ():
                if self._bits[example] & wanted:
                    wanted &= ~refuse(example)
        return None

    def _nearest(self, logs: tuple[float, ...], wanted: int) -> list[int]:
        """The shapes with a wanted bit that are within rounding of the least distance."""
        limit = inf
        found: list[tuple[float, int]] = []
        pending = [(0.0, 0, self._root)]  # each with a lower bound of its distance, and an id that breaks ties
        while pending and pending[0][0] <= limit:
            node, bound, passed = heappop(pending)[2], 0.0, []
            for axis, low, high in node[1]:
                bound += low - at if (at := logs[axis]) < low else at - high if at > high else 0.0
            if bound > limit:
                continue
            while node[0] & wanted and node[2] is not None:
                _, _, axis, lower, end, start, upper = node
                at = logs[axis]
                node, other, gap = (lower, upper, start - at) if at - end <= start - at else (upper, lower, at - end)
                passed.append((gap, other))
                if found and bound > _FAR:
                    passed.append((bound, node))
                    break
            else:
                for point, bit, position in node[3] if node[0] & wanted else ():
                    # The straight line is never longer, and is quicker to find.
                    if dist(logs, point) <= limit and bit & wanted:
                        found.append((distance := sum(map(abs, map(sub, logs, point))), position))
                        limit = min(limit, distance + _ROUNDING)
            for gap, other in passed:
                if gap <= limit:
                    heappush(pending, (gap if gap > bound else bound, id(other), other))
        return [position for distance, position in found if distance <= limit]

    def _rank(self, position: int, sizes: Sequence[int]) -> tuple[Fraction, int, int]:
        """The product of the ratios orders as the sum of their logs does, and has no rounding to break a tie."""
        tuned, sizes = self._shapes[position], [abs(size) or 1 for size in sizes]
        return Fraction(prod(map(max, tuned, sizes)), prod(map(min, tuned, sizes))), prod(tuned), position
