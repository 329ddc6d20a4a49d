"""What a search is doing, on stderr: a live display on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tuner.api.observer import Observer
from tuner.cli.render import console
from tuner.core.measurement import Trial
from tuner.core.task import key_of, text_of
from tuner.core.text import short_name
from tuner.search.culprits import shared_values

if TYPE_CHECKING:
    from tuner.search.task_state import TaskState

_REDRAW_S = 0.25
_PLAIN_LINE_S = 5.0
_OTHER_LINES = 5  # of the display, besides its shapes


class Progress(Observer):
    """Prints an operation's events. Inside a `with` block, a terminal or a notebook shows a live display."""

    def __init__(self) -> None:
        self._started = self._shown_at = time.monotonic()
        self._stack = ExitStack()
        self._redraw: Callable[[RenderableType], None] | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty() or console.in_notebook():
            self._redraw = self._stack.enter_context(console.live_display())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def searching(self) -> Self:
        self._started = time.monotonic()
        return self

    def note(self, text: str) -> None:
        console.note(text)

    def warn(self, text: str) -> None:
        console.warn(text)

    def progress(self, states: Sequence["TaskState"], trials: int) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW_S if self._redraw else _PLAIN_LINE_S):
            return
        self._shown_at = now
        done = sum(state.outcome is not None for state in states)
        status = (
            f"{_title(states)}: {now - self._started:.0f} s, {trials:,} trials, {done} of {len(states)} have a result"
        )
        if self._redraw is None:
            self.note(status)
            return
        rows = max(1, console.console(stderr=True).height - _OTHER_LINES)
        shown = states if len(states) <= rows else sorted(states, key=lambda s: s.outcome is not None)[:rows]
        bar = ProgressBar(len(states), done, width=40)
        self._redraw(Group(_table(shown), Text(console.printable(status), "bold"), bar))

    def tried(self, trials: Sequence[Trial]) -> None:
        """One paragraph for each kind of failure, with what the configs that failed so have in common."""
        for status in dict.fromkeys(trial.measurement.status for trial in trials if not trial.measurement.ok):
            if status == "out_of_resources" and any(trial.measurement.ok for trial in trials):
                continue  # any space that is worth searching goes past the card's limits
            failed = [trial for trial in trials if trial.measurement.status == status]
            tasks = {trial.task for trial in failed}
            passing = [trial.config for trial in trials if trial.measurement.ok and trial.task in tasks]
            shared = shared_values([trial.config for trial in failed], passing)
            first = failed[0]
            console.note(
                f"{first.task.kernel}: {len(failed)} rejected as {status}" + (f"; {shared}" if shared else ""), "yellow"
            )
            where = f"{text_of(first.config)} at {text_of(first.task.shape)}"
            console.note(f"  such as {where}: {first.measurement.reason}")


def _title(states: Sequence["TaskState"]) -> str:
    kernels, gpus = ({getattr(state.problem.task, name) for state in states} for name in ("kernel", "gpu"))
    return (
        f"{len(gpus)} kinds of card"
        if len(gpus) > 1
        else short_name(kernels.pop())
        if len(kernels) == 1
        else f"{len(kernels)} kernels"
    )


def _table(states: Sequence["TaskState"]) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("shape", no_wrap=True)
    for heading in ("trials", "best", "vs default", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    shapes = [state.problem.task.shape for state in states]
    named = len({state.problem.task.kernel for state in states}) > 1
    for state, shape in zip(states, shapes, strict=True):
        own = {name: value for name, value in shape.items() if any(other.get(name) != value for other in shapes)}
        best = state.curve[-1][1] if state.curve else None
        default = state.trials.get(key_of(state.default or {}))
        default_us = default.measurement.latency_us if default else None
        verdict = state.outcome.status if state.outcome else ""
        table.add_row(
            Text(
                console.printable(f"{short_name(state.problem.task.kernel, 32)} " * named + text_of(own or shape, " "))
            ),
            str(len(state.trials)),
            f"{best:,.1f} us" if best else "",
            f"{default_us / best:.2f}x" if best and default_us else "",
            Text(verdict, "green" if verdict == "ok" else "red"),
        )
    return table
