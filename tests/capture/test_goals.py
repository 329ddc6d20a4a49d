"""After a search of a capture, no pin of another goal serves the calls that it was for."""

import pytest
import torch

from tuner.api.observer import Observer
from tuner.api.tune import SearchOptions, tune

from ..tracking.samples import blank_database
from .programs import steps


@pytest.mark.parametrize("launches_only", [False, True])
def test_pins_of_another_goal_are_set_aside_although_the_search_has_no_winner(
    bench, tmp_path, monkeypatch, launches_only
):
    def program():
        steps.scale(torch.randn(500))

    for unit in bench.capture(program, launches_only=False).values():  # the host function and its kernel
        bench.pin(unit)
    (tmp_path / "store/mlflow.db").write_bytes(blank_database())
    monkeypatch.setattr("tuner.api.scheduling._Scheduler.run", lambda *_: None)  # as when it is skipped, or fails

    def search(bitwise):
        tune(str(bench.folder), SearchOptions(gpu="cpu", bitwise=bitwise, launches_only=launches_only), Observer())
        return sorted(path.suffix for path in tmp_path.glob("store/pins/*/cpu-*"))

    assert search(bitwise=False) == [".json", ".json"]
    assert search(bitwise=True) == [".bak", ".bak"]
    assert "hit" not in bench.run(program)
