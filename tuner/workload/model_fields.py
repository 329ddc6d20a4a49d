"""Reads single fields of a model's `config.json`, with errors that name them."""

from typing import Any

from tuner.core.errors import TunerError
from tuner.workload.shapes import parse_dimension

MAX_SIZE = 2**24  # so that products of sizes stay exact in an expression

Fields = dict[str, Any]


def size_at(fields: Fields, key: str, default: int | None = None) -> int:
    if fields.get(key) is None:
        if default is None:
            raise TunerError(f"it has no {key}")
        return default
    size, least = parse_dimension(key, fields[key]), 0 if default == 0 else 1
    if type(size) is not int or not least <= size <= MAX_SIZE:
        raise TunerError(f"{key} is {fields[key]!r:.60}; it must be a whole number from {least} to {MAX_SIZE:,}")
    return size


def share_at(fields: Fields, key: str, tp: int, default: int | None = None) -> int:
    size = size_at(fields, key, default)
    if size % tp:
        raise TunerError(f"--tp {tp} does not divide {key}, which is {size}")
    return size // tp


def list_at(fields: Fields, key: str) -> list[Any]:
    value = fields.get(key)
    return value if isinstance(value, list) else [] if value is None else [value]
