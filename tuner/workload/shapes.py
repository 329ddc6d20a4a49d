"""Requests from named values, wherever those were written."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError
from tuner.core.task import Shape, key_of
from tuner.workload.dimension import MAX_CHARACTERS, clean, parse_dimension
from tuner.workload.plan import Request

MAX_DIMENSIONS = 32
MAX_SHAPES = 10_000

Pairs = Sequence[tuple[str, object]]


@contextmanager
def located(where: object) -> Iterator[None]:
    """Starts the message of any error inside with the place that it is about."""
    try:
        yield
    except TunerError as error:
        raise TunerError(f"{where}: {error}") from None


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


def parse_dtypes(names: Iterable[object]) -> list[str]:
    """Torch names without repeats. One text may list several, with commas."""
    return list(dict.fromkeys(dtype_name(part) for name in names for part in str(name).split(",")))


def dimension_names(written: Sequence[str]) -> list[str]:
    """The names, checked. Their case is kept, since only the template knows it; `dtype` may have any."""
    if len(written) > MAX_DIMENSIONS:
        raise TunerError(f"a shape may have {MAX_DIMENSIONS} dimensions, not {len(written)}")
    names = ["dtype" if clean(name).lower() == "dtype" else clean(name) for name in written]
    for name in names:
        if not name.isprintable() or not 0 < len(name) <= MAX_CHARACTERS:
            raise TunerError(f"{name!r:.40} cannot name a dimension")
        if name in ("config", "device"):
            raise TunerError(f"{name} is reserved and cannot name a dimension")
        if names.count(name) > 1:
            raise TunerError(f"{name} is given twice")
    return names


def expand(pairs: Pairs) -> list[Request]:
    """One request for each combination of the values that are lists."""
    if not pairs:
        raise TunerError("the shape is empty")
    names = dimension_names([name for name, _ in pairs])
    listed = [value if isinstance(value, list) else [value] for _, value in pairs]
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
        requests.append(Request(shape, None if dtype is None else str(dtype)))
    return requests


def distinct(requests: Iterable[Request]) -> list[Request]:
    """In order and without repeats. Stops reading at the limit."""
    kept: dict[object, Request] = {}
    for count, request in enumerate(requests, 1):
        if count > MAX_SHAPES:
            raise TunerError(f"there are more than {MAX_SHAPES:,} shapes, which is the limit")
        kept.setdefault((request.dtype, key_of(request.shape)), request)
    return list(kept.values())
