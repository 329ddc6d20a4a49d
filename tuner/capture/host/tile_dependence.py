"""How a value in a kernel depends on one tile, and how arithmetic changes that.

A tile's start plus a place in the tile is a position, which is the same whatever the tile is. So is all that is
computed from positions and from what is loaded at them. Everything else that follows from the tile is marked.

A *sweep* is what goes from tile to tile: a program's index or a loop, named by its node or its axis.
"""

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields, replace
from enum import Enum
from itertools import zip_longest
from typing import Any

from tuner.capture.host.kernel_walk import NONE, UNKNOWN, Described

Sweeps = frozenset[Hashable]
LANES = "lanes"  # on an axis: an `arange` of the tile that no start has been added to
ROUNDED = "rounded"  # the sweep of a length that was rounded to whole tiles
MERGED = "merged"  # the sweep over partial results that were stored


class Mark(Enum):
    """The first of a value's marks is the one to report."""

    UNIT = "loaded values that are counted in tiles"
    LIMIT = "a limit on a tile's partial result"
    UNMERGED = "partial results that do not add up to a whole"
    TIE = "which element is the extreme of its tile"
    NARROW = "a tile's partial result that is rounded, or may overflow"
    ORDER = "the order of the elements in a tile"
    SCAN = "a scan that starts anew in each tile"
    SHIFTED = "a distance that is counted in tiles"
    NUMBER = "a tile's number"
    PICKED = "which tile an element is in"
    PLACE = "a place in a tile"
    COUNT = "the number of tiles"
    END = "where a tile ends"
    MULTIPLE = "a multiple of the tile"
    SIZE = "the tile's size"


IN_TILES = frozenset([Mark.NUMBER, Mark.COUNT])


@dataclass(frozen=True)
class Value(Described):
    number: int | None = None  # an integer's value in the recorded launch
    axes: tuple[Sweeps, ...] = ()  # for each axis of a block, the sweeps whose positions lie along it
    marks: frozenset[Mark] = NONE
    starts: Sweeps = NONE  # it holds the starts of these, with no place in the tile
    partial: Sweeps = NONE  # it holds a reduction over one tile of these
    kinds: frozenset[str] = NONE  # of those reductions: "sum", "max" or "min"
    indices: Sweeps = NONE  # the programs' and loops' indices in it that no tile has scaled
    moving: frozenset[Hashable] = NONE  # all the loops, and the other tiles' lanes, that it follows from
    data: frozenset[str] = NONE  # the arguments that it was loaded from, and those that differ between calls
    given: frozenset[Hashable] = NONE  # the other arguments, the literals, and the bounds that were loaded
    pointers: frozenset[str] = NONE
    bounded: bool = False  # a block pointer, which masks its own edges

    @property
    def sweeps(self) -> Sweeps:
        return NONE.union(*self.axes) - {LANES}

    @property
    def has_lanes(self) -> bool:
        return any(LANES in axis for axis in self.axes)

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same in every program, at every turn of a loop, on any data."""
        return not (self.axes or self.starts or self.indices or self.moving or self.data)

    @property
    def is_size(self) -> bool:
        return Mark.SIZE in self.marks and not (self.starts or self.axes)

    def marked(self, *marks: Mark) -> "Value":
        return replace(self, marks=self.marks.union(marks))

    def without(self, *marks: Mark) -> "Value":
        return replace(self, marks=self.marks.difference(marks))

    def dependence(self) -> str | None:
        """What about the tile it depends on, besides partial results."""
        own = self.marks | ({Mark.PLACE} if self.has_lanes else NONE)
        return next((mark.value for mark in Mark if mark in own), "where a tile starts" if self.starts else None)


_SETS = [each.name for each in fields(Value) if each.default is NONE]


def joined(values: Iterable[Value]) -> Value:
    parts = list(values)
    sets: dict[str, Any] = {name: NONE.union(*(getattr(part, name) for part in parts)) for name in _SETS}
    aligned = zip_longest(*(reversed(part.axes) for part in parts), fillvalue=NONE)
    axes = tuple(NONE.union(*each) for each in aligned)[::-1]
    return Value(axes=axes, bounded=any(part.bounded for part in parts), **sets)


def added(left: Value, right: Value, op: ast.AST) -> Value:
    """A sum or a difference. For a comparison or a limit the `op` is another node."""
    result, is_sum = joined([left, right]), isinstance(op, ast.Add)
    for own, other in ((left, right), (right, left)):
        if own.marks & IN_TILES and not other.marks & IN_TILES and other.number != 0 and not other.pointers:
            if other.number == 1 and (is_sum or Mark.NUMBER not in own.marks):
                result = result.marked(Mark.END) if Mark.NUMBER in own.marks else result
            elif own is right and isinstance(op, ast.Sub) and other.is_fixed:  # the tiles in reverse order
                continue
            elif other.is_fixed or (other.data and not other.moving):
                result = result.marked(Mark.SHIFTED)
        if Mark.SCAN in own.marks and other.partial and Mark.SCAN not in other.marks:  # the total of the earlier tiles
            result = replace(result.without(Mark.SCAN), partial=NONE, kinds=NONE)
        if own.is_size and not (other.is_fixed and other.constant is not UNKNOWN and (other.number or 0) <= 1):
            result = result.without(Mark.SIZE).marked(Mark.MULTIPLE if other.is_size else Mark.END)
    if isinstance(op, ast.Sub) and left.starts and right.is_size:
        result = result.marked(Mark.SHIFTED)
    return positioned(result) if left.starts or right.starts else result


def positioned(value: Value) -> Value:
    """A start and a place in the tile make a position. A position in one tile and a start make one in another."""
    if value.has_lanes:
        axes = tuple(axis - {LANES} | value.starts if LANES in axis else axis for axis in value.axes)
    elif Mark.PLACE in value.marks:
        return replace(value.without(Mark.PLACE), starts=NONE)
    elif value.sweeps:
        axes = tuple(axis and axis | value.starts for axis in value.axes)
    else:
        return value
    return replace(value.without(Mark.PLACE) if value.has_lanes else value, axes=axes, starts=NONE)


def scaled(value: Value, size: Value) -> Value:
    """A product with the tile's size."""
    result = joined([value, size])
    if value.indices or value.marks & IN_TILES:
        result = replace(result, indices=NONE, starts=result.starts | (value.indices or {ROUNDED}))
        return result.without(Mark.SIZE, Mark.MULTIPLE, *IN_TILES)
    if value.data:
        return result.marked(Mark.UNIT)
    return result if value.number == 1 else result.marked(Mark.MULTIPLE)


