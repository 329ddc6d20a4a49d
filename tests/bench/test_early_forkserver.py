import pytest

from tuner.bench import cards
from tuner.bench.workers import client
from tuner.bench.workers.client import EarlyForkServer


class FakeNursery:
    def __init__(self, interpret):
        self.interpret, self.closes = interpret, 0

    def close(self):
        self.closes += 1


@pytest.mark.parametrize(
    ("wanted", "driver", "visible", "interpret"),
    [
        ("cpu", True, "0", True),
        ("h100", False, "0", False),
        ("auto", True, "0", False),
        ("auto", True, "", True),
        ("auto", False, "0", True),
    ],
)
@pytest.mark.parametrize("needed", [True, False])
def test_a_right_guess_is_handed_over_and_a_wrong_one_is_closed(
    monkeypatch, wanted, driver, visible, interpret, needed
):
    made = []
    monkeypatch.setattr(client, "ForkServer", lambda interpret: made.append(FakeNursery(interpret)) or made[-1])
    monkeypatch.setattr(cards, "_driver", lambda: object() if driver else None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with EarlyForkServer(wanted) as early:
        taken = early.take(needed)
    (forkserver,) = made
    assert forkserver.interpret == interpret
    assert (taken, forkserver.closes) == ((forkserver, 0) if needed == interpret else (None, 1))
