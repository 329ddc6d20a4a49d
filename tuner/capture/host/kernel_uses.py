"""What a kernel does with each of its integer arguments, read from its source.

The gate sees one set of data, so it passes a page size while the page table is in order, and a limit that no value
reaches. Those differ from a tile in how the kernel uses them. A tile scales an index, and the number of programs or of
turns of a loop falls as it grows. No data that the kernel loads is counted in tiles.
"""

import ast
import inspect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from tuner.capture.kernel_text import KernelText, is_shared

Signed = tuple[str, int]  # an argument, and 1 if a value grows with it or -1 if it falls
_MAX_DEPTH = 8
_NONE: frozenset[Any] = frozenset()
_UNKNOWN = object()
_SCHEDULING = ("num_stages", "loop_unroll_factor")
_REDUCTIONS = ("sum", "max", "min", "argmax", "argmin", "xor_sum", "reduce")
_OTHER_AXIS = frozenset([_NONE])  # one whose length is not known


@dataclass(frozen=True)
class _Value:
    """What one expression is made of."""

    sizes: frozenset[Signed] = _NONE  # the arguments, if it is made of nothing else
    fixed: bool = True  # the same in every program, at every turn of a loop
    indices: frozenset[tuple[Hashable, frozenset[str]]] = _NONE  # each index in it, with the arguments that scale it
    lanes: bool = False  # it holds an `arange`
    pointers: frozenset[str] = _NONE
    loaded: frozenset[str] = _NONE  # the tensors that it was read from, until it is divided by a size
    quotients: frozenset[tuple[str, str]] = _NONE  # after that: each such size, with the tensor
    axes: frozenset[frozenset[str]] = _NONE  # for each axis of a block, the arguments in its length
    starts: frozenset[str] = _NONE  # the arguments that scale an index in it, also after a division
    reduced: frozenset[str] = _NONE  # the sides of the blocks that were reduced to a scalar in it
    constant: Any = _UNKNOWN
    items: tuple["_Value", ...] = ()

    @property
    def factors(self) -> frozenset[str]:
        return frozenset(name for name, sign in self.sizes if sign > 0)

    @property
    def tensors(self) -> frozenset[str]:
        """Those that it was read from, before or after a division."""
        return self.loaded.union(tensor for _, tensor in self.quotients)


def _joined(values: Iterable[_Value]) -> _Value:
    parts = list(values)
    fixed = all(part.fixed for part in parts)
    names = ("indices", "pointers", "loaded", "quotients", "axes", "starts", "reduced", *["sizes"] * fixed)
    sets: dict[str, Any] = {name: _NONE.union(*(getattr(part, name) for part in parts)) for name in names}
    return _Value(fixed=fixed, lanes=any(part.lanes for part in parts), **sets)


def _chosen_by(condition: _Value, value: _Value) -> _Value:
    """A condition gives a value its shape, and none of its units."""
    return replace(value, axes=value.axes | condition.axes, reduced=value.reduced | condition.reduced)


def _is_whole(block: _Value, args: list[_Value]) -> bool:
    """Whether a reduction with these arguments leaves a scalar."""
    return len(args) == 1 or (len(block.axes) == 1 and block.axes != _OTHER_AXIS)


def _either(one: _Value, other: _Value) -> _Value:
    if one == other:
        return one
    items = tuple(map(_either, one.items, other.items)) if len(one.items) == len(other.items) else ()
    return replace(_joined([one, other]), items=items)


