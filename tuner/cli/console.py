"""The two output streams. Users' text is never read as markup."""

import json
import re
import sys
from typing import Any

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(stderr: bool = False) -> Console:
    # Without a terminal there is no width to fit, and a wrapped line would defeat grep.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def say(text: str = "", style: str | None = None) -> None:
    """A result, on stdout."""
    console().print(printable(text), style=style, soft_wrap=True)


def note(text: str, style: str | None = None) -> None:
    """Progress or advice, on stderr."""
    sys.stdout.flush()  # keeps the two in order in a shared pipe
    console(stderr=True).print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    note(f"warning: {text}", "yellow")


def error(text: str) -> None:
    note(f"error: {text}", "red")


def print_json(data: Any) -> None:
    print(json.dumps(data, allow_nan=False))
