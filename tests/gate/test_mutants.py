import pytest
import torch

from tuner.gate import full

from .suite import ENTRIES

# The interpreter computes with numpy, which warns of the overflows that the gate provokes.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RUNNABLE = [entry for entry in ENTRIES if "cpu" in entry.devices]


@pytest.mark.parametrize("entry", RUNNABLE, ids=lambda entry: entry.name)
def test_the_gate_gives_the_right_verdict(entry, monkeypatch):
    monkeypatch.setattr(full, "_MAX_REPEATS", full._MIN_REPEATS)  # as on the slowest machine
    verdict = entry.judge(torch.device("cpu"))
    assert verdict.status == entry.status, verdict.reason


def test_the_suite_is_broad():
    faulty = [entry for entry in RUNNABLE if entry.status != "ok"]
    assert len(faulty) >= 40
    assert len({entry.family for entry in faulty}) >= 5
    assert len(RUNNABLE) - len(faulty) >= 20
    assert len({entry.name for entry in ENTRIES}) == len(ENTRIES)
