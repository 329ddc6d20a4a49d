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

from tuner.cli.render.console import console, live_display, note, printable
from tuner.core.task import key_of, text_of
from tuner.search.loop import Listener
from tuner.search.task_state import TaskState

_REDRAW_S = 0.25
_PLAIN_LINE_S = 5.0
_OTHER_LINES = 5  # of the display, besides its shapes


class Progress(Listener):
    def __init__(self, kernel: str, started: float) -> None:
        self._kernel, self._started = kernel, started
        self._searches: dict[Hashable, Sequence[TaskState]] = {}
        self._shown_at = time.monotonic()
        self._stack = ExitStack()
        self._redraw: Callable[[RenderableType], None] | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._redraw = self._stack.enter_context(live_display())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def show(self, search: Hashable, states: Sequence[TaskState]) -> None:
        """For searches that share this display."""
        self._searches[search] = states
        self.tick([state for own in self._searches.values() for state in own])

    def tick(self, states: Sequence[TaskState]) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW_S if self._redraw else _PLAIN_LINE_S):
            return
        self._shown_at = now
        done, trials = sum(t.outcome is not None for t in states), sum(len(t.trials) for t in states)
        status = (
            f"{self._kernel}: {now - self._started:.0f} s, {trials:,} trials, {done} of {len(states)} have a result"
        )
        if self._redraw is None:
            note(status)
            return
        room = max(1, console(stderr=True).height - _OTHER_LINES)
        shown = states if len(states) <= room else sorted(states, key=lambda t: t.outcome is not None)[:room]
        bar = ProgressBar(len(states), done, width=40)
        self._redraw(Group(_table(shown), Text(printable(status), "bold"), bar))


def _table(states: Sequence[TaskState]) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("shape", no_wrap=True)
    for heading in ("trials", "best", "vs default", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    shapes = [state.problem.task.shape for state in states]
    named = len({state.problem.task.kernel for state in states}) > 1
    for state, shape in zip(states, shapes, strict=True):
        own = {name: value for name, value in shape.items() if any(other.get(name) != value for other in shapes)}
        best = state.curve[-1][1] if state.curve else None
        default = state.trials.get(key_of(state.problem.default or {}))
        default_us = default.measurement.latency_us if default else None
        verdict = state.outcome.status if state.outcome else ""
        table.add_row(
            Text(printable(f"{state.problem.task.kernel} " * named + text_of(own or shape, " "))),
            str(len(state.trials)),
            f"{best:,.1f} us" if best else "",
            f"{default_us / best:.2f}x" if best and default_us else "",
            Text(verdict, "green" if verdict == "ok" else "red"),
        )
    return table
