"""The code of a module that `--format python` writes. The export replaces this docstring and the data.

It also puts the text of `runtime/nearest.py` in place of its import, so that the module needs no other. It must choose
as `tuner.runtime` does.
"""

from __future__ import annotations

from functools import lru_cache
from math import ceil, log2  # noqa: F401 (for the rules)
from re import fullmatch
from typing import Any

from tuner.runtime.nearest import NearestShapes


def config_for(gpu: str, dtype: object, /, **shape: Any) -> dict[str, Any] | None:
    """The config of this shape, else its range's choice, else that of the nearest shape that may serve it, or None.

    `gpu` is the card's name, as `torch.cuda.get_device_name` gives it. `dtype` is a torch dtype or its name.
    """
    config = _choose(gpu, str(dtype).rpartition(".")[2], tuple(sorted(shape.items())))
    return None if config is None else dict(config)


@lru_cache(maxsize=16384)
def _choose(gpu: str, dtype: str, dimensions: tuple[tuple[str, Any], ...]) -> dict[str, Any] | None:
    if gpu not in GPUS:
        return None
    shape, tuned = dict(dimensions), GPUS[gpu]
    facts = {"dtype": dtype, "itemsize": tuned["itemsize"].get(dtype), **tuned["card"], **shape}
    group, sizes = _split(shape)
    entries, own, nearest, bits = _groups(gpu).get((dtype, group), ([], {}, None, []))

    def obeys(config: dict[str, Any], own_shape: bool = False) -> bool:
        values = {**facts, **config}
        return all(_holds(rule, values, own_shape) for rule in RULES[gpu])

    if sizes in own and obeys(own[sizes], own_shape=True):
        return dict(own[sizes])
    for entry in tuned["ranges"]:
        for config in filter(obeys, _preferred(entry, shape) if entry["dtype"] == dtype else ()):
            return dict(config)
    found = nearest and nearest.find(sizes, lambda at: 0 if obeys(entries[at]["config"]) else bits[at])
    return None if found is None else dict(entries[found]["config"])


def _preferred(entry: dict[str, Any], shape: dict[str, Any]) -> list[dict[str, Any]]:
    """A range's configs in the order that its tree gives at this shape, or none if the shape is not in the range."""
    written, derived, node = entry["shape"], entry["derived"], entry["tree"]
    if {*written, *derived} != {*shape} or not all(_within(shape[name], written[name]) for name in written):
        return []
    if any(values and shape[name] not in values for name, values in derived.items()):
        return []
    try:
        while isinstance(node, dict):
            node = node["low" if INPUTS[entry["inputs"][node["input"]]](shape) <= node["limit"] else "high"]
    except (ValueError, ArithmeticError):
        node = []
    return [*(entry["configs"][position] for position in node), *entry["configs"]]


def _within(value: Any, written: Any) -> bool:
    ends = fullmatch(r"([0-9]+)\.\.([0-9]+)(?::([0-9]+))?", str(written))
    if ends is None:
        return bool(value == written)
    first, last, step = map(int, ends.groups("1"))
    return type(value) is int and value in range(first, last + 1, step)


def _split(shape: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """What a tuned shape must share with this one to serve it, and the sizes in which it may differ."""
    free = [name for name in sorted(shape) if type(shape[name]) is int and name not in EXACT]
    return tuple((n, None if n in free else shape[n]) for n in sorted(shape)), tuple(shape[n] for n in free)


@lru_cache(maxsize=None)  # noqa: UP033 (Python 3.8 has no `cache`)
def _groups(gpu: str) -> dict[Any, Any]:
    """For each kind of shape: its entries, their configs by their sizes, their index, and a bit for each config."""
    groups: dict[Any, Any] = {}
    for entry in GPUS[gpu]["entries"]:
        groups.setdefault((entry["dtype"], _split(entry["shape"])[0]), []).append(entry)
    for key, entries in groups.items():
        sizes, numbers = [_split(entry["shape"])[1] for entry in entries], {}  # type: ignore[var-annotated]
        bits = [1 << numbers.setdefault(repr(entry["config"]), len(numbers)) for entry in entries]
        own = {size: entries[position]["config"] for position, size in enumerate(sizes)}
        groups[key] = entries, own, NearestShapes(sizes, bits), bits
    return groups


def _holds(rule: Any, values: dict[str, Any], own_shape: bool) -> bool:
    try:
        return bool(rule(values))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return own_shape  # where a rule cannot be judged, only the search's own verdict counts


EXACT: list[str] = []
RULES: dict[str, Any] = {}
INPUTS: dict[str, Any] = {}
GPUS: dict[str, Any] = {}
