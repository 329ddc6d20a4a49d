"""Interleaved rounds of timings, taken again while the card is slowed or shared."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from tuner.bench.cards import Card
from tuner.bench.deadline import deadline
from tuner.bench.timing.graph import Graph, GraphRecorder, WarmTimer
from tuner.bench.timing.health import CANARY_SIZE, Health
from tuner.bench.timing.sustained import SustainedTimer
from tuner.bench.timing.timer import Call, ColdTimer, HostTimer

_Timer = ColdTimer | HostTimer | WarmTimer

_LARGE = 8192
_PAUSES_S = (0.0, 0.01, 0.3, 1.0)  # before each further attempt
# After 50 ms of large products an H200 runs 20% slower for 10 ms, and has recovered after 40 to 80.
_REST_S = 0.07
_BATCH = 16  # timings queued before one wait for the card
_FEW_ROUNDS, _CANARY_EVERY_S = 4, 0.025  # a canary beside every trial would double the cost of timing it
_FIRST_ROUNDS = _FEW_ROUNDS + 1
_LEAST_SHARE = 0.01  # of a timing, that is left when the restoring of the inputs is taken out


@dataclass(frozen=True)
class Timings:
    """Each call's series, and what was wrong with the card."""

    us: list[list[float]]
    joules: list[list[float]]  # empty for a call whose energy is unknown
    complaint: str | None


class Stopwatch:
    def __init__(self, card: Card, timeout_s: float) -> None:
        self._card, self._timeout_s = card, timeout_s
        self._timer = HostTimer() if card.index is None else ColdTimer(card)
        self._health = None
        self._stays_unhealthy = False
        self._healthy_until = 0.0
        self.ceilings: dict[str, float] = {}
        if card.index is not None:
            square = torch.randn(CANARY_SIZE, CANARY_SIZE, dtype=torch.float16, device="cuda")
            self._canary = partial(torch.mm, square, square.clone().T, out=torch.empty_like(square))
            self._health = Health(card, self._timer.time([self._canary] * 12, lambda: None))
            self.ceilings = self._measure_ceilings()

    def _measure_ceilings(self) -> dict[str, float]:
        a, b = (torch.randn(_LARGE, _LARGE, dtype=torch.float16, device="cuda") for _ in range(2))
        out = torch.empty_like(a)
        timings = self._timer.time([partial(torch.mm, a, b.T, out=out), partial(out.copy_, a)] * 3, lambda: None)
        product, copy = timings[::2], timings[1::2]
        return {"tflops": round(2e-6 * _LARGE**3 / min(product), 1), "gbps": round(2e-3 * a.nbytes / min(copy), 1)}

    def time(self, calls: Sequence[Call], restore: Call, rounds: int) -> tuple[list[list[float]], str | None]:
        """Each call's timings, and what was wrong with the card if it did not recover."""
        return self._while_healthy(self._timer, calls, restore, rounds)

    def time_in(self, regime: str, calls: Sequence[Call], restore: Call | None, rounds: int) -> Timings:
        """As `time`, in any regime. With no `restore`, a call may follow itself.

        A graph has to hold `restore` before each of its calls. So a graph of that alone is timed too, and subtracted.
        """
        if regime == "cold" or self._health is None or not calls:
            us, complaint = self.time(calls, restore or _nothing, rounds)
            return Timings(us, [[] for _ in calls], complaint)
        steps = [partial(_in_turn, restore, call) for call in (*calls, _nothing)] if restore else calls
        rough, complaint = self.time(steps, _nothing, 1)
        graphs = [self._record(step, us) for step, (us,) in zip(steps, rough, strict=True)]
        if regime == "warm":
            us, complaint = self._while_healthy(self._warm_timer, graphs, _nothing, rounds)
            joules: list[list[float]] = [[] for _ in graphs]
        else:
            windows = self._sustained_timer.time(graphs, rounds)
            us = [[window.us for window in own] for own in windows]
            joules = [[w.joules for w in own if w.joules] if all(w.joules for w in own) else [] for own in windows]
            complaint = complaint or self._health.reported()  # the canary would only show the power cap
        return Timings(_less_last(us), _less_last(joules), complaint) if restore else Timings(us, joules, complaint)

    def cool_down(self) -> None:
        """A brief timing just after sustained load would run at that load's clocks."""
        self._sustained_timer.cool_down()

    def _record(self, call: Call, rough_us: float) -> Graph:
        with deadline(self._timeout_s * _BATCH):
            return self._recorder.record(call, rough_us)

    @cached_property
    def _recorder(self) -> GraphRecorder:
        return GraphRecorder()

    @cached_property
    def _warm_timer(self) -> WarmTimer:
        assert isinstance(self._timer, ColdTimer)
        return WarmTimer(self._card, self._timer)

    @cached_property
    def _sustained_timer(self) -> SustainedTimer:
        return SustainedTimer(self._card, self._timeout_s)

    def _while_healthy(
        self, timer: _Timer, calls: Sequence[Call], restore: Call, rounds: int
    ) -> tuple[list[list[float]], str | None]:
        if self._health is None or (rounds <= _FEW_ROUNDS and time.perf_counter() < self._healthy_until):
            return self._rounds(timer, calls, restore, rounds), None
        # Waiting before every timing of a card that stays unhealthy would stall the search.
        for pause in (*(() if self._stays_unhealthy else _PAUSES_S), None):
            *timings, canary = self._rounds(timer, [*calls, self._canary], restore, rounds)
            # A race that meets the cap only later has brought that on itself, and would do so again.
            if self._health.needs_rest(canary[:_FIRST_ROUNDS]):
                time.sleep(_REST_S)
                self._health.rested(*self._rounds(timer, [self._canary], _nothing, _FIRST_ROUNDS))
                *timings, canary = self._rounds(timer, [*calls, self._canary], restore, rounds)
            complaint = self._health.complaint(canary)
            if complaint is None or pause is None:
                break
            time.sleep(pause)
        self._stays_unhealthy = complaint is not None
        # A race may leave the card at its cap, so the next timing has a canary of its own.
        self._healthy_until = 0.0 if complaint or rounds > _FEW_ROUNDS else time.perf_counter() + _CANARY_EVERY_S
        return timings, complaint

    def _rounds(self, timer: _Timer, calls: Sequence[Call], restore: Call, rounds: int) -> list[list[float]]:
        timings: list[list[float]] = [[] for _ in calls]
        order = [(i + number) % len(calls) for number in range(rounds) for i in range(len(calls))]  # each goes first
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            with deadline(self._timeout_s * len(batch)):
                taken = timer.time([calls[i] for i in batch], restore)
            for i, timing in zip(batch, taken, strict=True):
                timings[i].append(timing)
        return timings


def _nothing() -> None:
    pass


def _in_turn(first: Call, second: Call) -> None:
    first()
    second()


def _less_last(series: list[list[float]]) -> list[list[float]]:
    """The other series, each less the last one, round by round."""
    *others, last = series
    return [[max(a - b, _LEAST_SHARE * a) for a, b in zip(own, last, strict=False)] for own in others]
