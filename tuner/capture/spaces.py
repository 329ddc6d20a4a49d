"""The space of a captured kernel. It follows from what the author varies, never from a parameter's name."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.core.task import Config, Value

_WARPS = (1, 2, 4, 8, 16, 32)
# With under a quarter of the author's warps, a long row spills, and takes very long to compile.
_FEWER_WARPS = 4
# Elements of an Inductor tile for each thread. Fewer leave threads idle, and more spill and take long to compile.
_FEWEST, _MOST = 1, 128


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
