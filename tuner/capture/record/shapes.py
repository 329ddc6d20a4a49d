"""Counts the shapes of one kernel or host function in a running program, and chooses the hottest for recording."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.capture.event_log import EventLog

_MAX_KNOWN = 4096  # a service may see a new length with each request
_HOTTER = 2  # times the coldest chosen shape, so that shapes of about equal work do not keep displacing each other


@dataclass
class ShapeState:
    about: dict[str, Any]  # names the kernel and the shape in each event
    facts: dict[str, Any]  # logged once, when it is first chosen
    elements: int  # of its tensors. One kernel's time is taken to grow with them.
    launches: int = 0  # in this process
    counter: int | None = None  # in the event log, once it has been chosen
    chosen: bool = False
    samples: int = 0
    claim: Path | None = None  # the process that creates this file records the shape
    has_tiles: bool = False  # of a call that this process has recorded

    @property
    def work(self) -> int:
        return self.launches * self.elements


class KernelShapes:
    """Several objects may stand for one kernel, and several keys for one shape.

    The first shapes are chosen as they come. A later one takes the place of the coldest once it has done more work.
    """

    def __init__(self, log: EventLog, session: Path, most: int) -> None:
        self._log, self._session, self._most = log, session, most
        self._known: dict[str, ShapeState] = {}  # by id
        self._chosen: list[ShapeState] = []
        self._others: int | None = None  # the counter of all shapes that were never chosen
        self._reason = f"only the {most} hottest shapes of a kernel are recorded (tuner capture --max-shapes)"

    @property
    def is_full(self) -> bool:
        return len(self._known) >= _MAX_KNOWN + self._most

    def state(self, id: str, make: Callable[[], ShapeState]) -> ShapeState:
        state = self._known.get(id) or make()
        if not self.is_full:
            self._known[id] = state
        return state

    def count(self, state: ShapeState) -> None:
        """One more launch."""
        if not state.chosen and self._make_room(state.work + state.elements):
            self._choose(state)
        if state.counter is None and self._others is None:
            self._others = self._log.add(**state.about | {"shape": {}, "dtype": ""}, reason=self._reason)
        self._log.counts[(self._others if state.counter is None else state.counter) or 0] += 1
        state.launches += 1

    def _make_room(self, work: int) -> bool:
        if len(self._chosen) < self._most:
            return True
        coldest = min(self._chosen, key=lambda state: state.work)
        if work <= _HOTTER * coldest.work:
            return False
        coldest.chosen = False
        self._chosen = [state for state in self._chosen if state.chosen]
        self._log.add(**coldest.about, chosen=-1, displaced=self._reason)
        return True

    def _choose(self, state: ShapeState) -> None:
        counter, state.chosen = self._log.add(**state.about, **state.facts, chosen=1), True
        self._chosen.append(state)
        self._known[state.about["shape"]["id"]] = state
        if state.counter is None:
            state.counter = counter
            state.claim = self._session / f"{state.about['source']}-{state.about['shape']['id']}.claim"
            self._log.counts[counter] += state.launches
            self._log.counts[self._others or 0] -= state.launches
