"""Shapes from names and values, wherever those were written: a flag, a file or a Python call."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import product
from typing import Any

import numpy as np

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, located
from tuner.core.ranges import ranges_in
from tuner.core.task import Shape, key_of
from tuner.formats.table import NO_NUMBER, clean, is_number, parse_number
from tuner.workload.plan import WEIGHT, Request

MAX_SIZE = 2**63 - 1
MAX_CHARACTERS = 200
MAX_DIMENSIONS = 32
MAX_SHAPES = 10_000

_RANGE = re.compile(r"(?:[-+0-9][-+0-9.,_' a-z]*?)?\.\.[-+0-9.,_' a-z=]*(?::.*)?", re.IGNORECASE)
_ABBREVIATED = re.compile(r"[0-9.]+ ?[kmg]i?", re.IGNORECASE)
_ROUNDED = re.compile(r"[0-9][.,][0-9]+e\+?[0-9]{1,2}", re.IGNORECASE)


def parse_dimension(name: str, value: object) -> bool | int | str:
    """A size, flag or word, from text or from a JSON, TOML or Python value."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return _size(name, Decimal(value), value)
    if not isinstance(value, str):
        raise TunerError(f"{name} is {value!r:.60}; a shape holds whole numbers, true, false and words")
    if len(value) > MAX_CHARACTERS:
        raise TunerError(f"{name} is longer than {MAX_CHARACTERS} characters")
    text = clean(value)
    if not text:
        raise TunerError(f"{name} has no value")
    if NO_NUMBER.fullmatch(text):
        raise TunerError(f"{name} is {text}, where a value should be")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _ABBREVIATED.fullmatch(text):
        raise TunerError(f"{name} is {text}, which may count in 1000s or in 1024s; write the number out")
    if looks_like_range(text):
        return _range(name, text)
    if is_number(text):
        if (number := parse_number(name, text)) is None:
            raise TunerError(f"{name} is {text}, which is not one number")
        return _size(name, number, text)
    if not text.isprintable():
        raise TunerError(f"{name} is {value!r}, which holds a character that cannot be printed")
    return value.strip()


def looks_like_range(text: str) -> bool:
    """Whether cleaned text is meant as a range, good or bad."""
    return _RANGE.fullmatch(text) is not None and any(map(str.isdecimal, text))


def _range(name: str, text: str) -> int | str:
    """In its one spelling. A range of one size is that size."""
    ends, colon, step = text.partition(":")
    parts = [part.strip() for part in [*ends.split("..", 1), step if colon else "1"]]
    if "..." in text or not all(part and ".." not in part for part in parts):
        raise TunerError(f"{name} is {text}; write a range as 1..8192, or with a step as 128..8192:128")
    first, last, every = sizes = [parse_dimension(name, part) for part in parts]
    if any(type(size) is not int for size in sizes):
        raise TunerError(f"{name} is {text}; the ends and the step of a range are whole numbers")
    written = f"{first}..{last}" + (f":{every}" if every != 1 else "")
    return written if len(ranges_in({name: written})[name]) > 1 else first


