"""The two output streams. Users' text is never read as markup."""

import io
import json
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

from rich.console import Console, RenderableType

from tuner.core.errors import ignoring_broken_stderr

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_live_console: Console | None = None  # only what it prints goes above its display; other text is erased with it
_writing = threading.Lock()


def console(stderr: bool = False) -> Console:
    # Without a terminal there is no width to fit, and a wrapped line would defeat grep.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width, force_jupyter=False)


def in_notebook() -> bool:
    return Console().is_jupyter


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def say(text: str = "", style: str | None = None) -> None:
    """A result, on stdout."""
    console().print(printable(text), style=style, soft_wrap=True)


def note(text: str, style: str | None = None) -> None:
    """Progress or advice, on stderr."""
    sys.stdout.flush()  # keeps the two in order in a shared pipe
    with _writing:
        (_live_console or console(stderr=True)).print(printable(text), style=style, soft_wrap=True)


def live_display() -> AbstractContextManager[Callable[[RenderableType], None]]:
    """Gives a function that redraws a display, from any thread. The display is erased at the end."""
    return _notebook_display() if in_notebook() else _terminal_display()


@contextmanager
def _notebook_display() -> Iterator[Callable[[RenderableType], None]]:
    # Rich's own live display would need ipywidgets here.
    output = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def redraw(content: RenderableType) -> None:
        Console(file=(text := io.StringIO()), width=120, force_jupyter=False, force_terminal=True).print(content)
        output.update({"text/plain": text.getvalue()}, raw=True)

    try:
        yield redraw
    finally:
        output.update({"text/plain": ""}, raw=True)


@contextmanager
def _terminal_display() -> Iterator[Callable[[RenderableType], None]]:
    from rich.live import Live

    def redraw(content: RenderableType) -> None:
        with _writing:
            live.update(content, refresh=True)

    global _live_console
    live = Live(console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    live.start()
    _live_console = live.console
    try:
        yield redraw
    finally:
        _live_console = None
        with ignoring_broken_stderr():  # the terminal may have closed
            live.stop()


def warn(text: str) -> None:
    note(f"warning: {text}", "yellow")


def error(text: str) -> None:
    note(f"error: {text}", "red")


def print_json(data: Any) -> None:
    print(json.dumps(data, allow_nan=False))
