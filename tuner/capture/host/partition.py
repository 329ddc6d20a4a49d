"""Shows from a kernel's source that a tile only divides the work, so that its results are the same on any data.

No address, mask, stored value or branch may depend on the tile, with two exceptions. A partial result may be carried
by a loop, added atomically, or stored in a buffer of the call's own. And a tile's edge may end a loop or a program, if
a mask on the elements repeats that condition.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tuner.capture.host import tile_dependence as rules
from tuner.capture.host.kernel_uses import KernelUses
from tuner.capture.host.kernel_walk import NONE, UNKNOWN, KernelWalk
from tuner.capture.host.tile_blocks import block_builtin, subscripted
from tuner.capture.host.tile_dependence import IN_TILES, LANES, MERGED, ROUNDED, Mark, Sweeps, Value, joined

_LIMITS = ("min", "max", "minimum", "maximum", "clamp")
_PROGRAMS = "tl.num_programs"  # it may order the tiles among the programs, but no result may hold it
_ON_EDGE = "a comparison of a tile's edge"  # it may skip work, but no address may follow from it
_HUGE = 1e20  # a constant that stands for infinity
_NARROW = (torch.int8, torch.uint8, torch.int16)
_ATOMICS = {"atomic_add": "sum", "atomic_max": "max", "atomic_min": "min"}
_LASTING = frozenset([Mark.UNIT, Mark.LIMIT, Mark.UNMERGED, Mark.TIE, Mark.NARROW, Mark.ORDER, Mark.SCAN])
_EDGE = (Mark.SIZE, Mark.END, *IN_TILES)

_Names = frozenset[Hashable]  # all that a condition follows from


class _Loaded(NamedTuple):
    """A bound that is the same for all elements of a tile. Two entries of one tensor are different bounds."""

    address: str


@dataclass
class Roles:
    """What one launch's arguments are to one tile."""

    marks: Mapping[str, Mark]  # of the integers that change with it
    varying: Collection[str]  # other numbers and flags that may differ between calls of one shape
    sized: Collection[str]  # buffers whose size changes with it
    scratch: Collection[str]  # the call's own buffers, which may take partial results
    partial: Mapping[str, frozenset[str]]  # those that hold some already, with their kinds
    grid_varies: bool  # the number of its tiles follows from data


@dataclass
class Partition:
    objection: str | None = None
    within: set[int] = field(default_factory=set)  # the sizes of groups that a tile must lie within
    partial: dict[str, frozenset[str]] = field(default_factory=dict)  # the buffers that it stores partial results in


def partition(uses: KernelUses, roles: Roles) -> Partition:
    """The first walk learns which indices count tiles, and which of those tiles are blocks."""
    first = _Walk(uses, roles, NONE, None)
    return _Walk(uses, roles, frozenset(first.counting), frozenset(first.blocks)).found


