import json
from dataclasses import replace

import pytest

from tuner.analysis.verify import Verified, judge, with_trends
from tuner.bench.race import loses
from tuner.bench.replay import ReplayBench, _done
from tuner.core.measurement import Measurement, Trial
from tuner.formats.config_file import read_config_file

from ..tracking.samples import H100, result

ENTRY, DEFAULT = {"BLOCK": 1}, {"BLOCK": 2}


@pytest.mark.parametrize(
    ("entry_us", "warning", "verdict"),
    [(5, None, "ok"), (10.1, None, "ok"), (12, None, "slower"), (12, "the card is throttled", "ok")],
)
def test_an_entry_must_not_lose_to_the_default_on_a_well_card(entry_us, warning, verdict):
    class Bench(ReplayBench):
        def race(self, *args):
            return _done(replace(super().race(*args).result(), warning=warning))

    times = [(ENTRY, entry_us), (DEFAULT, 10)]
    bench = Bench([Trial(result().task, config, Measurement("ok", latency_us=time)) for config, time in times])
    found = judge(bench, bench.problems[0], ENTRY, Measurement("ok"), DEFAULT)
    assert (found.verdict, found.result.status == "ok") == (verdict, verdict == "ok")
    assert (found.result.latency_us, found.result.default_us, found.result.warning) == (entry_us, 10, warning)


def test_a_slower_median_within_the_scatter_is_no_loss():
    assert not loses([9, 10, 11, 12, 12, 13, 14, 15], [8, 9, 9, 10, 10, 11, 12, 13], "cold")
    assert loses([14, 14, 15, 15, 15, 16, 17, 30], [8, 9, 9, 10, 10, 11, 12, 13], "cold")


PROBES = {"product": 24.0, "copy": 14.0, "empty": 4.0}
NOTES = {"latency_us": 104.0, "interval_us": [103.0, 105.0], "baseline_us": 100.0, "probes_us": PROBES}


@pytest.fixture
def against(tmp_path):
    def against(notes, latency_us, tolerance=None, fail=True, **changes):
        now = result(latency_us=latency_us, **{"probes_us": PROBES, "baseline_us": 100.0} | changes)
        entry = {"dtype": now.dtype, "shape": now.shape, "config": now.config} | notes
        (tmp_path / "f.json").write_text(json.dumps({"format": 1, "kernel": "scale", "gpu": H100, "entries": [entry]}))
        return with_trends([Verified(now, "ok")], read_config_file(tmp_path / "f.json"), tolerance, fail)[0]

    return against


@pytest.mark.parametrize(
    ("latency_us", "changes", "expected_us", "verdict"),
    [
        (112, {}, 104, "ok"),
        (120, {}, 104, "regressed"),
        (120, {"baseline_us": 120.0}, 104, "regressed"),  # the baseline is a Triton kernel, and slowed too
        (120, {"tolerance": 0.2}, 104, "ok"),
        (120, {"fail": False}, 104, "ok"),
        (120, {"warning": "the card is throttled"}, 104, "ok"),
        (120, {"intervals": {"latency_us": (100, 140)}}, 104, "ok"),
        (150, {"probes_us": PROBES | {"product": 34.0}}, 154, "ok"),  # a slower card
        (104, {"probes_us": {"product": 14.0, "copy": 9.0, "empty": 4.0}}, 54, "regressed"),  # a faster one
        (104, {"probes_us": {"product": 14.0, "copy": 9.0, "empty": 4.0}, "gpu": "NVIDIA H200"}, 104, "ok"),
        (150, {"probes_us": {}, "baseline_us": 150.0}, 156, "ok"),
        (150, {"probes_us": {}}, 104, "regressed"),
    ],
)
def test_an_entry_is_held_to_its_recorded_time_on_this_card(against, latency_us, changes, expected_us, verdict):
    found = against(NOTES, latency_us, **changes)
    assert (found.trend.expected_us, found.verdict) == (expected_us, verdict)
    assert (found.result.status == "failed") == (verdict == "regressed")


@pytest.mark.parametrize("notes", [{"latency_us": 1}, NOTES | {"latency_us": "x"}, {"latency_us": 1, "probes_us": [1]}])
def test_an_entry_with_nothing_to_go_by_is_not_judged(against, notes):
    found = against(notes, 500).to_json()
    assert (found["verdict"], found["slowdown"], found["regressed"]) == ("ok", None, None)
