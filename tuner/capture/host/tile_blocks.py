"""What Triton's functions on blocks do to their axes, and so to a value's dependence on a tile."""

import ast
from contextlib import suppress
from dataclasses import replace

from tuner.capture.host.kernel_walk import NONE
from tuner.capture.host.tile_dependence import LANES, MERGED, Mark, Sweeps, Value, added, joined, reduced

_REDUCTIONS = {"sum": "sum", "histogram": "sum", "cumsum": "sum", "xor_sum": "", "reduce": "", "reduce_or": "max"}
_REDUCTIONS |= {"max": "max", "argmax": "max", "min": "min", "argmin": "min"}
_SCANS = ("cumsum", "cumprod", "associative_scan")
_ORDERS = ("sort", "topk", "flip", "gather", "bitonic_merge")
_ROUNDINGS = ("floor", "ceil", "round", "rint", "nearbyint", "trunc")
_NARROW = ("int1", "int8", "uint8", "int16", "uint16")


def block_builtin(call: ast.Call, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
    """A function that is not named here acts on each element alone."""
    every = [*args, *keywords.values()]
    first, second = [*every, Value(), Value()][:2]
    if name in (*_REDUCTIONS, "softmax", *_SCANS, *_ORDERS):
        return _across(name, first, (keywords.get("axis") or keywords.get("dim") or [*args, Value()][1]), keywords)
    if name in ("to", "cast", *_ROUNDINGS):
        types = {getattr(node, "attr", "") for argument in call.args[-1:] for node in ast.walk(argument)}
        loses = first.partial and (name in _ROUNDINGS or not types.isdisjoint(_NARROW))
        return first.marked(Mark.NARROW) if loses else first
    match name:
        case "arange":
            return _lanes(call, joined(every))
        case "zeros" | "full":
            return replace(second if name == "full" else Value(), axes=(NONE,) * len(first.items))
        case "zeros_like":
            return Value(axes=(NONE,) * len(first.axes))
        case "multiple_of" | "max_contiguous" | "max_constancy" | "constexpr":
            return first
        case "float" if isinstance(first.constant, str):
            with suppress(ValueError):
                return Value(float(first.constant))
        case "dot" | "dot_scaled":
            return _product(every, 1 if name == "dot" else 3)
        case "make_block_ptr" | "make_tensor_descriptor":
            return _block_pointer(call, name, args, keywords)
        case "where":
            if Mark.TIE in first.marks and first.data.isdisjoint(joined(every[1:]).data):  # as an argmax does
                first = replace(first.without(Mark.TIE), data=NONE)
            return joined([first, *every[1:]])
        case "fma" | "static_assert" | "interleave":
            return joined(every)
    return _rearranged(name, first, every[1:]) or _nonlinear(joined(every))


def _nonlinear(value: Value) -> Value:
    """A function of a tile's sum no longer adds up."""
    return value.marked(Mark.UNMERGED) if value.kinds == {"sum"} else value


def subscripted(value: Value, index: ast.expr) -> Value:
    if isinstance(index, ast.Constant) and type(index.value) is int and index.value < len(value.items):
        return value.items[index.value]  # type: ignore[no-any-return]
    parts, axes = getattr(index, "elts", [index]), list(value.axes)
    for position, part in enumerate(parts):
        if isinstance(part, ast.Constant) and part.value is None:
            axes.insert(position, NONE)
    return replace(joined([value]), axes=tuple(axes))


def _lanes(node: ast.AST, length: Value) -> Value:
    if length.is_size:
        return Value(axes=(frozenset([LANES]),))
    return Value(axes=(NONE,), moving=frozenset([node]), marks=length.marks - {Mark.COUNT, Mark.MULTIPLE})


def _across(name: str, value: Value, axis: Value, keywords: dict[str, Value]) -> Value:
    """A function that combines the elements along an axis. One that is not known may be any."""
    along = axis.constant if type(axis.constant) is int and name not in ("histogram", "topk") else None
    result = reduced(value, _REDUCTIONS.get(name, ""), along, keep=keywords.get("keep_dims", Value()).constant is True)
    crosses = bool(result.partial - value.partial) or len(result.sweeps) < len(value.sweeps)
    if name in (*_SCANS, *_ORDERS, "softmax"):
        if name in _SCANS and MERGED in value.partial:  # the totals of the earlier tiles
            return value
        mark = Mark.SCAN if name in _SCANS else Mark.ORDER
        return replace(result, axes=value.axes).marked(mark) if crosses or MERGED in value.partial else joined([value])
    index = result.marked(Mark.PLACE) if crosses else result
    if keywords.get("return_indices", Value()).constant is True:
        return replace(index, items=(result, index))
    return index if name.startswith("arg") else replace(result, axes=(NONE,)) if name == "histogram" else result


def _product(args: list[Value], position: int) -> Value:
    left, right = reduced(args[0], "sum", -1, keep=True), reduced(args[position], "sum", -2, keep=True)
    return joined([left, right, *(each for each in args[position + 1 :] if position == 1 or not each.axes)])


def _block_pointer(call: ast.Call, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
    given = dict(zip(("base", "shape", "strides", "offsets", "block_shape"), args, strict=False)) | keywords
    whole = replace(joined([given["base"], given["shape"], given["strides"]]), bounded=True)
    if name == "make_tensor_descriptor":
        return whole
    pairs = zip(given["offsets"].items, given["block_shape"].items, strict=False)
    sides = [added(offset, _lanes(call, side), ast.Add()) for offset, side in pairs]
    block = replace(joined([whole, *sides]), axes=tuple(side.axes[0] for side in sides))
    return added(replace(block, starts=NONE), Value(starts=block.starts), ast.Add())


def _rearranged(name: str, value: Value, others: list[Value]) -> Value | None:
    sides = list(others[0].items if others and others[0].items else others)
    order = [side.constant for side in sides]
    axes: list[Sweeps] = list(value.axes)
    if name in ("trans", "permute"):
        axes = [axes[n] for n in order] if sorted(order, key=str) == [*range(len(axes))] else axes[:-2] + axes[:-3:-1]
    elif name == "expand_dims" and order and type(order[0]) is int:
        axes.insert(order[0] % (len(axes) + 1), NONE)
    elif name == "broadcast_to":
        axes = [NONE] * (len(sides) - len(axes)) + axes
    elif name in ("reshape", "view", "ravel"):
        sweeps, sides = NONE.union(*axes), [side for side in sides if type(side.constant) is not bool] or [Value()]
        axes = [sweeps if side.marks or not any(each.marks for each in sides) else NONE for side in sides]
    elif name == "split":
        axes = axes[:-1]
    elif name == "join":
        value = joined([value, *others])
        axes = [*value.axes, NONE]
    else:
        return None
    return replace(joined([value]), axes=tuple(axes))
