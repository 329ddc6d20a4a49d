"""A node in this process, with real workers on the interpreter."""

import os
import sys

from tuner.cluster.hosts import ThisMachine
from tuner.cluster.manager import ClusterManager
from tuner.core.measurement import Measurement, Trial
from tuner.workload.plan import Job

from .rig import ROOT


def test_a_node_follows_jobs_passes_on_what_its_bench_says_and_changes_nothing_here(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    before, config = (dict(os.environ), sys.getswitchinterval()), {"BLOCK": 64}
    with ClusterManager(ThisMachine([0]), "cpu", print, jobs=3) as manager:
        (group,) = manager.groups(dict.fromkeys(manager.kinds(), 60.0), 0, [])
        workload = group.load(Job(f"{ROOT}/tests/templates/awkward.py:raises"))
        bench, (task,) = group.bench(workload.description), workload.tasks
        assert "no_such_method" in bench.race(task, [config], 1, baseline=True).result().baseline_error
        version = bench.trial(task, config).result().gate_version
        assert bench.trusts(Trial(task, config, Measurement("wrong", gate_version=version)))
        assert not bench.trusts(Trial(task, config, Measurement("wrong")))
        assert group.usage().cores == 3
    assert (dict(os.environ), sys.getswitchinterval()) == before
