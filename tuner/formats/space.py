"""A space as a TOML file."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, located
from tuner.core.files import check_keys, read_toml
from tuner.core.space import Space

FORMAT = 1
_KEYS = ("values", "rules", "features")


def read_space(path: Path) -> Space:
    return _space_in(path, read_toml(path, FORMAT))


def read_changes(path: Path, known: Collection[str]) -> tuple[Space, list[str]]:
    """A file that changes a space with the `known` names, and the parameters that it removes by listing no value."""
    data = read_toml(path, FORMAT)
    values = data.get("values")
    removed = [name for name, listed in _flat(values).items() if listed == []] if isinstance(values, dict) else []
    kept = {"values": {k: v for k, v in _flat(data["values"]).items() if k not in removed}} if removed else {}
    return _space_in(path, data | kept, known), removed


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `kernel.num_warps = [4]` as a table in a table."""
    found: dict[str, Any] = {}
    for name, listed in values.items():
        found |= {f"{name}.{k}": v for k, v in _flat(listed).items()} if isinstance(listed, dict) else {name: listed}
    return found


def _space_in(path: Path, data: dict[str, Any], known: Collection[str] = ()) -> Space:
    with located(path):
        check_keys(data, (*_KEYS, "arch"), "the space")
        overrides = {}
        for arch, table in arch_tables(data).items():
            check_keys(table, _KEYS, f"[arch.{arch}]")
            overrides[arch] = _parse(table, known)
        return replace(_parse(data, known), overrides=overrides)


def arch_tables(data: dict[str, Any]) -> dict[str, Any]:
    """The `[arch.NAME]` tables, with their names checked."""
    tables = data.get("arch", {})
    if not isinstance(tables, dict):
        raise TunerError("arch must hold tables, such as [arch.sm_90]")
    for arch in tables:
        if not re.fullmatch(r"cpu|sm_\d+", arch):
            raise TunerError(f"unknown architecture {arch!r}; write cpu, or a name such as sm_90")
    return tables


def _parse(table: dict[str, Any], known: Collection[str]) -> Space:
    values = table.get("values", {})
    for inner in (values, table.get("features")):
        if isinstance(inner, dict) and "rules" in inner:
            raise TunerError("TOML reads `rules` as part of the table above it; move it above [values] and [features]")
    values = _flat(values) if known and isinstance(values, dict) else values
    return Space.parse(values, table.get("rules", ()), table.get("features"), known)