def _weight(value: object) -> float | None:
    """None for what is no number, which can only be a dimension named `weight`."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and is_number(text := clean(value).removesuffix("%").strip()):
        # A weight, unlike a size, may have lost digits to a spreadsheet.
        rounded = _ROUNDED.fullmatch(text) and Decimal(text.replace(",", "."))
        number = None if looks_like_range(text) else rounded or parse_number(WEIGHT, text)
        value = number / 100 if number and "%" in clean(value) else number
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    if not 0 <= value <= MAX_SIZE:
        raise TunerError(f"{WEIGHT} is {value}; it must be a number from 0 to 2^63 - 1")
    return float(value)


def _size(name: str, number: Decimal, written: object) -> int:
    if number.copy_abs() > MAX_SIZE:
        raise TunerError(f"{name} is larger than the limit of 2^63 - 1")
    if number < 0:
        raise TunerError(f"{name} is {written}; a size cannot be negative")
    if number != int(number):
        raise TunerError(f"{name} is {written}; a size is a whole number")
    return int(number)


def parse_shape(text: str) -> Request:
    """One `--shape`: `M=16,causal=true,layout=nt`, perhaps with a `dtype`."""
    with located(f"--shape {text!r:.80}"):
        pairs = []
        for part in re.split(r"[,;\s]+", "=".join(side.strip() for side in text.split("="))):
            if part.count("=") == 1:
                name, _, value = part.partition("=")
                pairs.append((name, value))
            elif part:
                raise TunerError(f"{part!r:.40} is not NAME=VALUE; write a shape as M=16,N=4096")
        return expand(pairs)[0]


def parse_mapping(shape: object) -> list[Request]:
    """A shape as a dict, whose values may be lists: `{"M": [1, 16], "N": 4096}`."""
    if not isinstance(shape, Mapping):
        raise TunerError(f'a shape must be a dict such as {{"M": 16}}, text or a path, not {shape!r:.60}')
    with located(f"the shape {shape!r:.80}"):
        return expand(list(shape.items()))


def parse_dtypes(names: Iterable[object]) -> list[str]:
    """Torch names without repeats. One text may list several, with commas."""
    return list(dict.fromkeys(dtype_name(part) for name in names for part in str(name).split(",")))


def dimension_names(written: Sequence[str]) -> list[str]:
    """The names, checked. Their case is kept, since only the template knows it; `dtype` may have any."""
    if len(written) > MAX_DIMENSIONS:
        raise TunerError(f"a shape may have {MAX_DIMENSIONS} dimensions, not {len(written)}")
    for name in written:
        if not isinstance(name, str):
            raise TunerError(f"{name!r:.40} cannot name a dimension")
    names = ["dtype" if clean(name).lower() == "dtype" else clean(name) for name in written]
    for name in names:
        if not name.isprintable() or not 0 < len(name) <= MAX_CHARACTERS:
            raise TunerError(f"{name!r:.40} cannot name a dimension")
        if name in ("config", "device"):
            raise TunerError(f"{name} is reserved and cannot name a dimension")
        if names.count(name) > 1:
            raise TunerError(f"{name} is given twice")
    return names


def expand(pairs: Sequence[tuple[str, Any]]) -> list[Request]:
    """One request for each combination of the values that are lists."""
    if not pairs:
        raise TunerError("the shape is empty")
    given = dict(zip(dimension_names([name for name, _ in pairs]), (value for _, value in pairs), strict=True))
    weighs = next((name for name in given if name.lower() == WEIGHT), WEIGHT)
    if (weight := _weight(given.get(weighs))) is not None:
        del given[weighs]
    names = list(given)
    listed = [value if isinstance(value, list | tuple | range) else [value] for value in given.values()]
    if (count := math.prod(map(len, listed))) > MAX_SHAPES:
        raise TunerError(f"the lists make {count:,} shapes; the limit is {MAX_SHAPES:,}")
    columns: list[list[bool | int | str]] = []
    for name, values in zip(names, listed, strict=True):
        if not values:
            raise TunerError(f"{name} has an empty list of values")
        columns.append([dtype_name(value) if name == "dtype" else parse_dimension(name, value) for value in values])
    requests = []
    for combination in product(*columns):
        shape: Shape = dict(zip(names, combination, strict=True))
        dtype = shape.pop("dtype", None)
        requests.append(Request(shape, None if dtype is None else str(dtype), weight=weight))
    return requests


def distinct(requests: Iterable[Request]) -> list[Request]:
    """In order and without repeats, but for those with weights, which add up. Stops reading at the limit."""
    kept: dict[object, Request] = {}
    for count, request in enumerate(requests, 1):
        if count > MAX_SHAPES:
            raise TunerError(f"there are more than {MAX_SHAPES:,} shapes, which is the limit")
        kept.setdefault((request.dtype, key_of(request.shape), request.weight is not None and count), request)
    return list(kept.values())
