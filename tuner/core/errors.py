"""The errors that users are meant to read."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class TunerError(Exception):
    """Bad usage or input. The command prints the message as one line and exits 2."""


class NoValidConfig(TunerError):
    """No config obeys the template's rules for this call."""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Starts the message of any error inside with the place that it is about."""
    try:
        yield
    except TunerError as error:
        raise TunerError(f"{where}: {error}") from None


def choices(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, and what there is."""
    by_lower = {option.lower(): option for option in known}
    close = get_close_matches(name.lower(), by_lower, n=1)
    guess = f"did you mean {by_lower[close[0]]}? " if close else ""
    return f"{guess}Known: {', '.join(by_lower.values()) or 'none'}"


def summary(error: BaseException, limit: int = 400) -> str:
    """Someone else's exception as one line. Compilers put the cause last, so a long text keeps its end."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = "..." + text[-limit:]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextmanager
def ignoring_broken_stderr() -> Iterator[None]:
    """A report to a stderr that nobody reads any more must not change the program's exit code."""
    try:
        yield
    except (OSError, SystemExit):  # Rich exits at a broken pipe
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)  # or Python's last flush would fail too
