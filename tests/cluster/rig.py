"""What the cluster's tests share. The launcher and the simulated node are the benchmarks' own."""

import os
import sys
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task
from tuner.formats.landscape import write_landscape

ROOT = Path(__file__).parents[2]
PATHS = [str(ROOT / "tests/cluster/site"), str(ROOT / "benchmarks")]
sys.path += PATHS
launcher, simulated = import_module("loopback_cluster"), import_module("simulated_node")

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"


@contextmanager
def fenced(folder):
    """Keeps this process and its children on loopback, and fails if any of them tried to leave it."""
    import_module("fences")
    log = folder / "fence.log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FENCE_LOG", str(log))
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [*PATHS, os.environ.get("PYTHONPATH")])))
        yield
    assert not log.exists(), log.read_text()


def latency_of(task, config):
    """Each shape has its own best config, and the runners-up are 1% behind it."""
    return round(100 * (1 + 0.01 * (abs(config["A"] - task.shape["N"]) + abs(config["B"] - 2))), 3)


def write_hill(path, gpus=(H100,), shapes=4, size=6, compile_s=0.02):
    tasks = [Task("hill", gpu, "float16", {"N": n}) for gpu in gpus for n in range(shapes)]
    configs = [{"A": a, "B": b} for a in range(size) for b in range(size)]
    found = (
        (task, c, Measurement("ok", None, latency_of(task, c), compile_s=compile_s)) for task in tasks for c in configs
    )
    write_landscape(path, [Trial(*row) for row in found])
    return str(path)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_search(manager, each_trial=lambda count: None, stored=(), log=None):
    """Every config of the hill. Returns the results, each trial as it was recorded, and the group."""
    from tuner.search.loop import Budget, Listener, Search
    from tuner.search.studies import Studies
    from tuner.workload.plan import Job

    log = [] if log is None else log

    class Log(Listener):
        def trial(self, trial):
            log.append(trial)
            each_trial(len(log))

    (group,) = manager.groups(dict.fromkeys(manager.kinds(), 10.0), 0, [])
    workload = group.load(Job("replay:hill"))
    bench, problems = group.bench(workload.description), workload.problems
    search = Search(bench, problems, Studies(problems, "exhaustive"), Budget(exhaustive=True), Log())
    search.recall(stored)
    return search.run(), log, group


def assert_each_once(log, count):
    assert len({(trial.task, str(trial.config)) for trial in log}) == len(log) == count
