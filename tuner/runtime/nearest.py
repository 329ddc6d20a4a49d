"""The tuned shape nearest to a new one, found in a k-d tree. The distance is the sum of the sizes' absolute log ratios.

`--format python` copies this file into the module that it writes, so it imports only the standard library.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from heapq import heappop, heappush
from math import inf, log, prod
from operator import or_
from typing import Any

_LEAF = 4  # shapes
_ROUNDING = 1e-9  # distances closer than this are compared again as fractions


class NearestShapes:
    """Each shape is a list of sizes, and has a bit. Shapes that share a bit can be ruled out together."""

    def __init__(self, shapes: Sequence[Sequence[int]], bits: Sequence[int]) -> None:
        self._shapes, self._bits = [[abs(size) or 1 for size in shape] for shape in shapes], bits
        self._axes = [axis for axis, sizes in enumerate(zip(*self._shapes)) if min(sizes) < max(sizes)]  # noqa: B905
        self._logs = [[log(shape[axis]) for axis in self._axes] for shape in self._shapes]
        self._root = self._node(list(range(len(shapes))))

    def _node(self, members: list[int]) -> tuple[Any, ...]:
        """Its members' bits, its bounding box, the axis that it splits or None, and its two halves or its members."""
        columns = zip(*(self._logs[member] for member in members))  # noqa: B905
        box = [(axis, min(column), max(column)) for axis, column in enumerate(columns)]
        if len(members) <= _LEAF or not box:
            return reduce(or_, (self._bits[member] for member in members)), box, None, members
        axis = max(box, key=lambda side: side[2] - side[1])[0]
        members.sort(key=lambda member: self._logs[member][axis])
        low, high = self._node(members[: len(members) // 2]), self._node(members[len(members) // 2 :])
        return low[0] | high[0], box, axis, (low, low[1][axis][2], high[1][axis][1], high)

    def find(self, sizes: Sequence[int], refuse: Callable[[int], int]) -> int | None:
        """The position of the nearest shape that is not refused. Ties go to the smaller shape, then to the first.

        `refuse` takes a position. It returns 0 to accept that shape, or else the bits of all that it rules out.
        """
        sizes = [abs(size) or 1 for size in sizes]
        logs, wanted = [log(sizes[axis]) for axis in self._axes], -1
        # Lower bounds of nodes, and distances of shapes. The last item of each entry makes it comparable.
        nodes: list[tuple[float, int, Any]] = [(0.0, 0, self._root)]
        shapes: list[tuple[float, int]] = [(inf, -1)]
        while True:
            while nodes and nodes[0][0] <= shapes[0][0] + _ROUNDING:
                if (node := heappop(nodes)[2])[0] & wanted:
                    self._open(node, logs, wanted, nodes, shapes)
            distance, first = heappop(shapes)
            if first < 0:
                return None
            tied = [first]
            while shapes[0][0] <= distance + _ROUNDING:
                tied.append(heappop(shapes)[1])
            if len(tied) > 1:
                tied.sort(key=lambda position: self._rank(position, sizes))
            for position in tied:
                if self._bits[position] & wanted:
                    if not (refused := refuse(position)):
                        return position
                    wanted &= ~refused

    def _open(self, node: Any, logs: list[float], wanted: int, nodes: list[Any], shapes: list[Any]) -> None:
        """Queues the shapes of the node's nearest leaf, and each half that is passed on the way there."""
        bound = 0.0
        for axis, low, high in node[1]:
            bound += low - at if (at := logs[axis]) < low else at - high if at > high else 0.0
        if bound > shapes[0][0] + _ROUNDING:
            heappush(nodes, (bound, id(node), node))
            return
        while (axis := node[2]) is not None:
            lower, end, start, upper = node[3]
            at = logs[axis]
            node, other, gap = (lower, upper, start - at) if at - end <= start - at else (upper, lower, at - end)
            heappush(nodes, (gap if gap > bound else bound, id(other), other))
            if not node[0] & wanted:
                return
        for position in node[3]:
            distance = 0.0
            for ours, theirs in zip(logs, self._logs[position]):  # noqa: B905
                distance += abs(ours - theirs)
            heappush(shapes, (distance, position))

    def _rank(self, position: int, sizes: list[int]) -> tuple[Fraction, int, int]:
        """The product of the ratios orders as the sum of their logs does, and has no rounding to break a tie."""
        tuned = self._shapes[position]
        return Fraction(prod(map(max, tuned, sizes)), prod(map(min, tuned, sizes))), prod(tuned), position
