"""Traces a running program in short windows, with markers round each launch, and logs what each window shows."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from tuner.backends.tracers import CardTracer, InterpreterTracer
from tuner.capture.event_log import EventLog
from tuner.capture.proof.trace import Mark, Window, attribute
from tuner.core.errors import summary

_WINDOW_S = 0.5
_MOST_WINDOWS = 60  # that are traced and no warm-up; the program then runs on undisturbed


@dataclass
class Span:
    """One launch, or one call of a pinned host function with all its launches."""

    timed: bool = False
    in_graph: bool = False
    mark: Mark | None = None  # set by whoever launches
    thread: int = field(default_factory=threading.get_ident)


class Windows:
    """A window ends at a launch, on the launching thread, so every marked launch lies wholly in one trace.

    After each traced window that was no warm-up comes one that is not traced.
    """

    def __init__(self, tracer: CardTracer | InterpreterTracer, log: EventLog) -> None:
        self._tracer, self._log, self._lock = tracer, log, threading.Lock()
        self._window, self._marks = Window(False, warm_up=True), list[Mark]()
        self._began, self._left = float("-inf"), _MOST_WINDOWS
        self._open: Span | None = None
        self._graphs: WeakKeyDictionary[Any, list[Mark]] = WeakKeyDictionary()
        self._captured: list[Mark] | None = None  # the marks of the graph that is being captured

    def note_warm_up(self) -> None:
        self._window.warm_up = True

    def count_untraced(self) -> bool:
        """Counts a launch that needs no `span`, or else returns False. A span's host time would lower the rate."""
        if not self.is_untraced() or (self._left and time.perf_counter() - self._began > _WINDOW_S):
            return False
        self._window.launches += 1
        return True

    def is_untraced(self) -> bool:
        """Whether no trace, graph or span is open."""
        return not self._window.traced and self._captured is None and self._open is None

    @contextmanager
    def span(self) -> Iterator[Span]:
        """Inside another span of this thread it is that one. Beside one of another thread it is not timed."""
        if not self._enter(span := Span()):
            outer = self._open
            yield outer if outer and outer.thread == span.thread else span
            return
        try:
            span.in_graph = self._tracer.capturing()
            marks = self._captured if span.in_graph else self._count(1)
            if marks is None:
                yield span
                return
            span.timed, mark = True, Mark()
            self._tracer.mark()
            try:
                yield span
                mark = span.mark or mark
            finally:
                self._tracer.mark()
                marks.append(mark)
        finally:
            self._open = None

    def begin_graph(self, graph: Any) -> None:
        self.note_warm_up()
        with self._lock:  # no window is ending, which would wait for the card and so break the capture
            self._captured = self._graphs[graph] = []

    def end_graph(self) -> None:
        self._captured = None

    @contextmanager
    def replay(self, graph: Any) -> Iterator[None]:
        """The graph holds its launches' markers."""
        own = self._graphs.get(graph)
        if not own or self._tracer.capturing() or not self._enter(Span()):
            yield
            return
        try:
            marks = self._count(len(own))
            yield
            if marks is not None:
                marks += own
        finally:
            self._open = None

    def close(self) -> None:
        self._left = 0
        self._turn()

    def _enter(self, span: Span) -> bool:
        with self._lock:
            if self._open:
                return False
            due = time.perf_counter() - self._began > _WINDOW_S
            if due and self._left and self._captured is None and not self._tracer.capturing():
                self._turn()
            self._open = span
        return True

    def _count(self, launches: int) -> list[Mark] | None:
        """The list that their marks belong in, if they are traced."""
        self._window.launches += launches
        return self._marks if self._window.traced else None

    def _turn(self) -> None:
        """Ends this window and begins the next. If the profiler fails, the program goes on without it."""
        window, self._window = self._window, Window(False)
        try:
            self._end(window)
            steady = window.traced and not window.warm_up
            self._left = max(0, self._left - steady)
            if self._left and not steady:
                self._tracer.start()
                self._window.traced = True
        except Exception as error:
            self._log.add(trace_error=summary(error, 200))
            self._left = 0
        self._began, self._marks = time.perf_counter(), []

    def _end(self, window: Window) -> None:
        found: Window | None = window
        if window.traced:
            self._tracer.mark()
            self._tracer.mark()
            found = attribute(self._tracer.stop(), self._marks)
        elif not self._left or not window.launches:  # at the exit, its time is that of shutting down
            return
        self._tracer.synchronize()
        if found:
            seconds = time.perf_counter() - self._began
            self._log.add(window=vars(replace(found, seconds=seconds, warm_up=window.warm_up)))
        elif self._marks and self._left:  # at the exit, an interrupt may have cut the last launch or replay short
            self._log.add(trace_error="the profiler's trace lacks some of the launches")
