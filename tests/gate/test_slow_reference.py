"""How often a reference that loops is run, and that running it less often changes no verdict."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tuner.gate import full, reference
from tuner.gate.case import Case
from tuner.gate.case_cache import CaseCache

from .conftest import CPU
from .suite import ENTRIES

SHAPE, NEAR = {"M": 8, "N": 100}, [{"M": 7, "N": 97}]


@pytest.fixture
def counted(template, monkeypatch):
    """A template whose reference loops over rows, and the count of its runs by their kind, and of `inputs`."""
    monkeypatch.setattr(reference, "_MANY_OPERATORS", 5)
    monkeypatch.setattr(full, "_MAX_REPEATS", 1)
    counts = Counter()

    def inputs(M, N, dtype, device):
        counts["inputs"] += 1
        return torch.randn(M, N, dtype=dtype) / 100, torch.randn(N, 64, dtype=dtype) / 100

    def by_row(x, y):
        counts[type(_get_current_dispatch_mode_stack()[-1]).__name__] += 1
        return torch.stack([row[None] @ y for row in x])[:, 0]

    return template(by_row, inputs, lambda x, y: {"M": len(x), "N": len(y)}), counts


def test_rounding_is_simulated_only_once_a_result_needs_it(counted):
    template, counts = counted
    case = Case(template, SHAPE, torch.float16, CPU, 0)
    assert case.check(torch.mm).ok and counts == {"inputs": 1, "Native": 1, "Traced": 1}
    for _ in range(3):
        assert case.check(lambda x, y: 1.01 * x @ y).status == "wrong"
    assert counts == {"inputs": 1, "Native": 2, "Traced": 2, "Rounded": 8}


def test_a_result_that_is_wrong_only_once_is_not_run_again(counted):
    factors = iter([2, 1])
    assert not Case(counted[0], SHAPE, torch.float16, CPU, 0).check(lambda x, y: next(factors) * x @ y).ok


@pytest.mark.parametrize("limit", [0, 2**30])
def test_the_next_config_takes_the_full_gate_on_the_kept_cases(counted, limit):
    template, counts = counted
    cases = CaseCache(limit)

    def keep(key, build):
        return cases.get(key, lambda: counts.update(["cases"]) or build())

    def gate(call):
        counts.clear()
        return full.full_gate(template, SHAPE, torch.float16, CPU, call, 0, NEAR, keep=keep)

    assert gate(torch.mm).ok
    assert "Rounded" not in counts and counts["Traced"] <= counts["cases"]
    assert counts["inputs"] == counts["cases"] + 2  # once more at each shape, to find the derived arguments
    assert gate(torch.mm).ok and bool(counts) == (limit == 0)
    assert "neighbouring shape" in gate(lambda x, y: x @ y * (len(x) == 8)).reason
    assert "times 128" in gate(lambda x, y: x.clamp(-1, 1) @ y).reason


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "entry", [e for e in ENTRIES if e.family == "matmul" and "cpu" in e.devices], ids=lambda e: e.name
)
def test_verdicts_stay_the_same_where_rounding_decides_them(entry, monkeypatch):
    monkeypatch.setattr(reference, "_MANY_OPERATORS", 0)
    monkeypatch.setattr(full, "_MAX_REPEATS", 1)
    assert entry.judge(CPU).status == entry.status
