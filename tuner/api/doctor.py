"""`tuner doctor`: what this machine has, and what it lacks."""

import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal, NamedTuple

from tuner.backends.nvcc import find_cutlass, find_nvcc
from tuner.bench.cards import find_cards, usable_cores
from tuner.bench.pool import WorkerPool
from tuner.bench.timing.health import driver_version
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.workload.targets import builtin_kernels

_PACKAGES = {"torch": (2, 11), "triton": (3, 6), "optuna": (5, 1), "mlflow-skinny": (3, 18), "numpy": (1, 26)}


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "note", "missing"]
    detail: str


def examine_machine() -> list[Finding]:
    return [Finding("python", "ok", platform.python_version()), *_packages(), *_cuda_tools(), *_machine(), *_state()]


def _packages() -> Iterator[Finding]:
    found = {}
    for package, oldest in _PACKAGES.items():
        name, advice = package.removesuffix("-skinny"), "install {} {}.{} or later"
        try:
            text = version(package)
        except PackageNotFoundError:
            yield Finding(name, "missing", advice.format(name, *oldest))
            continue
        found[name] = tuple(int(part) for part in text.split(".")[:2] if part.isdigit())
        too_old = found[name] < oldest
        yield Finding(name, "missing" if too_old else "ok", text + f"; {advice.format(name, *oldest)}" * too_old)
    if found.get("triton") == (3, 6) and found.get("numpy", ()) >= (2, 4):
        yield Finding("interpreter", "note", "Triton 3.6's interpreter needs numpy below 2.4; a GPU does not")


def _cuda_tools() -> Iterator[Finding]:
    """Only CUDA C++ templates need them."""
    for name, find in {"nvcc": find_nvcc, "cutlass": find_cutlass}.items():
        try:
            yield Finding(name, "ok", f"{find().version}, {find().path}")
        except TunerError as error:
            yield Finding(name, "note", str(error))


def _machine() -> Iterator[Finding]:
    yield Finding("cores", "ok", str(usable_cores()))
    cards = find_cards()
    if not cards:
        yield Finding("gpu", "note", "no GPU found; searches run on Triton's interpreter, which gives no GPU timings")
        return
    yield Finding("driver", "ok", driver_version())
    compiler = shutil.which("gcc") or shutil.which("clang")
    yield Finding("c compiler", "ok" if compiler else "note", compiler or "Triton needs gcc or clang, or CC set")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        yield Finding("Python.h", "note", "Triton needs Python's headers; install python3-dev")
    for card in cards:
        about = f"{card.gpu.name}, {card.gpu.arch}, {card.gpu.sms} SMs, {card.memory_bytes / 2**30:.0f} GiB"
        try:
            with WorkerPool(card) as pool:
                complaint = pool.started.result()
        except TunerError as error:
            yield Finding(f"gpu {card.index}", "missing", str(error))
        else:
            yield Finding(f"gpu {card.index}", "note" if complaint else "ok", f"{about}; {complaint or 'it runs well'}")


def _state() -> Iterator[Finding]:
    store = settings.store_dir()
    nearest = next(path for path in (store, *store.parents) if path.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        yield Finding("store", "ok", str(store) if store.exists() else f"{store}, made by the first search")
    else:
        yield Finding("store", "missing", f"cannot write in {nearest}; set TUNER_STORE")
    yield Finding("tracking", "ok", "MLFLOW_TRACKING_URI" if settings.tracking_uri() else "mlflow.db in the store")
    if folder := settings.config_dir():
        exists = Path(folder).expanduser().is_dir()
        yield Finding(
            "configs", "ok" if exists else "note", folder + " (TUNER_CONFIG_DIR) does not exist" * (not exists)
        )
    names = sorted(builtin_kernels())
    yield Finding("kernels", "ok" if names else "note", ", ".join(names) or "none; install the package with pip")
