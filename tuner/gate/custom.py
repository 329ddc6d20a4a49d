"""A template's own `compare`."""

import inspect
from typing import Any

from tuner.core.errors import summary
from tuner.core.template import Function
from tuner.gate.reference import OUT_OF_MEMORY


def objection(compare: Function, got: Any, expected: Any, arguments: dict[str, Any]) -> str | None:
    """Why `compare` refuses these results, if it does."""
    args, kwargs = _asked_for(compare, arguments)
    try:
        verdict = compare(got, expected, *args, **kwargs)
        if isinstance(verdict, str):
            return verdict or "`compare` refused the results"
        passed = verdict is None or bool(verdict.all() if hasattr(verdict, "all") else verdict)
    except OUT_OF_MEMORY:
        raise
    except Exception as error:  # results of the wrong shape make it raise more than assertions
        return f"`compare` refused the results: {summary(error)}"
    return None if passed else "`compare` refused the results"


def wants_arguments(compare: Function) -> bool:
    return len(inspect.signature(compare).parameters) > 2


def _asked_for(compare: Function, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments that `compare` has parameters for: by name where the names match, else by position."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    values = list(arguments.values())
    for position, parameter in enumerate(list(inspect.signature(compare).parameters.values())[2:]):
        if parameter.kind is parameter.VAR_POSITIONAL:
            args = [*kwargs.values(), *values[position:]]
            return args, {}
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs = arguments | kwargs if all(name in arguments for name in kwargs) else kwargs
        elif parameter.name in arguments:
            kwargs[parameter.name] = arguments[parameter.name]
        elif parameter.default is parameter.empty and position < len(values):
            kwargs[parameter.name] = values[position]
    return args, kwargs
