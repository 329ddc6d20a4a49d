"""Every environment variable that the project reads."""

import os
from functools import partial
from pathlib import Path


def store_dir() -> Path:
    """Where the journal and the embedded MLflow database live."""
    return Path(os.environ.get("TUNER_STORE") or ".tuner").expanduser().resolve()


def config_dir() -> str | None:
    """Exported configs that take precedence over those beside a template."""
    return os.environ.get("TUNER_CONFIG_DIR") or None


# Changes when `config_dir` does. Each call of a kernel asks, and `os.environ.get` alone would take a microsecond.
config_dir_mark = partial(os.environ._data.get, b"TUNER_CONFIG_DIR")  # type: ignore[attr-defined]


def cache_dir() -> Path:
    """Where compiled CUDA C++ is kept, and what was parsed of captured kernels."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tuner")
    return Path(os.environ.get("TUNER_CACHE_DIR") or usual).expanduser().resolve()


def cuda_home() -> str | None:
    """The CUDA Toolkit whose nvcc comes before the one on PATH."""
    return os.environ.get("CUDA_HOME") or None


def nvcc_variables() -> list[str]:
    """Those by which nvcc itself changes what it makes."""
    return [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")]


def tracking_uri() -> str | None:
    """An MLflow store to use in place of the embedded one."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def experiment_name() -> str | None:
    """The MLflow experiment to record in, in place of the usual one."""
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
