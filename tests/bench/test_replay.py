import numpy as np

from tuner.bench.replay import ReplayBench
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task

FAST, BROKEN = (Task("k", "card", "float32", {"N": n}) for n in (2, 10))
TRIALS = [
    Trial(FAST, {"a": 4, "b": "y"}, Measurement("ok", latency_us=1.5)),
    Trial(FAST, {"a": 1, "b": "x"}, Measurement("ok", latency_us=3.0)),
    Trial(FAST, {"a": 1, "b": None}, Measurement("wrong")),
    Trial(BROKEN, {"a": 1, "b": "x"}, Measurement("timeout")),
]


def test_answers_from_the_table():
    bench = ReplayBench(TRIALS)
    assert [bench.trial(t.task, t.config).result(0) for t in TRIALS] == [t.measurement for t in TRIALS]
    assert not bench.check(FAST, {"a": 4, "b": "x"}).result(0).ok
    assert (bench.optimum(FAST), bench.optimum(BROKEN)) == (1.5, None)
    race = bench.race(FAST, [TRIALS[0].config, TRIALS[2].config], 2, baseline=False).result(0)
    assert (race.samples, list(race.failures)) == ([[1.5, 1.5], []], [1])


def test_a_domain_holds_the_rows_present_and_no_others():
    domain = ReplayBench(TRIALS).problems[0].domain
    rows = np.array([domain.encode({"a": 4, "b": b}) for b in ("x", "y")])
    assert domain.allows(rows).tolist() == [False, True]
    rows, complete = domain.candidates(2, np.random.default_rng(0))
    assert (len(rows), complete) == (2, False)


def test_problems_show_nothing_of_results_or_row_order():
    def seen(trials):
        rng = np.random.default_rng(0)
        return [
            (p.task, p.domain.values, p.domain.candidates(9, rng)[0].tolist()) for p in ReplayBench(trials).problems
        ]

    assert seen(TRIALS) == seen([Trial(t.task, t.config, Measurement("crashed")) for t in reversed(TRIALS)])
