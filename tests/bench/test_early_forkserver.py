import pytest

from tuner.bench import cards
from tuner.bench.workers.client import ForkServer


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
    monkeypatch.setattr(cards, "_driver", lambda: object() if driver else None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    ForkServer.close_idle()
    ForkServer.prestart(wanted)
    (early,) = ForkServer._idle
    taken = ForkServer.acquire(needed)
    try:
        assert ("TRITON_INTERPRET" in early.environment, "TRITON_INTERPRET" in taken.environment) == (interpret, needed)
        assert (taken is early, early._process.returncode is None) == (needed == interpret,) * 2
    finally:
        taken.close()
