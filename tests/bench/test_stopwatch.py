"""The timing logic, on a simulated stream whose clock the test sets. tests/gpu runs it on a card."""

from types import SimpleNamespace

import pytest
import torch

from tuner.bench.cards import Card
from tuner.bench.timing import stopwatch, timer
from tuner.core.gpu import Gpu

CARD = Card(Gpu("Simulated", 90, 132, 232448), 2**30, 0, "GPU-none", l2_bytes=1024, clock_hz=10**6)


class Stream(torch.overrides.TorchFunctionMode):
    """Work starts when it has been queued and the work before it has ended. Times are in microseconds."""

    def __init__(self):
        self.host = self.card = 0.0
        self.slowdown = lambda: 1

    def launch(self, card_us, host_us=5):
        self.host += host_us
        self.card = max(self.card, self.host) + card_us * self.slowdown()

    def synchronize(self):
        self.host = max(self.host, self.card)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.mm, torch.sum, torch.Tensor.copy_):
            return self.launch(30)
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "device"})


@pytest.fixture
def stream(monkeypatch):
    simulated = Stream()

    class Event:
        def record(self, _):
            self.at = simulated.card = max(simulated.card, simulated.host)

        def query(self):
            return self.at <= simulated.host

        def elapsed_time(self, end):
            return (end.at - self.at) / 1e3

    monkeypatch.setattr(timer, "_events", lambda i, made={}: made.setdefault(i, (Event(), Event())))
    monkeypatch.setattr(timer, "spin", simulated.launch)
    clock = SimpleNamespace(perf_counter=lambda: simulated.host / 1e6, sleep=lambda _: None)
    monkeypatch.setattr(timer, "time", clock)
    monkeypatch.setattr(stopwatch, "time", clock)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", simulated.synchronize)
    for name, value in {"_LARGE": 8, "CANARY_SIZE": 8, "_PAUSES_S": (0, 0)}.items():
        monkeypatch.setattr(stopwatch, name, value)
    with simulated:
        yield simulated


@pytest.mark.parametrize("host_us", [15, 400, 2000])
def test_the_launch_is_left_out_however_slow_the_host(stream, host_us):
    watch = stopwatch.Stopwatch(CARD, timeout_s=60)
    timings, complaint = watch.time([lambda: stream.launch(7, host_us), lambda: stream.launch(9)], lambda: None, 3)
    assert timings == [pytest.approx([7] * 3), pytest.approx([9] * 3)]
    assert complaint is None


def test_every_run_gets_fresh_inputs_and_nobody_always_goes_first(stream):
    watch, log = stopwatch.Stopwatch(CARD, timeout_s=60), []
    watch.time([lambda: log.append("a"), lambda: log.append("b")], lambda: log.append("."), 2)
    assert "".join(log) == ".a.b." + ".b..a"  # the canary runs where no letter follows


def test_timings_from_a_bad_spell_are_taken_again(stream):
    watch, runs = stopwatch.Stopwatch(CARD, timeout_s=60), []
    stream.slowdown = lambda: 4 if len(runs) <= 1 else 1
    timings, complaint = watch.time([lambda: runs.append(1) or stream.launch(7)], lambda: None, 1)
    assert (timings, complaint, len(runs)) == ([pytest.approx([7])], None, 2)


def test_a_card_that_stays_slow_is_reported(stream):
    watch = stopwatch.Stopwatch(CARD, timeout_s=60)
    stream.slowdown = lambda: 4
    assert "4.0 times slower" in watch.time([lambda: stream.launch(7)], lambda: None, 1)[1]


def test_a_batch_waits_for_one_head_start(stream):
    watch = stopwatch.Stopwatch(CARD, timeout_s=60)
    watch.time([lambda: stream.launch(7)], lambda: None, 1)
    start = stream.host
    watch.time([lambda: stream.launch(7)] * 4, lambda: None, 4)
    assert stream.host - start < 200 + 16 * (15 + 30 + 7) + 30  # the head start; each launch, flush and kernel


def test_quick_trials_share_a_canary_until_it_is_old(stream):
    watch, calls = stopwatch.Stopwatch(CARD, timeout_s=60), [lambda: stream.launch(7)]
    assert watch.time(calls, lambda: None, 1)[1] is None
    stream.slowdown = lambda: 4
    assert watch.time(calls, lambda: None, 1)[1] is None
    stream.host += 25_000
    assert "slower" in watch.time(calls, lambda: None, 1)[1]
    assert "slower" in watch.time(calls, lambda: None, 1)[1]
