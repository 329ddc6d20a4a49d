"""Interleaved rounds of timings, taken again while the card is slowed or shared."""

import time
from collections.abc import Sequence
from functools import partial

import torch

from tuner.bench.cards import Card
from tuner.bench.deadline import deadline
from tuner.bench.timing.health import CANARY_SIZE, Health
from tuner.bench.timing.timer import Call, ColdTimer, HostTimer

_LARGE = 8192
_PAUSES_S = (0.0, 0.01, 0.3, 1.0)  # before each further attempt
_BATCH = 16  # timings queued before one wait for the card
_FEW_ROUNDS, _CANARY_EVERY_S = 4, 0.025  # a canary beside every trial would double the cost of timing it


class Stopwatch:
    def __init__(self, card: Card, timeout_s: float) -> None:
        self._timeout_s = timeout_s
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
        if self._health is None or (rounds <= _FEW_ROUNDS and time.perf_counter() < self._healthy_until):
            return self._rounds(calls, restore, rounds), None
        # Waiting before every timing of a card that stays unhealthy would stall the search.
        for pause in (*(() if self._stays_unhealthy else _PAUSES_S), None):
            *timings, canary = self._rounds([*calls, self._canary], restore, rounds)
            complaint = self._health.complaint(canary)
            if complaint is None or pause is None:
                break
            time.sleep(pause)
        self._stays_unhealthy = complaint is not None
        self._healthy_until = 0.0 if complaint else time.perf_counter() + _CANARY_EVERY_S
        return timings, complaint

    def _rounds(self, calls: Sequence[Call], restore: Call, rounds: int) -> list[list[float]]:
        timings: list[list[float]] = [[] for _ in calls]
        order = [(i + number) % len(calls) for number in range(rounds) for i in range(len(calls))]  # each goes first
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            with deadline(self._timeout_s * len(batch)):
                taken = self._timer.time([calls[i] for i in batch], restore)
            for i, timing in zip(batch, taken, strict=True):
                timings[i].append(timing)
        return timings
