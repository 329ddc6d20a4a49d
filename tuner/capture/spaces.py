"""The space of a captured kernel. It follows from what the author varies, never from a parameter's name."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from tuner.core.task import Config, Value

_WARPS = (1, 2, 4, 8, 16, 32)
# With under a quarter of the author's warps, a long row spills, and takes very long to compile.
_FEWER_WARPS = 4
# Elements of an Inductor tile for each thread. Fewer leave threads idle, and more spill and take long to compile.
_FEWEST, _MOST = 1, 128
_DOT_SIDES, _LONGEST_SIDE = (16, 256), 2**16
# Elements for each warp. With a dot they are by the number of sides, and allow 128 x 128 x 128 on four warps.
_PER_WARP, _DOT_PER_WARP = 512, {1: 32, 2: 2**12, 3: 2**19}


@dataclass(frozen=True)
class Traits:
    """What a kernel, or a function that it calls, contains."""

    loops: bool
    dots: bool
    atomics: bool

    @classmethod
    def of(cls, sources: Iterable[str]) -> "Traits":
        text = re.sub(r'(?s)""".*?"""|#[^\n]*', "", "\n".join(sources))
        patterns = (r"\n\s*(for|while)\b", r"\bdot(_scaled)?\(", r"\batomic_add\(")
        return cls(*(bool(re.search(pattern, text)) for pattern in patterns))


@dataclass(frozen=True)
class Proposal:
    values: dict[str, list[Value]]
    rules: list[str]


def in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(set(values), key=lambda v: (0, v, "") if isinstance(v, int | float) else (1, 0, str(v)))


def triton_space(authors: Sequence[Config], traits: Traits) -> Proposal:
    """Launch options, and one step more on each side of the powers of two that the author tries."""
    fewest = min(int(config.get("num_warps") or 1) for config in authors) / _FEWER_WARPS
    wider: dict[str, Sequence[Value]] = {
        "num_warps": [warps for warps in (_WARPS[:-1] if traits.dots else _WARPS) if warps >= fewest],
        "num_stages": (1, 2, 3, 4, 5) if traits.loops and traits.dots else (),  # it pipelines only a dot's loads
        "maxnreg": (None, 128) if traits.dots else (None, 32, 64),
        "num_ctas": (),
    }
    values, widened = {}, []
    for name in authors[0]:
        own = {config[name] for config in authors}
        sizes = [value for value in own if type(value) is int and value > 0 and value.bit_count() == 1]
        if name in wider:
            own |= set(wider[name])
        elif len(sizes) == len(own) > 1:
            least = 16 if traits.dots and min(sizes) >= 16 else 1  # the smallest side of a dot
            own |= set(_powers(max(min(sizes) // 2, least), max(sizes) * 2))
            widened.append(name)
        values[name] = in_order(own)
    if not widened or "num_warps" not in values:
        return Proposal(values, [])
    # A tile far beyond the author's for each warp spills, and takes a minute to compile.
    limit = 2 * max(_per_warp(config, widened) for config in authors)
    return Proposal(values, [f"{' * '.join(widened)} <= {limit} * num_warps"])


def tile_values(written: int, is_side: bool, dots: bool) -> list[Value]:
    """The author's value, halved and doubled: the side of a block, or a count such as that of programs in a group."""
    if not is_side:
        least, most = written / 32 if written.bit_count() == 1 else written / 4, written * 8
    elif dots and written >= _DOT_SIDES[0]:
        least, most = max(written // 8, _DOT_SIDES[0]), max(min(written * 16, _DOT_SIDES[1]), written)
    else:
        least, most = written / 16, max(min(written * 16, _LONGEST_SIDE), written)
    scaled = (written * 2.0**power for power in range(-5, 5))
    return [int(value) for value in scaled if value.is_integer() and least <= value <= most]


def tile_rules(sides: Mapping[str, int], warps: str, own_warps: int, dots: bool) -> list[str]:
    """Keep a block with these sides from growing so far that it spills, and takes a minute to compile."""

    def rule(names: Collection[str], usual: int, growth: int = 1) -> str:
        own = math.ceil(math.prod(sides[name] for name in names) / own_warps)
        return f"{' * '.join(names)} <= {max(growth * own, usual)} * {warps}"

    if not dots:
        return [rule(sides, _PER_WARP, growth=4)]
    limits = [rule(names, usual) for count, usual in _DOT_PER_WARP.items() for names in combinations(sides, count)]
    return [*limits, f"{warps} <= {max(own_warps, 8)}"]


def first_tiles(sides: Mapping[str, int], warps: str, dots: bool) -> list[Config]:
    """Larger blocks, and for a dot those that tensor cores like best. Few configs of a short search can be compiled."""
    larger: list[Config] = [{name: factor * side for name, side in sides.items()} for factor in (4, 2)]
    usual = product((128, 64), repeat=len(sides)) if dots and len(sides) <= 3 else ()
    tiles: list[Config] = [
        {**dict(zip(sides, each, strict=True)), warps: count}
        for each in usual
        for count in ((4, 8) if len(sides) < 3 else (8 if sum(each) > 256 else 4,))
    ]
    return tiles + larger


def single_steps(default: Config, values: Mapping[str, Sequence[Value]]) -> list[Config]:
    """Each parameter's next value up, and then each one's next value down."""
    places = {name: values[name].index(value) for name, value in default.items()}
    moved = ((name, place + step) for step in (1, -1) for name, place in places.items())
    return [{name: values[name][place]} for name, place in moved if 0 <= place < len(values[name])]


def inductor_space(authors: Sequence[Config], limits: Mapping[str, tuple[int, int]], whole_rows: int) -> Proposal:
    """Each block between its limits. A tile also spans the `whole_rows` elements that are reduced without a loop."""
    values: dict[str, list[Value]] = {name: in_order(config[name] for config in authors) for name in authors[0]}
    for name, ends in limits.items():
        values[name] = in_order([*values[name], *_powers(*ends)])
    values["num_warps"] = in_order([*values["num_warps"], *_WARPS])

    loads = [whole_rows * _per_warp(config, limits) / 32 for config in authors]
    tile = " * ".join([str(whole_rows), *limits])
    fewest, most = min(_FEWEST, *loads), max(_MOST, *loads)
    return Proposal(values, [f"{tile} >= {32 * fewest} * num_warps", f"{tile} <= {32 * most} * num_warps"])


def _per_warp(config: Mapping[str, Any], names: Iterable[str]) -> float:
    return float(math.prod(config[name] for name in names) / config["num_warps"])


def _powers(least: int, most: int) -> list[int]:
    return [2**power for power in range(most.bit_length()) if 2**power >= least]
