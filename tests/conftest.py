import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from .tracking.samples import blank_database

# Triton reads this when it is imported. Tests that need a card or the compiler start processes of their own.
os.environ["TRITON_INTERPRET"] = "1"
# Tests run side by side, and idle math threads spin on the cores that the others need.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# With torch, MLflow and Dask loaded, each full collection walks millions of objects.
gc.set_threshold(50_000)
_STARTUP = str(Path(__file__).with_name("startup"))  # its sitecustomize.py does the like in other processes
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.delenv("TUNER_CONFIG_DIR", raising=False)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="session")
def _tritons_own_runs():
    from triton.runtime import autotuner, interpreter, jit

    return {kind: kind.run for kind in (autotuner.Autotuner, jit.JITFunction, interpreter.InterpretedFunction)}


@pytest.fixture(autouse=True)
def _no_launch_hooks(_tritons_own_runs):
    """Replaying a host function leaves hooks on Triton's classes, and those turn cached launches off."""
    for kind, run in _tritons_own_runs.items():
        kind.run = run


@pytest.fixture
def python(tmp_path):
    """Runs Python in the test's folder, as a user would, and checks its exit code."""

    def run(*args, code=0, **variables):
        env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
        if variables.get("PYTHONPATH"):  # the inherited one may be how tuner itself is installed
            env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        command = [sys.executable, *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(python, tmp_path):
    """Runs `tuner ...` in a process of its own."""

    def run(*args, **options):
        # MLflow takes seconds to make a database. The tests of the wheel and of the recorder let it.
        database = tmp_path / "store/mlflow.db"
        if args[0] == "search" and options.get("code") != 2 and not database.exists():
            database.parent.mkdir(exist_ok=True)
            database.write_bytes(blank_database())
        done = python("-m", "tuner", *args, **options)
        assert "Traceback" not in done.stderr
        return done

    return run
