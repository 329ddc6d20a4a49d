"""Results to record, and real MLflow stores to hold them, for the tests of tracking, export and their commands."""

import os
import tempfile
from contextlib import chdir
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from tuner.core.errors import TunerError
from tuner.core.explanation import Contender, Edge, Launch
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.tracking.address import Address
from tuner.tracking.run import Run
from tuner.tracking.selection import Selection

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")

H100 = "NVIDIA H100 80GB HBM3"
ORIGIN = Origin("mine:scale", "/gone/mine.py", "source1", "harness", "sm_90", "cold", "3.6.0", "2.11.0", "580")
_clock = count(1_800_000_000 * 10**9, 10**9)


def result(n=8, kernel="scale", gpu=H100, dtype="float16", **changes):
    task = Task(kernel, gpu, dtype, {"M": 4, "N": n})
    return replace(Result(task, "ok", {"BLOCK": 64}, 2.0, 4.0, 3.0, "cold", trials=6), **changes)


def explained(n=8, **changes):
    """At 70% of the compute ceiling, on an edge of its space, and ahead of a default that spills."""
    lean = Launch(96, 0, 65536, "scale_kernel", 264, 4, 2, "shared memory", 0.125, 1.0)
    spilling = Launch(255, 38, 32768, "scale_kernel", 66, 8, 1, "registers", 0.125, 0.5)
    fields = {
        "contenders": [
            Contender("winner", {"BLOCK": 64}, 2.0, [lean]),
            Contender("default", {"BLOCK": 16}, 4.0, [spilling]),
            Contender("rival", {"BLOCK": 32}, 2.5, [lean]),
        ],
        "edges": [Edge("BLOCK", "largest", [128, 256], 1.25)],
        "baseline_name": "cuBLAS",
        "flops": 9.8e8,
        "traffic_bytes": 10**6,
        "ceilings": {"tflops": 700.0, "gbps": 2800.0},
        "curve": [(1, 8), (4, 2)],
    }
    return result(n, **fields | changes)


def failure(n=8, **changes):
    return Result(result(n, **changes).task, "failed", reason="every config was wrong", trials=6)


def run(found=None, **origin):
    """Newer than every run made before it."""
    now = next(_clock)
    return Run(f"{now:020}-abc", "search", replace(ORIGIN, **origin), found or result(), mlflow_id=f"run{now}")


def latest(runs, kernel=None, gpu=None, warn=lambda text: None):
    return Selection(runs, kernel, warn).latest(gpu)


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    """For modules whose templates are empty files. It spares them a worker that would say so."""

    def describe(target):
        raise TunerError(f"{target} is no template")

    monkeypatch.setattr("tuner.tracking.templates.describe", describe)


def template_file(folder, text=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mine.py").write_text(text)
    return str(folder / "mine.py")


@cache
def blank_database():
    from tuner.tracking.database import connect

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        connect(Address("", Path(folder, "mlflow.db")))
        return Path("mlflow.db").read_bytes()


class Store:
    """An embedded store that this process writes to, which saves starting MLflow for each test."""

    def __init__(self, folder):
        from mlflow import MlflowClient

        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "mlflow.db").write_bytes(blank_database())
        self.client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
        self.experiment = self.client.get_experiment_by_name("tuner").experiment_id

    def add(self, *runs, progress=lambda: None):
        from tuner.tracking.mlflow_worker import deliver

        for each in runs:
            deliver(self.client, self.experiment, each, progress)

    def search(self, query="", deleted_too=False):
        return self.client.search_runs([self.experiment], query, 3 if deleted_too else 1)
