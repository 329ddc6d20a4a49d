"""Tuned configs of one kernel: see `config_for`. Written by `tuner export --format python`."""

from __future__ import annotations

from fractions import Fraction
from functools import lru_cache
from math import ceil, log2  # noqa: F401 (for the rules)
from typing import Any


def config_for(gpu: str, dtype: object, /, **shape: Any) -> dict[str, Any] | None:
    """The config of this shape, else of the nearest tuned shape whose config may serve it, else None.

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
    ranked = [(_rank(entry["shape"], shape), entry) for entry in tuned["entries"] if entry["dtype"] == dtype]
    for _, entry in sorted((pair for pair in ranked if pair[0]), key=lambda pair: pair[0]):
        if all(_holds(rule, {**facts, **entry["config"]}, entry["shape"] == shape) for rule in RULES[gpu]):
            return dict(entry["config"])
    return None


def _rank(tuned: dict[str, Any], shape: dict[str, Any]) -> tuple[Any, ...]:
    """Least for the nearest, by the product of the sizes' ratios, then for the smaller. Empty if it cannot serve."""
    if tuned.keys() != shape.keys():
        return ()
    distance, volume = Fraction(1), 1
    for name, ours in shape.items():
        if type(ours) is int and type(tuned[name]) is int and name not in EXACT:
            low, high = sorted(max(abs(size), 1) for size in (ours, tuned[name]))
            distance, volume = distance * Fraction(high, low), volume * max(abs(tuned[name]), 1)
        elif tuned[name] != ours:
            return ()
    return tuned != shape, distance, volume


def _holds(rule: Any, values: dict[str, Any], own_shape: bool) -> bool:
    try:
        return bool(rule(values))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return own_shape  # where a rule cannot be judged, only the search's own verdict counts


FORMAT: int = 1
KERNEL: str = 'scale'
EXACT: list[str] = []
RULES: dict[str, Any] = {
    'cpu-interpreter': [
        lambda v: v['BLOCK'] <= v['N'],
    ],
}
GPUS: dict[str, Any] = {
    'cpu-interpreter': {
        'source': 'c47165ea68e67857',
        'triton': '3.8.0',
        'arch': 'cpu',
        'template': 'scaling:scale',
        'card': {'capability': 0, 'sms': 4, 'shared_bytes': 2147483648},
        'itemsize': {'float32': 4},
        'entries': [
            {'dtype': 'float32', 'shape': {'N': 100}, 'config': {'BLOCK': 64}, 'latency_us': 2085.985, 'interval_us': [2068.189, 2215.127], 'run_id': 'e495ca80e94c41de9ea1f6402c001f0f'},
            {'dtype': 'float32', 'shape': {'N': 300}, 'config': {'BLOCK': 256}, 'latency_us': 2009.612, 'interval_us': [1946.838, 2340.023], 'run_id': 'd57fdf475bf14f4c978e25a53c7ea55c'},
        ],
    },
}