@dataclass
class KernelUses:
    extents: set[str] = field(default_factory=set)  # the length of an `arange`, or a side of a block
    steps: set[Signed] = field(default_factory=set)  # scale an index, or advance in a loop
    counts: set[Signed] = field(default_factory=set)  # decide how many turns a loop takes, or divide an index
    _units: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # tensors whose values meet it
    _divides: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # and those that it divides
    _indices: dict[str, set[Hashable]] = field(default_factory=lambda: defaultdict(set))  # those that count its tiles
    _loads: list[_Value] = field(default_factory=list)
    _integers: set[str] = field(default_factory=set)  # the tensors that hold no floats
    _ends: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # tensors that say where tiles end
    _masks: set[str] = field(default_factory=set)  # tensors whose values are compared with an `arange`
    _groups: set[str] = field(default_factory=set)  # sides of tiles whose elements depend on the tile's reduction
    _draws: set[str] = field(default_factory=set)  # sides of tiles in each of which a generator's offset starts anew

    @classmethod
    def of(cls, kernel: Any, arguments: Mapping[str, Any], constants: Collection[str]) -> "KernelUses":
        """Branches that the launch's `constants` rule out are passed over."""
        uses, values = cls(), {}
        for name, given in arguments.items():
            is_pointer = hasattr(given, "data_ptr") or hasattr(given, "block_shape")
            if not getattr(getattr(given, "dtype", None), "is_floating_point", True):
                uses._integers.add(name)
            values[name] = _Value(
                sizes=frozenset([(name, 1)] if type(given) is int else []),
                pointers=frozenset([name] if is_pointer else []),
                constant=given if name in constants or given is None else _UNKNOWN,
            )
        _Function(uses, kernel, values, 0).run()
        return uses

    def meanings(self, size: str, derived: Collection[str], is_side: bool) -> Iterator[str]:
        """What the kernel does that makes this size more than a tile. The `derived` arguments change with it."""
        for tensor in sorted(self._described_tensors(size, derived, is_side).difference(derived)):
            yield f"reads {tensor} in units of it, or compares it with its values"
        if not is_side:
            return
        firsts = _joined(address for address in self._loads if size in address.starts and not address.axes)
        for tensor in sorted(firsts.pointers & self._integers):
            yield f"reads one entry of {tensor} for a whole tile"
        if self._ends[size] and self._ends[size].isdisjoint(self._masks):
            yield f"has no mask at the end that it reads from {min(self._ends[size])}"
        if size in self._groups:
            yield "stores elements that depend on a reduction of their tile"
        if size in self._draws and self._indices[size]:
            yield "draws random numbers by an element's place in its tile"

    def _described_tensors(self, size: str, derived: Collection[str], is_side: bool) -> set[str]:
        """The tensors whose contents are counted in this size, or which hold one entry for each of its tiles.

        Only the side of a block may divide a length that was loaded.
        """
        per_tile = (
            address.pointers
            for address in self._loads
            for index, scales in address.indices
            if index in self._indices[size] and scales.isdisjoint(derived)
        )
        return self._units[size].union(*per_tile, () if is_side else self._divides[size])


