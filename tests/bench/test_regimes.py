"""The warm and sustained timers, on a simulated card with an L2, a power cap and an energy counter."""

import time
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tuner.bench.timing import graph, stopwatch, sustained

from .test_stopwatch import CARD, stream  # noqa: F401

TICK_US, CAPPED_AFTER_US = 100_000, 300_000


class Simulated:
    """A kernel takes twice as long unless it ran last, and a quarter longer once the card has been busy for long."""

    def __init__(self, stream):  # noqa: F811
        self.stream, self.recording, self.last = stream, None, None
        self.busy_since, self.joules, self.counted_to = 0.0, 0.0, 0.0
        self.readings, self.works, self.watching = [], True, nullcontext

    def kernel(self, us, watts=100):
        def call():
            if self.recording is not None:
                return self.recording.append(call)
            if self.stream.host > self.stream.card:
                self.busy_since = self.stream.host
            capped = self.stream.card - self.busy_since > CAPPED_AFTER_US
            self.stream.launch(us * (1 if self.last is call else 2) * (1.25 if capped else 1), host_us=0)
            self.last = call
            return self._draw(watts)

        return call

    def _draw(self, watts):
        while (tick := (len(self.readings) + 1) * TICK_US) <= self.stream.card:
            self.readings.append(sustained.Reading(self.joules + watts * (tick - self.counted_to) / 1e6, tick / 1e6))
        self.joules += watts * (self.stream.card - self.counted_to) / 1e6
        self.counted_to = self.stream.card

    @property
    def latest(self):
        return next((r for r in reversed(self.readings) if self.works and r.at * 1e6 <= self.stream.host), None)


@pytest.fixture
def card(stream, monkeypatch):  # noqa: F811
    simulated = Simulated(stream)

    class Graph:
        def capture_begin(self, *_, **__):
            self.calls = simulated.recording = []

        def capture_end(self):
            simulated.recording = None

        def replay(self):
            stream.launch(0)
            for call in self.calls:
                call()

    class Event:
        def __init__(self, **_):
            pass

        def record(self):
            self.at = stream.card = max(stream.card, stream.host)

        def synchronize(self):
            stream.host = max(stream.host, self.at)

        def query(self):
            return self.at <= stream.host

        def elapsed_time(self, end):
            return (end.at - self.at) / 1e3

    def sleep(seconds):
        stream.host += seconds * 1e6

    fakes = {"CUDAGraph": Graph, "Event": Event, "Stream": object, "graph_pool_handle": object, "stream": nullcontext}
    for name, fake in (fakes | {"set_sync_debug_mode": str}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(graph, "spin", stream.launch)
    monkeypatch.setattr(sustained, "time", SimpleNamespace(perf_counter=lambda: stream.host / 1e6, sleep=sleep))
    monkeypatch.setattr(sustained, "EnergyMeter", lambda card: simulated)
    watch = stopwatch.Stopwatch(CARD, timeout_s=60)
    simulated.time, simulated.cool_down = watch.time_in, watch.cool_down
    return simulated


def test_warm_is_the_time_of_one_call_with_its_operands_in_l2(card):
    timed = card.time("warm", [card.kernel(3), card.kernel(900)], None, 2)
    assert (timed.us, timed.joules) == ([pytest.approx([3, 3]), pytest.approx([900, 900])], [[], []])


def test_the_restoring_of_inputs_runs_before_every_call_and_is_left_out(card):
    copy, other, kernel = card.kernel(5), card.kernel(5), card.kernel(20)
    assert card.time("warm", [kernel], lambda: (copy(), other()), 2).us == [pytest.approx([40, 40])]


def test_sustained_is_at_the_power_cap_and_each_call_has_its_own_energy(card):
    timed = card.time("sustained", [card.kernel(400, watts=700), card.kernel(800, watts=200)], None, 3)
    assert timed.us == [pytest.approx([500] * 3), pytest.approx([1000] * 3)]
    assert timed.joules == [pytest.approx([0.35] * 3), pytest.approx([0.2] * 3)]


def test_a_load_that_follows_a_short_pause_is_at_the_power_cap_too(card):
    for _ in range(2):
        assert card.time("sustained", [card.kernel(400)], None, 1).us == [pytest.approx([500])]
        card.stream.host += 70_000


def test_only_the_first_trial_after_a_load_waits_for_the_clocks(card):
    card.time("sustained", [card.kernel(400)], None, 1)
    end = card.stream.host
    card.cool_down()
    card.cool_down()
    assert card.stream.host - end == pytest.approx(100_000)


def test_a_call_that_outlasts_the_counters_interval(card):
    timed = card.time("sustained", [card.kernel(4e5, watts=700), card.kernel(4e5, watts=200)], None, 2)
    assert timed.joules == [pytest.approx([350] * 2), pytest.approx([100] * 2)]


def test_a_card_with_no_counter_still_gives_times(card):
    card.works = False
    timed = card.time("sustained", [card.kernel(400)], None, 2)
    assert (timed.us, timed.joules) == ([pytest.approx([500] * 2)], [[]])


def test_a_call_that_waits_for_the_card_is_refused_and_harms_no_other(card):
    with pytest.raises(graph.NotCapturable, match=r"cannot be replayed in a CUDA graph.*torch\.cuda\.synchronize"):
        card.time("warm", [lambda: torch.cuda.synchronize()], None, 1)
    assert card.time("warm", [card.kernel(3)], None, 1).us == [pytest.approx([3])]


def test_the_meter_reads_joules_when_the_count_moves(monkeypatch):
    polls = count()
    monkeypatch.setattr(sustained, "energy_counter", lambda card: "handle")
    monkeypatch.setattr("pynvml.nvmlDeviceGetTotalEnergyConsumption", lambda _: 5000 if next(polls) < 3 else 7500)
    meter, end = sustained.EnergyMeter(CARD), time.monotonic() + 10
    with meter.watching():
        while meter.latest is None and time.monotonic() < end:
            time.sleep(0.001)
    assert meter.latest.joules == 7.5
