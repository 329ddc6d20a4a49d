"""A size is a candidate only if it gives the same results on other data. Each case is run to see whether it does."""

import pytest
import torch

from tuner.api.functions import capture_function
from tuner.formats.capture import read_capture

from . import partitions
from .partitions import CASES, N


def arguments(monkeypatch, case, block, number, calls):
    monkeypatch.setattr(partitions, "BLOCK", block)
    partitions.reset(monkeypatch, calls)
    x = torch.randn(N, generator=torch.Generator().manual_seed(0)).requires_grad_("gradient" in case.function.__name__)
    return x, torch.full((N,), number, dtype=torch.int32), case.use


def results(monkeypatch, case, block, number, calls):
    """In a later call, the gradient of the input if there is one."""
    x, *others = arguments(monkeypatch, case, block, number, calls)
    y = case.function(x, *others)
    return torch.autograd.grad(y.square().sum(), x)[0] if y.requires_grad and calls else y.detach()


def agrees(monkeypatch, case, number, calls):
    written, larger = (results(monkeypatch, case, block, number, calls) for block in (16, 32))
    return written.shape == larger.shape and torch.allclose(written, larger, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_size_varies_only_if_no_data_shows_a_meaning(tmp_path, monkeypatch, name):
    case = CASES[name]
    assert agrees(monkeypatch, case, case.recorded, calls=0)  # so the gate would pass it
    assert agrees(monkeypatch, case, case.other, calls=1) == (case.reason is None)

    capture_function(case.function, [arguments(monkeypatch, case, 16, case.recorded, 0)], None, None, tmp_path)
    (launch,) = read_capture(tmp_path / "examples.capture").functions[0].launches
    assert launch.call.tiles == ([] if case.reason else ["BLOCK"]), launch.call.kept
    assert case.reason in launch.call.kept["BLOCK"] if case.reason else not launch.call.kept, launch.call.kept
