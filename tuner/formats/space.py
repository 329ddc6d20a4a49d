"""A space as a TOML file."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, located
from tuner.core.files import check_keys, read_toml
from tuner.core.space import Space

FORMAT = 1
_KEYS = ("values", "rules", "features")


def read_space(path: Path) -> Space:
    data = read_toml(path, FORMAT)
    with located(path):
        check_keys(data, (*_KEYS, "arch"), "the space")
        overrides = {}
        for arch, table in arch_tables(data).items():
            check_keys(table, _KEYS, f"[arch.{arch}]")
            overrides[arch] = _parse(table)
        return replace(_parse(data), overrides=overrides)


def arch_tables(data: dict[str, Any]) -> dict[str, Any]:
    """The `[arch.NAME]` tables, with their names checked."""
    tables = data.get("arch", {})
    if not isinstance(tables, dict):
        raise TunerError("arch must hold tables, such as [arch.sm_90]")
    for arch in tables:
        if not re.fullmatch(r"cpu|sm_\d+", arch):
            raise TunerError(f"unknown architecture {arch!r}; write cpu, or a name such as sm_90")
    return tables


def _parse(table: dict[str, Any]) -> Space:
    values = table.get("values", {})
    for inner in (values, table.get("features")):
        if isinstance(inner, dict) and "rules" in inner:
            raise TunerError("TOML reads `rules` as part of the table above it; move it above [values] and [features]")
    return Space.parse(values, table.get("rules", ()), table.get("features"))
