from dataclasses import replace

import pytest

from tuner.analysis.verify import judge
from tuner.bench.race import loses
from tuner.bench.replay import ReplayBench, _done
from tuner.core.measurement import Measurement, Trial

from ..tracking.samples import result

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
    assert not loses([9, 10, 11, 12, 12, 13, 14, 15], [8, 9, 9, 10, 10, 11, 12, 13])
    assert loses([14, 14, 15, 15, 15, 16, 17, 30], [8, 9, 9, 10, 10, 11, 12, 13])
