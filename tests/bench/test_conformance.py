"""What every Bench owes a search. The cluster's has a real Dask scheduler and worker behind it."""

import os
from concurrent.futures import wait
from contextlib import ExitStack

import pytest

from tuner.bench.cards import choose_card
from tuner.bench.device_group import LocalDeviceGroup
from tuner.bench.pool import WorkerPool
from tuner.bench.replay import ReplayBench
from tuner.cluster.dask_hosts import DaskHosts
from tuner.cluster.manager import ClusterManager
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task
from tuner.search.loop import Budget, Listener, Search
from tuner.search.studies import Studies
from tuner.workload.plan import Job

from ..cluster.rig import ROOT, fenced, launcher, wait_until

TARGET = f"{ROOT}/tests/bench/ways.py:ways"
TASK = Task("ways", "cpu-interpreter", "float32", {"N": 8})
FAST, SLOW, WRONG, FATAL = ({"WAY": way} for way in ("fast", "slow", "wrong", "fatal"))
RECORDED = [
    Trial(TASK, FAST, Measurement("ok", latency_us=10.0)),
    Trial(TASK, SLOW, Measurement("ok", latency_us=50_000.0)),
    Trial(TASK, WRONG, Measurement("wrong", "3 is not 2")),
    Trial(TASK, FATAL, Measurement("crashed", "it exited")),
]


@pytest.fixture(scope="module", params=["replay", "local", "cluster"])
def subject(request, tmp_path_factory):
    """The bench, and its problems."""
    if request.param == "replay":
        yield (bench := ReplayBench(RECORDED)), bench.problems
        return
    with ExitStack() as stack:
        if request.param == "local":
            group = LocalDeviceGroup(stack.enter_context(WorkerPool(choose_card("cpu"))))
        else:
            stack.enter_context(fenced(tmp_path_factory.mktemp("fence")))
            cluster = stack.enter_context(launcher.LoopbackCluster(os.environ))
            cluster.add_worker("--no-nanny")
            cluster.wait_for(1)
            manager = stack.enter_context(ClusterManager(DaskHosts(cluster.address), "cpu", print))
            (group,) = manager.groups(dict.fromkeys(manager.kinds(), 60.0), 0, [TARGET])
        workload = group.load(Job(TARGET))
        yield group.bench(workload.description), workload.problems


@pytest.fixture
def bench(subject):
    return subject[0]


def test_an_idle_bench_has_capacity_and_names_its_regime(bench):
    wait_until(lambda: bench.capacity().trials)
    assert 0 < bench.capacity().new_configs <= bench.capacity().trials
    assert bench.timing in ("cold", "interpreter", "replay")


def test_a_failure_is_a_result_and_only_a_pass_has_a_time(bench):
    futures = [bench.trial(TASK, config) for config in (FAST, FATAL, WRONG, SLOW)]
    fast, fatal, wrong, slow = (future.result() for future in futures)
    assert [m.status for m in (fast, fatal, wrong, slow)] == ["ok", "crashed", "wrong", "ok"]
    assert 0 < fast.latency_us < slow.latency_us
    assert slow.latency_us >= 50_000
    assert all(m.reason and m.latency_us is None for m in (fatal, wrong))


def test_a_race_keeps_its_order_and_names_who_failed(bench):
    race = bench.race(TASK, [SLOW, FATAL, FAST], 1, baseline=False).result()
    assert [len(samples) for samples in race.samples] == [1, 0, 1]
    assert race.samples[0][0] >= 50_000
    assert {position: failure.status for position, failure in race.failures.items()} == {1: "crashed"}
    assert race.baseline == []
    again = bench.race(TASK, [FAST], 3, baseline=False).result()
    assert (len(again.samples[0]), again.card) == (3, race.card)


def test_the_full_gate(bench):
    bench.anticipate(TASK, FAST)
    assert [bench.check(TASK, config).result().status for config in (FAST, WRONG)] == ["ok", "wrong"]


def test_cancelled_trials_give_their_capacity_back(bench):
    futures = [bench.trial(TASK, SLOW) for _ in range(200)]
    for future in futures[1:]:
        future.cancel()
    wait(futures[:1])
    assert bench.trial(TASK, FAST).result().ok
    wait_until(lambda: bench.capacity().trials)


def test_a_doubtful_trial_is_not_trusted(bench):
    assert bench.trusts(RECORDED[0])
    assert not bench.trusts(Trial(TASK, FAST, Measurement("ok", latency_us=10.0, doubtful=True)))


def test_a_search_finds_the_winner(subject):
    bench, problems = subject
    (result,) = Search(bench, problems, Studies(problems, "exhaustive"), Budget(exhaustive=True), Listener()).run()
    assert (result.task, result.config, result.trials, len(result.rejected)) == (TASK, FAST, 4, 2)
