import pytest

from tuner.bench import cards, head_start
from tuner.bench.head_start import HeadStart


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
    monkeypatch.setattr(head_start, "Nursery", lambda interpret: made.append(FakeNursery(interpret)) or made[-1])
    monkeypatch.setattr(cards, "_driver", lambda: object() if driver else None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with HeadStart(wanted) as early:
        taken = early.take(needed)
    (nursery,) = made
    assert nursery.interpret == interpret
    assert (taken, nursery.closes) == ((nursery, 0) if needed == interpret else (None, 1))
