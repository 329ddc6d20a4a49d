"""How tables and reports write times, ratios and shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuner.core.task import Task, Value


def time_text(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    scale, unit = (1e6, "s") if microseconds >= 1e7 else (1e3, "ms") if microseconds >= 1e4 else (1, "us")
    value = microseconds / scale
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f} {unit}"


def ratio_text(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def value_text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def common_values(mappings: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    first = mappings[0] if mappings else {}
    return {k: v for k, v in first.items() if all(k in other and other[k] == v for other in mappings)}


def reading_order(task: Task) -> tuple[str, list[tuple[str, bool, Any]]]:
    """By dtype, then as the columns read, with numbers in their own order."""
    return task.dtype, [(name, isinstance(value, str), value) for name, value in task.shape.items()]


def energy_text(joules: float | None) -> str:
    if joules is None:
        return ""
    scale, unit = (1.0, "J") if joules >= 0.9995 else (1e3, "mJ") if joules >= 0.9995e-3 else (1e6, "uJ")
    return f"{joules * scale:#.3g}".rstrip(".") + f" {unit}" if joules < 999.5 else f"{joules:,.0f} J"


def short_name(name: str, width: int = 48) -> str:
    """A kernel's name for a table. Inductor's run to hundreds of characters, and end in what tells them apart."""
    return name if len(name) <= width else f"{name[: width - 17]}...{name[-14:]}"
