"""Checks the options that several operations share. Messages name each option as its flag."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError

# One shape is a dict of dimensions, or text such as "M=16,N=4096". A path is a file of shapes.
Shape = Mapping[str, Any] | str | os.PathLike[str]
Shapes = Shape | Iterable[Shape] | None

_MOST = 10**6


def check_positive(flag: str, value: object, whole: bool = False) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
        raise TunerError(f"{flag} must be a {'whole ' * whole}number, not {value!r:.60}")
    if not 0 < value <= _MOST:  # type: ignore[operator]
        shown = f"{value:g}" if isinstance(value, float) else f"{value!s:.60}"
        raise TunerError(f"{flag} must be above 0 and at most {_MOST:,}, not {shown}")


def check_card_options(gpu: object, seed: object, timeout: object, jobs: object) -> None:
    if not isinstance(gpu, str):
        raise TunerError(f"--gpu must be a name such as h100, auto or cpu, not {gpu!r:.60}")
    if not isinstance(seed, int):
        raise TunerError(f"--seed must be a whole number, not {seed!r:.60}")
    if not -(2**63) <= seed < 2**64:  # what torch takes
        raise TunerError(f"--seed must fit in 64 bits, not {seed!s:.60}")
    check_positive("--timeout", timeout)
    check_positive("--jobs", jobs, whole=True)


def listed(value: Any) -> list[Any]:
    """An option that takes one value or several, as a list."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if several else [] if value is None else [value]


def listed_shapes(shapes: Shapes) -> list[Any]:
    """Text that stands alone, and has no `=` or names a file, is the path of a file of shapes."""
    if isinstance(shapes, str) and ("=" not in shapes or os.path.isfile(shapes)):  # noqa: PTH113 (never raises)
        return [Path(shapes)]
    return [Path(shape) if isinstance(shape, os.PathLike) else shape for shape in listed(shapes)]


def comma_separated(value: Any) -> str:
    """An option such as `devices=[0, 1]` as its flag would have it."""
    return ",".join(map(str, listed(value)))


def parse_devices(text: str) -> list[int] | None:
    """The cards' numbers, or None for all."""
    if text.strip().lower() == "all":
        return None
    if not re.fullmatch(r" *[0-9]{1,3} *(, *[0-9]{1,3} *)*", text):
        raise TunerError(f"--devices takes all, or card numbers such as 0,1,2,3, not {text!r:.60}")
    return list(dict.fromkeys(map(int, text.split(","))))


def tolerance_of(percent: str | float | None) -> float | None:
    """`--tolerance`, such as 5 or "5%", as a share."""
    if percent is None:
        return None
    with suppress(ValueError):
        if 0 <= (share := float(str(percent).removesuffix("%")) / 100) < math.inf:
            return share
    raise TunerError(f"--tolerance is a percentage, such as 5 or 5%, not {percent!r:.60}")