class _Walk(KernelWalk[Value]):
    def __init__(self, uses: KernelUses, roles: Roles, counting: Sweeps, blocks: Sweeps | None) -> None:
        super().__init__()
        self._uses, self._roles, self.found = uses, roles, Partition()
        self.counting, self.blocks = set(counting), set(blocks or ())
        self._is_first, self._own_blocks = blocks is None, blocks or NONE  # not those that a loop inherits
        self._objections: list[str] = []
        self._masks: dict[Hashable, set[_Names]] = defaultdict(set)  # what each sweep's positions are compared with
        self._unmasked: list[tuple[ast.AST, Sweeps]] = []  # stores of whole tiles, at places that were loaded
        self._edges: list[tuple[ast.AST, Sweeps, _Names]] = []  # conditions on whole tiles
        self._bounded: dict[Hashable, dict[ast.AST, bool]] = defaultdict(dict)  # loops; whether within one tile
        self._loops: list[tuple[ast.AST, dict[str, Value], bool]] = []  # with what each carries; whether within a tile
        self._target = ""
        self._tested: Sweeps = NONE  # the sweeps of which the last test picks one tile
        self._picked: Sweeps = NONE  # and the tests of all the branches that are open
        self.run(uses.kernel, {name: self._argument(name) for name in uses.arguments})
        self._check_edges()
        self.found.objection = next(iter(self._objections), None)

    def _argument(self, name: str) -> Value:
        given, own = self._uses.arguments[name], frozenset([name])
        if given.is_pointer:
            return Value(pointers=own, bounded=given.storage is None)
        data = own if name in self._roles.varying else NONE
        if mark := self._roles.marks.get(name):
            return Value(number=given.number, marks=frozenset([mark]), data=NONE if mark is Mark.SIZE else data)
        return Value(data=data) if data else Value(given.constant, number=given.number, given=own)

    def _object(self, text: str, node: ast.AST) -> None:
        self._objections.append(f"{text}, in {ast.unparse(node).splitlines()[0].removesuffix(':'):.80}")

    def _require(self, value: Value, verb: str, node: ast.AST, partial: bool = False) -> None:
        if cause := value.dependence() or (value.partial and not partial and "a reduction of one tile"):
            self._object(f"{verb} depends on {cause}", node)

    def _check_edges(self) -> None:
        for node, sweeps, needed in self._edges:
            masks = [mask for each in sweeps & self._own_blocks for mask in self._masks[each]]
            if _loads(needed):  # a mask that adds another loaded bound ends the elements somewhere else
                masks = [mask for mask in masks if _loads(mask) <= _loads(needed)]
            if sweeps & self._own_blocks and (missing := needed.difference([_PROGRAMS, _ON_EDGE], *masks)):
                names = sorted(str(each) for each in missing if isinstance(each, str | int))
                names += sorted(each.address for each in _loads(missing))
                self._object(f"no mask repeats the end{f' at {names[0]}' if names else ''} for each element", node)
        for loops in self._bounded.values():
            if len(loops) == 1 and all(loops.values()):
                self._object("a loop covers only the program's own tile", *loops)
        programs = self.blocks - self._loop_nodes()
        compared = (name for each in programs for mask in self._masks[each] for name in mask)
        if self._roles.grid_varies and programs and not any(map(self._is_data, compared)):
            self._objections.append("no mask ends the tiles, whose number follows from a tensor's values")
        ended = NONE.union(*(sweeps for _, sweeps, needed in self._edges if any(map(self._is_data, needed))))
        for node, sweeps in self._unmasked:
            if sweeps & ended or (self._roles.grid_varies and sweeps & programs):
                self._object("a whole tile is stored past an end that follows from a tensor's values", node)

    def _loop_nodes(self) -> set[Hashable]:
        return {each for each in self.blocks if isinstance(each, ast.For | ast.While)}

    def _is_data(self, name: Any) -> bool:
        return name in self._roles.varying or (name in self._uses.arguments and self._uses.arguments[name].is_pointer)

    def literal(self, value: Any) -> Value:
        number = value if type(value) is int else None
        return Value(value, number=number, given=frozenset([number] if number and number > 1 else []))

    def joined(self, values: Iterable[Value]) -> Value:
        return joined(values)

    def either(self, one: Value, other: Value) -> Value:
        """A pointer that one branch advances is used only where that branch is taken."""
        value = super().either(one, other)
        if one.has_lanes == other.has_lanes or not value.sweeps:
            return value
        return replace(value, axes=tuple(axis - {LANES} or axis for axis in value.axes))

    def tested(self, test: ast.expr) -> Value:
        value = self.value(test)
        if not value.is_fixed:  # the gate sees the branch that each tile's size chooses
            self._require(value.without(Mark.PICKED), "a branch", test, partial=isinstance(test, ast.Compare))
        self._tested = value.indices & self.counting if Mark.PICKED in value.marks else NONE
        return value

    def branches(self, blocks: list[list[ast.stmt]]) -> None:
        """A branch for one tile alone must not treat that tile's elements in its own way."""
        outer, before, self._picked = self._picked, self.values, self._picked | self._tested
        super().branches(blocks)
        changed = (name for name, value in self.values.items() if value is not before.get(name))
        self.values |= {name: self._if_picked(self.values[name]) for name in changed}
        self._picked = outer

    def _if_picked(self, value: Value) -> Value:
        return value if value.sweeps.isdisjoint(self._picked) else value.marked(Mark.PICKED)

    def other(self, node: ast.expr, parts: list[Value]) -> Value:
        match node:
            case ast.Compare(left, [op, *_], [right, *_]):
                plain = isinstance(left, ast.Name) and isinstance(right, ast.Name)
                return self._compared(node, op, parts[0], parts[1], plain)
            case ast.Attribute(_, "dtype" | "type"):
                return Value()
            case ast.Attribute(_, "shape"):
                sides = tuple(Value().marked(*[Mark.SIZE] * bool(axis)) for axis in parts[0].axes)
                return replace(joined(sides), items=sides)
            case ast.Attribute(_, "numel"):
                return Value().marked(*[Mark.MULTIPLE] * any(parts[0].axes))
            case ast.Attribute(_, "T"):
                return replace(parts[0], axes=parts[0].axes[::-1])
            case ast.Subscript(_, index):
                return subscripted(parts[0], index)
        return joined(parts)

    def _compared(self, node: ast.AST, op: ast.cmpop, left: Value, right: Value, plain: bool) -> Value:
        result, is_equality = rules.added(left, right, op), isinstance(op, ast.Eq | ast.NotEq)
        if result.is_fixed or isinstance(op, ast.Is | ast.IsNot):
            return Value()
        finds_extreme = plain and (is_equality or bool(left.partial and right.partial))
        if result.partial and not (finds_extreme or _is_infinite(left) or _is_infinite(right)):
            return result.marked(Mark.LIMIT)
        if result.partial and plain and is_equality:
            return result.marked(Mark.TIE)
        self.blocks |= result.sweeps
        if is_equality and result.marks & IN_TILES:
            return result.without(*IN_TILES).marked(Mark.PICKED)
        if result.starts or result.marks & IN_TILES:
            edge = self._edge(node, result)
            return replace(edge, given=edge.given | {_ON_EDGE})
        for sweep in () if result.dependence() else result.sweeps:
            self._masks[sweep].add(result.data | result.moving | result.given)
        return result

    def _edge(self, node: ast.AST, value: Value, others: Sweeps = NONE) -> Value:
        """A condition on whole tiles. It is harmless if a mask on their elements has all that it has."""
        sweeps = value.starts | (value.indices & self.counting)
        moving = (value.moving | others) - sweeps
        self._edges.append((node, sweeps, value.data | moving | value.given))
        return replace(value.without(*_EDGE), starts=NONE)

    def update(self, target: ast.expr, value: ast.expr) -> None:
        self.assign(target, self._value_for(target, value))

    def _value_for(self, target: ast.expr, value: ast.expr) -> Value:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            return Value(items=tuple(map(self._value_for, target.elts, value.elts)))
        self._target = getattr(target, "id", "")
        result, self._target = self.value(value), ""
        return result

    def operation(self, node: ast.AST, op: ast.operator, left: Value, right: Value) -> Value:
        if self._loops and (own := self._loops[-1][1].get(self._target)) and (own is left or own is right):
            left, right = (left, self._step(op, right)) if own is left else (self._step(op, left), right)
        if isinstance(op, ast.Add | ast.Sub):
            return self._sum(left, right, op)
        if isinstance(op, ast.Mult | ast.LShift | ast.Pow) and left.is_size != right.is_size:
            value, size = (right, left) if left.is_size else (left, right)
            self.counting |= value.indices
            return rules.scaled(replace(value, number=1) if isinstance(op, ast.Pow) else value, size)
        if isinstance(op, ast.FloorDiv | ast.RShift | ast.Mod):
            return self._divided(node, left, right, isinstance(op, ast.Mod))
        result = joined([left, right])
        if left.kinds == right.kinds == {"sum"} or (isinstance(op, ast.Div) and right.kinds == {"sum"}):
            return result.marked(Mark.UNMERGED)
        if isinstance(op, ast.Mult) and any(a.data and a.marks & IN_TILES and b.indices for a, b in _both(left, right)):
            return result.marked(Mark.UNIT)
        if isinstance(op, ast.Mult) and any(ROUNDED in a.starts and b.indices for a, b in _both(left, right)):
            splits = left.indices | right.indices  # each takes a whole number of tiles
            return replace(result, starts=splits, indices=NONE).marked(*[Mark.UNIT] * bool(result.data))
        return result

    def _step(self, op: ast.operator, change: Value) -> Value:
        """What a loop applies to one of its variables at each turn."""
        loop, _, within_tile = self._loops[-1]
        if change.is_size and isinstance(op, ast.Add | ast.Sub):
            self.counting.add(loop)
            return replace(change.without(Mark.SIZE, Mark.MULTIPLE), starts=frozenset([loop]), number=None)
        if change.partial and isinstance(op, ast.Add | ast.Sub):
            rescales = any(isinstance(each, tuple) and each[0] is loop for each in change.moving)  # by a running value
            return (
                change
                if rescales and len(change.kinds) > 1
                else change.marked(*[Mark.UNMERGED] * bool(change.kinds - {"sum"}))
            )
        if change.partial or change.sweeps or change.starts or change.number == 0:
            return change
        if within_tile and change.is_fixed and isinstance(op, ast.Add | ast.Sub):
            return change.marked(Mark.PLACE)
        return change.marked(Mark.NUMBER) if loop in self.counting else change

    def _sum(self, left: Value, right: Value, op: ast.operator) -> Value:
        result = rules.added(left, right, op)
        self.blocks |= result.sweeps
        if result.starts and result.indices - self.counting and not (self._is_first or self.blocks or self._has_sides):
            return replace(result, starts=NONE)  # as in `turn * PROGRAMS + program`
        return result

    @property
    def _has_sides(self) -> bool:
        return not self._uses.extents.isdisjoint(self._roles.marks)

    def _divided(self, node: ast.AST, value: Value, by: Value, remainder: bool) -> Value:
        if Mark.SIZE in by.marks:
            return rules.divided_by_size(node, value, by, remainder)
        result = joined([value, by])
        if value.partial:
            return result.marked(Mark.NARROW)
        if value.starts and not (remainder or result.data or value.marks) and self._holds_tiles(by.number):
            self.found.within.add(by.number or 0)
            return replace(result, starts=NONE)
        if value.has_lanes and remainder and by.is_fixed:
            return replace(result, axes=tuple(axis - {LANES} for axis in result.axes))
        if value.indices and (by.marks or value.indices.isdisjoint(self.counting - self._counted)):
            return self._index(node, replace(result, marks=value.marks - IN_TILES, starts=value.starts))
        return result

    def _holds_tiles(self, group: int | None) -> bool:
        sizes = {self._uses.arguments[name].number for name, mark in self._roles.marks.items() if mark is Mark.SIZE}
        return (
            len(sizes) == 1
            and self._uses.logarithms.isdisjoint(self._roles.marks)
            and bool(group)
            and all(size and (group or 0) % size == 0 for size in sizes)
        )

    @property
    def _counted(self) -> set[Hashable]:
        return {each for each in self.counting if isinstance(each, ast.For | ast.While)}

    def _index(self, name: Hashable, like: Value) -> Value:
        index = replace(like, indices=frozenset([name]))
        return index.marked(Mark.NUMBER) if name in self.counting and not self._is_first else index

    def loop(self, loop: ast.For | ast.While) -> None:
        counter, inside = self._counter(loop) if isinstance(loop, ast.For) else (None, NONE)
        assigned = {n.id for n in ast.walk(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        carried = assigned & self.values.keys() - {getattr(getattr(loop, "target", None), "id", "")}
        before, known = dict(self.values), (len(self._objections), len(self._edges))
        for number in range(2):  # only the second turn sees what the loop carries
            del self._objections[known[0] :], self._edges[known[1] :]
            turn = {
                name: joined([self.values[name], Value(moving=frozenset([loop, (loop, name)]))]) for name in carried
            }
            self.values |= turn
            self._loops.append((loop, turn, bool(inside)))
            if isinstance(loop, ast.While):
                self.tested(loop.test)
            elif counter:
                self.assign(loop.target, counter)
            self.block(loop.body)
            self._loops.pop()
            if not number:
                self.values |= {n: rules.after_first_turn(self.values[n], before[n], loop, inside) for n in carried}
        for name in (each for each in carried if (loop, each) in self.values[each].moving):  # not just overwritten
            self.values[name] = rules.after_loop(self.values[name], loop)

    def _counter(self, loop: ast.For) -> tuple[Value, Sweeps]:
        """The loop's variable, and the sweeps within one of whose tiles the whole loop stays."""
        given = [self.value(argument) for argument in getattr(loop.iter, "args", [])]
        low, high, step = [Value(), *given, Value()] if len(given) == 1 else [*given, Value(), Value(), Value()][:3]
        own, bounds = frozenset([loop]), joined([low, high])
        exact = Value() if low.dependence() else low
        counter = Value(moving=own | low.moving, data=low.data, given=exact.given)
        if high.is_size and high.is_fixed and not (low.marks or step.is_size):
            return counter.marked(Mark.PLACE), own
        self._note_bounds(loop, low, high)
        inside = NONE if self._is_first else (low.starts | (low.indices & self.counting)) - self._own_blocks - {ROUNDED}
        if step.is_size and not self._has_sides:  # the programs take the items in turn
            return self._index(loop, counter), frozenset([(loop, "turns")])
        if step.is_size or bounds.marks & IN_TILES:
            self.counting.add(loop)
            self._edges.append((loop, own, bounds.data | low.given | (high.given if high.data else NONE)))
        if step.is_size:
            return replace(counter, starts=own | inside), NONE
        return (counter, inside) if low.starts & inside else (self._index(loop, counter), NONE)

    def _note_bounds(self, loop: ast.For, low: Value, high: Value) -> None:
        for bound in (low, high):
            if bound.starts or bound.marks & IN_TILES:
                bound = self._edge(loop, bound, frozenset([loop]))
            self._require(bound, "a loop's end", loop)
        for sweep in (low.starts | high.starts) & self._own_blocks:
            self._bounded[sweep][loop] = sweep in low.starts & high.starts and low.given <= high.given

    def builtin(self, call: ast.Call, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
        every = [*args, *keywords.values()]
        if name == "program_id":
            return self._index(("program", every[0].constant), Value())
        if name == "num_programs" and ("program", every[0].constant) in self.counting:
            return Value(given=frozenset([_PROGRAMS]))
        if name == "swizzle2d":
            return Value(items=tuple(self._index((call, axis), Value()) for axis in range(2)))
        if name == "cdiv" and len(every) == 2:
            return self._divided(call, every[0], every[1], remainder=False)
        if name in _LIMITS and len(args) > 1 and (name.endswith(("imum", "clamp")) or isinstance(call.func, ast.Name)):
            return _limited(call, name[:3], args)
        if name in ("load", "store") or name.startswith("atomic_"):
            return self._access(call, name, every, keywords)
        if name in ("gather", "scatter") and every[0].bounded and not every[0].axes:  # a descriptor's rows
            *stored, rows, column = every[1:]
            block = replace(joined([every[0], rows, column]), axes=(*rows.axes, column.starts), starts=rows.starts)
            return self._access(call, "store" if stored else "load", [block, *stored], {})
        if name == "advance":
            return self.operation(call, ast.Add(), every[0], joined(every[1].items))
        result = block_builtin(call, name, args, keywords)
        self.blocks |= result.sweeps
        return result

    def _access(self, call: ast.Call, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
        address, *rest = args
        if rest and rest[0].items and not address.axes:  # a descriptor, and where its block is
            offsets = rest.pop(0)
            address = replace(joined([address, offsets]), axes=tuple(o.starts for o in offsets.items), starts=NONE)
        self.blocks |= address.sweeps
        for sweep in address.sweeps if address.bounded else ():
            self._masks[sweep].add(address.data | address.given)
        stored = Value() if name == "load" else keywords.get("value") or keywords.get("val") or rest[0]
        stored = rules.merged(stored, _ATOMICS.get(name, ""))
        place = joined([self._if_picked(address), *(each for each in rest if each is not stored)])
        if address.pointers and self._is_partial(address, name, stored):
            return self._scratch_access(call, name, place, stored)
        if address.pointers and address.pointers <= {*self._roles.sized}:  # its rows may be padded to whole tiles
            place = place.without(Mark.MULTIPLE)
        elif name != "load" and address.data and not address.bounded:
            masks = [each for each in rest if each is not stored]
            self._unmasked.append((call, address.sweeps - joined(masks).sweeps))
        if _ON_EDGE in address.given:
            self._object(f"an address depends on {_ON_EDGE}", call)
        self._require(place, "an address or a mask", call)
        self._require(stored, "a stored value", call, partial=name not in ("store", "atomic_xchg", "atomic_cas"))
        if _PROGRAMS in stored.given:
            self._object(f"a stored value depends on {Mark.COUNT.value}", call)
        is_searched = any(isinstance(loop, ast.While) for loop, _, _ in self._loops)  # which entry is not known
        is_bound = name == "load" and call.args and not (place.axes or is_searched)
        given = frozenset([_Loaded(ast.unparse(call.args[0]))] if is_bound else [])
        return Value(axes=place.axes, data=address.pointers, partial=stored.partial, given=given)

    def _is_partial(self, address: Value, name: str, stored: Value) -> bool:
        """Whether this loads partial results, or stores them where no element of the tile has an entry of its own."""
        if name == "load":
            return address.pointers <= {*self._roles.partial, *self.found.partial}
        per_tile = Mark.NUMBER in address.marks or (bool(stored.partial) and stored.partial.isdisjoint(address.sweeps))
        return per_tile and address.pointers <= {*self._roles.scratch}

    def _scratch_access(self, call: ast.Call, name: str, place: Value, stored: Value) -> Value:
        both = joined([place, stored])
        narrow = any(self._uses.arguments[each].dtype in _NARROW for each in place.pointers)
        both = both.marked(Mark.NARROW) if narrow and stored.partial else both
        self._require(Value(marks=both.marks & _LASTING | stored.marks, starts=stored.starts), "a partial result", call)
        held = {**self._roles.partial, **self.found.partial}
        kinds = stored.kinds.union(*(held.get(each, NONE) for each in place.pointers))
        self.found.partial |= dict.fromkeys(place.pointers, kinds)
        is_chosen = not place.data.isdisjoint(self._roles.partial) and not place.axes
        loaded = Value(axes=tuple(NONE for _ in place.axes), data=place.pointers)
        return loaded if is_chosen else replace(loaded, partial=frozenset([MERGED]), kinds=kinds)


def _loads(names: _Names) -> set[_Loaded]:
    return {each for each in names if isinstance(each, _Loaded)}


def _both(left: Value, right: Value) -> list[tuple[Value, Value]]:
    return [(left, right), (right, left)]


def _is_infinite(value: Value) -> bool:
    return value.constant is not UNKNOWN and isinstance(value.constant, float) and abs(value.constant) >= _HUGE


def _limited(call: ast.Call, kind: str, args: list[Value]) -> Value:
    """The least or the greatest of some values."""
    result = joined(args).marked(*rules.added(args[0], args[1], call).marks & {Mark.SHIFTED})
    is_running = all(isinstance(each, ast.Name) for each in call.args) and all(each.data for each in args)
    if result.partial and not (is_running or all(each.partial or _is_infinite(each) for each in args)):
        return result.marked(Mark.LIMIT)
    if any(a.is_size and b.data and not b.starts for a, b in _both(args[0], args[1])):
        return result.marked(Mark.UNIT)
    return rules.merged(result, kind)