class _Function:
    """Follows the statements of one Triton function in order, and those of the functions that it calls."""

    def __init__(self, uses: KernelUses, kernel: Any, values: dict[str, _Value], depth: int) -> None:
        self._uses, self._kernel, self._values, self._depth = uses, kernel, values, depth
        self._returned: _Value | None = None
        self._loops = 0

    def run(self) -> _Value:
        definition: Any = ast.parse(KernelText.source_of(self._kernel)[0]).body[0]
        self._block(definition.body)
        return self._returned or _Value()

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._value(value))
                case ast.AugAssign(target, op, value):
                    change = self._value(value)
                    if self._loops and isinstance(op, ast.Add | ast.Sub):
                        self._uses.steps |= change.sizes
                    result = self._operation(statement, op, self._value(target), change)
                    self._assign(target, replace(result, fixed=False, sizes=_NONE) if self._loops else result)
                case ast.If(test, body, orelse):
                    known = self._value(test).constant
                    self._branches([body, orelse] if known is _UNKNOWN else [body if known else orelse])
                case ast.For() | ast.While():
                    self._loop(statement)
                case ast.Return(ast.expr() as value):
                    result = self._value(value)
                    self._returned = _either(self._returned or result, result)
                case ast.With(body=body):
                    self._block(body)
                case ast.Expr(value):
                    self._value(value)

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id] = value
        parts = getattr(target, "elts", [])
        for position, part in enumerate(parts):
            self._assign(part, value.items[position] if len(value.items) == len(parts) else value)

    def _branches(self, blocks: list[list[ast.stmt]]) -> None:
        before, after = self._values, dict[str, _Value]()
        for block in blocks:
            self._values = dict(before)
            self._block(block)
            after |= {name: _either(after.get(name, value), value) for name, value in self._values.items()}
        self._values = after

    def _loop(self, loop: ast.For | ast.While) -> None:
        if isinstance(loop, ast.For):
            self._assign(loop.target, self._counter(loop))
        else:  # whatever such a loop adds to its variables decides when it ends
            added = [self._value(node.value) for node in loop.body if isinstance(node, ast.AugAssign)]
            self._uses.counts |= {(name, -sign) for each in added for name, sign in each.sizes}
            tested = _joined(self._value(node) for node in ast.walk(loop.test) if isinstance(node, ast.Name))
            self._note_end([name for each in added for name in each.factors], tested)
        self._loops += 1
        for _ in range(2):  # the second turn sees what the first assigned
            self._branches([loop.body, []])
        self._loops -= 1

    def _counter(self, loop: ast.For) -> _Value:
        given = [self._value(argument) for argument in getattr(loop.iter, "args", [])]
        bounds, step = given[:2], _joined(given[2:3])
        hints = [self._value(k.value) for k in getattr(loop.iter, "keywords", []) if k.arg in _SCHEDULING]
        for each in (step, *hints):
            self._uses.steps |= each.sizes
            self._uses.counts |= {(name, -sign) for name, sign in each.sizes}
        self._uses.counts |= _joined(bounds[-1:]).sizes
        self._note_end(step.factors, ends := _joined(bounds))
        return _Value(fixed=False, indices=frozenset([(loop, step.factors)]), loaded=ends.loaded, starts=step.factors)

    def _note_end(self, steps: Iterable[str], end: _Value) -> None:
        """Tiles of these sizes, or of one that the `end` was divided by, go on until it is reached."""
        for name in (*steps, *(name for name, _ in end.quotients)):
            self._uses._ends[name] |= end.tensors

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(value):
                return _Value(constant=value)
            case ast.Name(name):
                return self._values.get(name) or _Value()
            case ast.BinOp(left, op, right):
                return self._operation(node, op, self._value(left), self._value(right))
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse):
                known = self._value(test).constant
                if known is _UNKNOWN:
                    return _either(self._value(body), self._value(orelse))
                return self._value(body if known else orelse)
            case ast.Tuple(elements) | ast.List(elements):
                items = tuple(map(self._value, elements))
                return replace(_joined(items), items=items)
            case ast.Subscript(value, ast.Tuple()):
                return _joined([self._value(value), _Value(axes=_OTHER_AXIS)])
            case ast.Subscript(value) | ast.Attribute(value):
                return _joined([self._value(value)])
        parts = [self._value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.Compare):
            self._note_limits(parts)
            if not (compared := _joined(parts)).axes:
                self._note_end(compared.starts, compared)
        if isinstance(node, ast.Compare | ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not):
            truth = _Value(fixed=all(part.fixed for part in parts), constant=self._truth(node))
            return _chosen_by(_joined(parts), truth)
        return _joined(parts)

    def _truth(self, test: ast.expr) -> Any:
        """A condition's value, if constants decide it."""
        known = {name: value.constant for name, value in self._values.items() if value.constant is not _UNKNOWN}
        if not any(isinstance(node, ast.Call) for node in ast.walk(test)):
            with suppress(Exception):
                return bool(eval(compile(ast.Expression(test), "", "eval"), {"__builtins__": {}}, known))
        return _UNKNOWN

    def _operation(self, node: ast.AST, op: ast.operator, left: _Value, right: _Value) -> _Value:
        if isinstance(op, ast.Mult) and left.fixed != right.fixed:
            return self._scaled(*((right, left) if left.fixed else (left, right)))
        if isinstance(op, ast.Mult):  # where each part of a split starts then depends on the data and on the size
            for rounded, other in ((left, right), (right, left)):
                for name, tensor in rounded.quotients if other.indices and not other.quotients else ():
                    self._uses._units[name].add(tensor)
        if isinstance(op, ast.FloorDiv | ast.Div | ast.Mod):
            return self._divided(node, op, left, right)
        if isinstance(op, ast.BitAnd):  # a remainder, as in `position & (SIZE - 1)`
            for name in left.factors | right.factors:
                self._uses._units[name] |= left.loaded | right.loaded
        return _joined([left, right])

    def _scaled(self, value: _Value, size: _Value) -> _Value:
        if value.indices:
            self._uses.steps |= size.sizes
        for name in size.factors:
            self._uses._units[name] |= value.loaded
            self._uses._indices[name] |= {index for index, _ in value.indices}
        indices = frozenset((index, scales | {name for name, _ in size.sizes}) for index, scales in value.indices)
        starts = value.starts | size.factors if value.indices else value.starts
        return replace(_joined([value, size]), indices=indices, starts=starts)

    def _divided(self, node: ast.AST, op: ast.operator, value: _Value, size: _Value) -> _Value:
        result, rounds = _joined([value, size]), isinstance(op, ast.FloorDiv)
        inverse = frozenset((name, -sign) for name, sign in size.sizes)
        if rounds:
            self._uses.counts |= inverse
        if result.fixed:
            return result if isinstance(op, ast.Mod) else replace(result, sizes=value.sizes - size.sizes | inverse)
        for name in size.factors:
            (self._uses._divides if rounds else self._uses._units)[name] |= value.loaded
            if rounds and (value.lanes or value.loaded or any(name in scales for _, scales in value.indices)):
                self._uses._indices[name].add(node)  # a position becomes the number of its tile
        index = frozenset([(node, _NONE)])
        if not (rounds and size.factors):
            return replace(result, indices=index if result.indices else _NONE)
        quotients = result.quotients.union(product(size.factors, value.loaded))
        return replace(result, indices=index, loaded=_NONE, quotients=quotients)

    def _note_limits(self, operands: list[_Value]) -> None:
        """An argument that is compared with loaded values alone is a limit on them."""
        data = _joined(each for each in operands if not each.indices and not each.lanes).loaded
        for name in (name for each in operands for name in each.factors):
            self._uses._units[name] |= data
        if any(each.lanes for each in operands):
            self._uses._masks |= _joined(operands).tensors

    def _note_store(self, address: _Value, value: _Value) -> None:
        if not value.lanes:  # the number of the tile that a loaded position is in
            for name, tensor in value.quotients:
                self._uses._units[name].add(tensor)
        # A loop may carry a total from tile to tile, and a program cannot.
        own = (scales for index, scales in address.indices if not isinstance(index, ast.For))
        self._uses._groups |= value.reduced & _NONE.union(*own) & _NONE.union(*address.axes)

    def _call(self, call: ast.Call) -> _Value:
        args = [self._value(argument) for argument in call.args]
        keywords = {str(keyword.arg): self._value(keyword.value) for keyword in call.keywords}
        if (helper := self._helper(call.func)) and self._depth < _MAX_DEPTH:
            parameters = inspect.signature(helper.fn).parameters
            values = {name: _Value(constant=each.default) for name, each in parameters.items()}
            values |= dict(zip(parameters, args, strict=False)) | keywords
            return _Function(self._uses, helper, values, self._depth + 1).run()
        is_method = isinstance(call.func, ast.Attribute) and self._global(call.func.value) is None
        args = [self._value(call.func), *args] if is_method else args
        return self._builtin(call, ast.unparse(call.func).rpartition(".")[2], [*args, *keywords.values()], keywords)

    def _builtin(self, call: ast.Call, name: str, args: list[_Value], keywords: dict[str, _Value]) -> _Value:
        first = args[0] if args else _Value()
        if name == "program_id":
            return _Value(fixed=False, indices=frozenset([(first.constant, _NONE)]))
        if name in ("arange", "zeros", "full"):
            self._uses.extents |= (sides := (_joined(args) if name == "arange" else first).factors)
            return _Value(fixed=False, lanes=name == "arange", axes=frozenset([sides if name == "arange" else _NONE]))
        if name in ("load", "gather") or name.startswith("atomic_"):
            address = keywords.get("pointer", first)
            self._uses._loads += [address] if name == "load" else []
            axes = frozenset(sides & address.starts for sides in address.axes)  # a block at a fixed place is no tile
            return _Value(fixed=False, loaded=address.pointers, axes=axes)
        if name == "cdiv" and len(args) == 2:
            return self._divided(call, ast.FloorDiv(), *args)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            position = 4 if name == "make_block_ptr" else 3
            self._uses.extents |= keywords.get("block_shape", _joined(args[position : position + 1])).factors
            self._uses._masks |= keywords.get("shape", _joined(args[1:2])).tensors
            return replace(first, axes=_OTHER_AXIS)
        if name == "advance":
            self._uses.steps |= _joined(args[1:]).sizes
        elif name.startswith("rand"):
            offset = keywords.get("offset", _joined(args[1:2]))
            self._uses._draws |= _NONE.union(*offset.axes) - offset.starts if offset.lanes else _NONE
        elif name == "store":
            self._note_store(first, keywords.get("value", _joined(args[1:2])))
        elif name in ("min", "max", "minimum", "maximum", "clamp"):
            self._note_limits(args)
        if name in _REDUCTIONS and isinstance(call.func, ast.Attribute) and _is_whole(first, args):
            return replace(_joined(args), axes=_NONE, reduced=first.reduced.union(*first.axes))
        if name == "where":
            return _chosen_by(first, _joined(args[1:]))
        return first if name in ("to", "cast", "multiple_of", "max_contiguous") else _joined(args)

    def _helper(self, callee: ast.expr) -> Any:
        """The user's Triton function that this names, if any."""
        found = self._global(callee)
        function = getattr(found, "fn", None)
        return found if inspect.isfunction(function) and not is_shared(function.__module__) else None

    def _global(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value), node.attr, None)
        is_global = isinstance(node, ast.Name) and node.id not in self._values
        return self._kernel.fn.__globals__.get(ast.unparse(node)) if is_global else None
