import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tuner.bench.cards import Card
from tuner.bench.timing.health import Health
from tuner.bench.timing.stopwatch import Stopwatch
from tuner.core.gpu import Gpu

H100 = Card(Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448), 2**36, 0, "GPU-none", clock_hz=1_980_000_000)


def test_the_power_cap_is_no_complaint_but_drift_is():
    health = Health(H100, [28.0] * 5)
    assert health.complaint([34.0]) is None
    assert "2.0 times slower" in health.complaint([56.0])


def test_a_card_that_is_slow_from_the_start_is_noticed():
    assert "14% of the card's peak" in Health(H100, [112.0] * 5).complaint([112.0])


def test_timings_at_the_power_cap_are_taken_again_after_a_rest(monkeypatch):
    """The card here is 20% slower until it has rested, as after 50 ms of large products."""
    card = SimpleNamespace(slowdown=1.2, rests=0)
    monkeypatch.setattr(time, "sleep", lambda seconds: vars(card).update(slowdown=1.0, rests=card.rests + 1))
    stopwatch = Stopwatch(replace(H100, index=None), 10)
    stopwatch._health, stopwatch._canary = Health(H100, [28.0] * 5), lambda: 28.0
    stopwatch._timer = SimpleNamespace(time=lambda calls, restore: [card.slowdown * call() for call in calls])
    for _ in range(2):
        assert stopwatch.time([lambda: 47.6], lambda: None, 8) == ([[47.6] * 8], None)
    assert card.rests == 1


class Capped:
    """After 50 ms of heavy calls it is 20% slower, until it has had none for 60 ms. Times are in microseconds."""

    def __init__(self):
        self.now = self.load = self.capped_until = 0.0

    def time(self, calls, restore):
        return [self._run(call()) for call in calls]

    def _run(self, us):
        us *= 1.2 if self.now < self.capped_until else 1
        self.now += us + 100
        if us > 300:
            self.load += us
            self.capped_until = self.now + 60e3 if self.load > 50e3 else 0.0
        return us

    def sleep(self, seconds):
        self.now, self.load = self.now + seconds * 1e6, 0.0


@pytest.mark.parametrize("rounds", [1, 4, 8])
def test_a_race_that_meets_the_cap_runs_once_and_does_not_slow_what_follows(monkeypatch, rounds):
    card, runs = Capped(), []
    clock = SimpleNamespace(perf_counter=lambda: card.now / 1e6, sleep=card.sleep)
    monkeypatch.setattr("tuner.bench.timing.stopwatch.time", clock)
    stopwatch = Stopwatch(replace(H100, index=None), 10)
    stopwatch._health, stopwatch._canary, stopwatch._timer = Health(H100, [28.0] * 5), lambda: 28.0, card
    for _ in range(2):
        stopwatch.time([lambda: runs.append(1) or 1400.0] * 6, lambda: None, 16)
        assert stopwatch.time([lambda: 47.6], lambda: None, rounds) == ([[47.6] * rounds], None)
    assert len(runs) == 2 * 6 * 16


def test_a_card_that_stays_a_little_slower_rests_only_once():
    health = Health(H100, [28.0] * 5)
    assert health.needs_rest([30.0] * 8)
    health.rested([30.0] * 8)
    assert not health.needs_rest([30.0] * 8)
