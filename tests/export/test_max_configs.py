import math
from itertools import combinations

import numpy as np
import pytest

from tuner.bench.replay import ReplayBench, _done
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.export.max_configs import Sharing, best_cover, shortlist

from ..tracking.samples import result

# Each shape's winner is slow elsewhere. "fair" wins nowhere, and is close everywhere.
TIMES = {
    1: {"a": 10, "b": 30, "c": 30, "fair": 11},
    2: {"a": 60, "b": 20, "c": 60, "fair": 22},
    3: {"a": 90, "b": 80, "c": 30, "fair": 33},
}
TRIALS = [
    Trial(result(n).task, {"KIND": kind}, Measurement("ok", latency_us=time))
    for n, times in TIMES.items()
    for kind, time in times.items()
]
WINNERS = {result(n).task: {"KIND": min(times, key=times.get)} for n, times in TIMES.items()}


class Gated(ReplayBench):
    def __init__(self, refused):
        super().__init__(TRIALS)
        self.refused, self.passed = refused, set()

    def check(self, task, config):
        if (pair := (task.shape["N"], config["KIND"])) in self.refused:
            return _done(Measurement("flaky", "one run in ten"))
        self.passed.add(pair)
        return _done(Measurement("ok"))


def share(limit, refused=(), allowed=lambda task, config: True):
    bench = Gated(refused)
    sparse = [trial for trial in TRIALS if trial.task.shape["N"] == 1]
    sharing = Sharing(bench, bench.problems, WINNERS)
    sharing.recall(sparse)
    shares = sharing.choose(shortlist(bench.problems, WINNERS, sparse, allowed, 10), allowed, limit)
    assert {(each.task.shape["N"], each.config["KIND"]) for each in shares} <= bench.passed
    return shares


def kinds(shares):
    return [each.config["KIND"] for each in shares]


def test_a_config_that_won_nowhere_and_was_tried_once_can_serve_all():
    shares = share(1)
    assert kinds(shares) == ["fair"] * 3
    assert [each.slowdown for each in shares] == pytest.approx([1.1] * 3)
    assert kinds(share(5)) == ["a", "b", "c"]


def test_a_pair_that_fails_the_full_gate_or_a_rule_is_never_shipped():
    assert kinds(share(2, refused={(3, "fair")})) == ["fair", "fair", "c"]
    assert kinds(share(1, allowed=lambda task, config: (task.shape["N"], config["KIND"]) != (3, "fair"))) == ["b"] * 3


def test_too_few_says_how_many_are_needed():
    with pytest.raises(TunerError, match="need 3"):
        share(2, allowed=lambda task, config: config == WINNERS[task])
    with pytest.raises(TunerError, match="no config that still passes"):
        share(2, refused={(1, kind) for kind in TIMES[1]})


@pytest.mark.parametrize("seed", range(8))
def test_the_cover_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    costs = np.where(rng.random((7, 8)) < 0.55, math.inf, rng.random((7, 8)))
    best = min(costs[:, columns].min(axis=1).sum() for columns in combinations(range(8), 3))
    found = best_cover(costs, 3)
    assert (math.inf if found is None else costs[:, found].min(axis=1).sum()) == pytest.approx(best)
