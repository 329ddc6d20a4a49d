"""A real scheduler and real workers, whose cards replay a landscape."""

import json
import logging
import os
import subprocess
import sys
import warnings
from dataclasses import asdict

import dask
import psutil
import pytest

from tuner.cluster.dask_hosts import DaskHosts
from tuner.cluster.manager import ClusterManager
from tuner.core.errors import TunerError

from .rig import H100, ROOT, assert_each_once, launcher, run_search, simulated, wait_until, write_hill

TRIALS = 4 * 6 * 6


@pytest.fixture
def cluster(tmp_path):
    machine = simulated.Machine(write_hill(tmp_path / "hill.csv"), [(H100, 1.0)], cores=2, noise=0, check_s=0.01)
    with launcher.LoopbackCluster(os.environ | {simulated.VARIABLE: json.dumps(asdict(machine))}) as started:
        yield started


def start(cluster, count):
    workers = [cluster.add_worker("--no-nanny") for _ in range(count)]
    cluster.wait_for(len(cluster.processes) - 1)
    return workers


def manager_of(cluster, told, node=simulated.SimulatedNode):
    return ClusterManager(DaskHosts(cluster.address, node), "h100", told.append)


def process_state():
    levels = [logging.getLogger(name).level for name in ("distributed", "distributed.client", "tornado.application")]
    return levels, list(warnings.filters), dict(os.environ), sys.getswitchinterval(), dask.config.get("scheduler", None)


def test_workers_die_and_join_and_then_the_scheduler_is_lost(cluster):
    (first,), told, late = start(cluster, 1), [], []

    def replace_the_worker(count):
        if count == 40:
            first.kill()
            late.append(cluster.add_worker("--no-nanny"))

    with manager_of(cluster, told) as manager:
        results, log, group = run_search(manager, replace_the_worker)
    assert_each_once(log, TRIALS)
    assert all(trial.measurement.ok for trial in log)
    assert [result.config for result in results] == [{"A": n, "B": 2} for n in range(4)]
    assert group.usage().cards == 2
    assert ["has left" in line for line in told] == [True]

    ends = [c for p in (cluster.scheduler, *late) for c in psutil.Process(p.pid).net_connections()]
    assert {end.laddr.ip for end in ends if end.status == "LISTEN"} == {"127.0.0.1"}

    log, before = [], process_state()
    with pytest.raises(TunerError, match=r"lost the scheduler at .* resumes"), manager_of(cluster, told) as manager:
        run_search(manager, lambda count: count == 40 and cluster.scheduler.kill(), log=log)
    assert 40 <= len(log) < TRIALS
    assert all(trial.measurement.ok for trial in log)  # no config is blamed for it
    assert process_state() == before


def test_a_config_that_kills_workers_is_blamed_after_two(cluster):
    from deadly_node import DEADLY, DeadlyNode

    workers = start(cluster, 3)
    with manager_of(cluster, [], DeadlyNode) as manager:
        results, log, _ = run_search(manager)
    assert_each_once(log, TRIALS)
    for result in results:
        (rejection,) = result.rejected
        assert (rejection.config, rejection.status) == (DEADLY, "crashed")
        assert "two workers were lost" in rejection.reason
    assert [worker.poll() for worker in workers].count(None) == 1

    # A search that is killed leaves nothing behind on the worker.
    holding = (
        "import os, sys; from simulated_node import SimulatedNode as N; from tuner.workload.plan import Job\n"
        "from tuner.cluster.dask_hosts import DaskHosts; from tuner.cluster.manager import ClusterManager\n"
        "manager = ClusterManager(DaskHosts(sys.argv[1], N), 'h100', print)\n"
        "manager.groups(dict.fromkeys(manager.kinds(), 1), 0, [])[0].load(Job('replay:hill'))\n"
        "print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holding, cluster.address], stdin=-1, stdout=-1) as search:
        search.stdout.readline()
        before = set(cluster.folder.glob("tuner-*"))
        search.kill()
    wait_until(lambda: set(cluster.folder.glob("tuner-*")) < before)


@pytest.mark.parametrize(
    "address", ["", ":8786", "tcp://", "tcp://:8786", "127.0.0.1", "inproc://a", "127.0.0.1:99999"]
)
def test_an_address_needs_a_host_and_a_port(address):
    with pytest.raises(TunerError, match="needs an address such as"):
        DaskHosts(address)


def test_the_docs_give_the_commands_that_are_tested():
    page = (ROOT / "docs/cluster.md").read_text()
    assert launcher.SCHEDULER.format(port=8786) in page
    assert launcher.WORKER.format(address="tcp://127.0.0.1:8786") in page
    assert all(f"{name}={value}" in page for name, value in launcher.SETTINGS.items())


def test_the_fence_holds(tmp_path):
    """The event is only announced, so nothing is sent even if the fence is broken."""
    with pytest.raises(PermissionError):
        sys.audit("socket.getaddrinfo", "example.invalid", 80, 0, 0, 0)
    (tmp_path / "fence.log").unlink()
