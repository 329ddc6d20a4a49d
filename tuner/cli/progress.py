"""Progress on stderr: a live display on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Self

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tuner.cli.console import console, live_display, note, printable
from tuner.core.task import key_of, text_of
from tuner.search.loop import Listener
from tuner.search.tally import Tally

_REDRAW_S = 0.25
_PLAIN_LINE_S = 5.0
_OTHER_LINES = 5  # of the display, besides its shapes


class Progress(Listener):
    def __init__(self, kernel: str, started: float) -> None:
        self._kernel, self._started = kernel, started
        self._searches: dict[Hashable, Sequence[Tally]] = {}
        self._shown_at = time.monotonic()
        self._stack = ExitStack()
        self._redraw: Callable[[RenderableType], None] | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._redraw = self._stack.enter_context(live_display())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def show(self, search: Hashable, tallies: Sequence[Tally]) -> None:
        """For searches that share this display."""
        self._searches[search] = tallies
        self.tick([tally for own in self._searches.values() for tally in own])

    def tick(self, tallies: Sequence[Tally]) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW_S if self._redraw else _PLAIN_LINE_S):
            return
        self._shown_at = now
        done, trials = sum(t.outcome is not None for t in tallies), sum(len(t.trials) for t in tallies)
        status = (
            f"{self._kernel}: {now - self._started:.0f} s, {trials:,} trials, {done} of {len(tallies)} have a result"
        )
        if self._redraw is None:
            note(status)
            return
        room = max(1, console(stderr=True).height - _OTHER_LINES)
        shown = tallies if len(tallies) <= room else sorted(tallies, key=lambda t: t.outcome is not None)[:room]
        bar = ProgressBar(len(tallies), done, width=40)
        self._redraw(Group(_table(shown), Text(printable(status), "bold"), bar))


def _table(tallies: Sequence[Tally]) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("shape", no_wrap=True)
    for heading in ("trials", "best", "vs default", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    shapes = [tally.problem.task.shape for tally in tallies]
    named = len({tally.problem.task.kernel for tally in tallies}) > 1
    for tally, shape in zip(tallies, shapes, strict=True):
        own = {name: value for name, value in shape.items() if any(other.get(name) != value for other in shapes)}
        best = tally.curve[-1][1] if tally.curve else None
        default = tally.trials.get(key_of(tally.problem.default or {}))
        default_us = default.measurement.latency_us if default else None
        state = tally.outcome.status if tally.outcome else ""
        table.add_row(
            Text(printable(f"{tally.problem.task.kernel} " * named + text_of(own or shape, " "))),
            str(len(tally.trials)),
            f"{best:,.1f} us" if best else "",
            f"{default_us / best:.2f}x" if best and default_us else "",
            Text(state, "green" if state == "ok" else "red"),
        )
    return table
