"""The plain values that host code looks up in a global dict, set or object, as in `SETTINGS.get("causal")`."""

import dis
from argparse import Namespace
from collections.abc import Hashable
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tuner.capture.host.definition import codes_in
from tuner.capture.kernel_text import is_shared

Entries = dict[Any, Any] | set[Any]


class Modes:
    """Finds the places once, and reads them at each call. What the functions set is a cache, and is left out."""

    def __init__(self, functions: list[FunctionType], read: frozenset[str]) -> None:
        codes = [(code, function.__globals__) for function in functions for code in codes_in(function.__code__)]
        names = read.difference(*(_assigned_in(code) for code, _ in codes))
        places: dict[tuple[int, str, str], dict[str, Any]] = {}
        for code, scope in codes:
            for name in code.co_names:
                if (entries := _entries(scope.get(name))) is not None:
                    held = (key for key in names if _flag(entries, key) is not None)
                    keys = names & {*held, *_strings_beside(code, name)}
                    places |= {(id(scope), name, key): scope for key in sorted(keys)}
        self.places = [(scope, name, key) for (_, name, key), scope in places.items()]

    def __call__(self) -> tuple[Hashable, ...]:
        found = [(name, key, _flag(_entries(scope.get(name)) or {}, key)) for scope, name, key in self.places]
        return tuple([each for each in found if each[2] is not None])


def _entries(value: Any) -> Entries | None:
    """None for a global that holds no mode."""
    if issubclass(kind := type(value), dict | set):
        return value  # type: ignore[no-any-return]
    is_users = not (is_shared(kind.__module__) or callable(value) or issubclass(kind, ModuleType))
    return getattr(value, "__dict__", None) if is_users or kind in (SimpleNamespace, Namespace) else None


def _flag(entries: Entries, key: str) -> float | str | None:
    value = entries.get(key) if isinstance(entries, dict) else key in entries or None
    return value if type(value) in (bool, int, float, str) else None


def _strings_beside(code: CodeType, name: str) -> set[Any]:
    """The constants in `"key" in NAME` and `NAME.get("key")`."""
    steps = list(dis.get_instructions(code))
    near = (steps[max(at - 1, 0) : at + 3] for at, step in enumerate(steps) if step.argval == name)
    return {step.argval for each in near for step in each if step.opname == "LOAD_CONST"}


def _assigned_in(code: CodeType) -> set[Any]:
    """The attributes and the constant keys that it assigns to."""
    steps = list(dis.get_instructions(code))
    keys = (step for step, after in pairwise(steps) if step.opname == "LOAD_CONST" and after.opname == "STORE_SUBSCR")
    return {step.argval for step in (*keys, *(step for step in steps if step.opname == "STORE_ATTR"))}