def divided_by_size(node: ast.AST, value: Value, size: Value, remainder: bool) -> Value:
    result = replace(joined([value, size]), starts=NONE, marks=value.marks - {Mark.SIZE, Mark.MULTIPLE, Mark.END})
    if remainder and value.has_lanes:  # as in `(lanes + 1) % BLOCK`
        return result.marked(Mark.ORDER)
    if remainder:
        result = replace(result, indices=NONE, marks=result.marks - IN_TILES)
        return result.marked(Mark.UNIT if value.data and not (value.indices or value.moving) else Mark.PLACE)
    if value.is_size:  # as in `BLOCK_M // BLOCK_Q`
        return result.marked(Mark.MULTIPLE)
    if Mark.PLACE in value.marks:  # the other coordinate within a group of programs
        return replace(result.without(Mark.PLACE), indices=frozenset([node]))
    if value.indices or value.starts or value.axes:
        return replace(result, indices=value.starts or frozenset([node])).marked(Mark.NUMBER)
    return result.marked(Mark.COUNT)


def merged(value: Value, kind: str) -> Value:
    """Partial results of one kind merge only by that. Those of several are taken for a softmax's, which rescale."""
    return value.marked(Mark.UNMERGED) if kind and len(value.kinds) == 1 and kind not in value.kinds else value


def reduced(value: Value, kind: str, axis: int | None, keep: bool = False) -> Value:
    """Over one axis, or with None over all. Stored partial results are whole again after any reduction."""
    gone = range(len(value.axes)) if axis is None or not value.axes else [axis % len(value.axes)]
    sweeps = NONE.union(*(value.axes[position] for position in gone))
    axes = tuple(NONE if n in gone else each for n, each in enumerate(value.axes) if keep or n not in gone)
    result = joined([merged(value, kind) if MERGED in value.partial else value])
    kinds = value.kinds.union([kind] if kind else ["sum", "max"]) if sweeps else value.kinds
    return _with_partial(replace(result, axes=axes, kinds=kinds), value.partial - {MERGED} | sweeps)


def _with_partial(value: Value, partial: Sweeps) -> Value:
    return replace(value, partial=partial, kinds=value.kinds if partial else NONE)


def after_first_turn(value: Value, before: Value, loop: Hashable, inside: Sweeps) -> Value:
    """The first turn is followed without knowing what the loop adds to its pointers, or which totals it carries.

    If the loop stays `inside` one tile of some sweeps, what it carries of its loads is a partial result.
    """
    own = {} if before.has_lanes else {LANES: loop}
    axes = tuple(frozenset(own.get(each, each) for each in axis) for axis in value.axes)  # type: ignore[call-overload]
    partial = value.partial - {LANES} | {loop} if LANES in value.partial - before.partial else value.partial
    partial |= inside if value.data - before.data else NONE
    return replace(value, axes=axes, partial=partial, marks=value.marks - {Mark.LIMIT, Mark.SCAN} | before.marks)


def after_loop(value: Value, loop: Hashable) -> Value:
    """A variable that a loop has carried over all of its tiles."""
    axes = tuple(axis - {loop} for axis in value.axes)
    return _with_partial(replace(value, axes=axes, starts=value.starts - {loop}), value.partial - {loop, MERGED})
