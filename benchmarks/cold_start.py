"""Running commands from empty caches and an empty store, by the wall clock."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HELION_CACHE_DIR", "CUDA_CACHE_PATH", "TUNER_CACHE_DIR")


@contextmanager
def empty_caches() -> Iterator[dict[str, str]]:
    """An environment in which nothing was ever compiled, tuned or exported."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        inherited = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
        yield inherited | {name: f"{folder}/{name}" for name in (*_CACHES, "TUNER_STORE", "TUNER_CONFIG_DIR")}


def tuner(args: Sequence[str], env: dict[str, str], allowed: Sequence[int] = (0,)) -> tuple[Any, float]:
    """The command's JSON, and the seconds from its start to its exit, which must have an allowed code."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "tuner", *args, "--json"]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode not in allowed:
        done.check_returncode()
    return json.loads(done.stdout), time.perf_counter() - start
