"""MLflow's UI: its server on a store, for this machine alone, and the addresses of its pages."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlencode

from tuner.core.errors import TunerError
from tuner.tracking import layout
from tuner.tracking.address import Address
from tuner.tracking.mlflow_proxy import OFFLINE, MlflowProxy, last_line
from tuner.tracking.reader import TIMEOUT_S
from tuner.tracking.run import Run

HOST = "127.0.0.1"
_USUAL_PORT = 5000
_START_TIMEOUT_S = 180.0
_PR_SET_PDEATHSIG = 1
_ENVIRONMENT = OFFLINE | {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # several more processes, for features that we do not use
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONSAFEPATH": "1",  # nothing is imported from a store, which may have come from anywhere
}
_MAX_COMPARED = 6  # more do not fit side by side

# The runs table shows no tag or metric until someone picks columns, so the experiment carries a view that has them.
_VIEW_TAG = "mlflow.sharedViewState.tuner"
_METRICS = ("latency_us", "speedup_baseline", "speedup_default", "ceiling_share")
_FIRST_COLUMNS = ("attributes.`Run Name`", "runDateAndNestInfo")  # MLflow keeps them there
_TAGS_BEFORE_METRICS, _MAX_TAGS = 5, 40
_CHARACTER_PX, _PADDING_PX, _MAX_COLUMN_PX = 8, 30, 320


def prepare_store(store: Path, runs: Sequence[Run]) -> str:
    """Checks the schema, which MLflow's server would migrate, and stores the view. Returns the experiment's id."""
    try:
        with closing(MlflowProxy(store, TIMEOUT_S, writer=True)) as mlflow:
            return str(mlflow.call("tag_experiment", _VIEW_TAG, _view(runs)))
    except TunerError as error:
        raise TunerError(f"cannot open MLflow at {Address.of(store)}: {error}") from None


def _view(runs: Sequence[Run]) -> str:
    """The tags that tell the newest runs apart, then the results, then the other tags. Each is as wide as its text."""
    values: dict[str, set[str]] = {}
    for run in reversed(runs):
        for key, value in layout.columns_of(run).items():
            values.setdefault(key, set()).add(value)
    keys = sorted(values, key=lambda key: len(values[key]) == 1)[:_MAX_TAGS]
    tags = [(f"tags.`{key}`", max(map(len, [key, *values[key]]))) for key in keys]
    results = [(f"metrics.`{key}`", len(key)) for key in _METRICS]
    names = ["baseline", *(run.result.baseline_name or "" for run in runs)]
    results.insert(_METRICS.index("speedup_baseline") + 1, ("tags.`baseline`", max(map(len, names))))
    before = min(_TAGS_BEFORE_METRICS, sum(len(found) > 1 for found in values.values()))
    columns = [*tags[:before], *results, *tags[before:]]
    widths = {name: min(length * _CHARACTER_PX + _PADDING_PX, _MAX_COLUMN_PX) for name, length in columns}
    return _json({"selectedColumns": list(widths), "columnOrder": [*_FIRST_COLUMNS, *widths], "columnWidths": widths})


def links(base: str, experiment: str, runs: Sequence[Run]) -> dict[str, str]:
    """The runs table, and for a few of the runs their comparison and their best-so-far curves."""
    mode = {"workflowType": "machine_learning"}  # or the UI opens on its GenAI pages
    chosen = {"runs": _json([run.mlflow_id for run in _comparable(runs)]), "experiments": _json([experiment])}
    curves = {"metric": _json("best_us"), "plot_metric_keys": _json(["best_us"]), "x_axis": "step"}
    pages = {
        "runs": (f"experiments/{quote(experiment)}/runs", {"viewStateShareKey": _VIEW_TAG.rpartition(".")[2]} | mode),
        "compare": ("compare-runs", chosen | mode),
        "curves": ("metric", chosen | curves | mode),
    }
    return {name: f"{base}/#/{page}?{urlencode(query, quote_via=quote)}" for name, (page, query) in pages.items()}


def _comparable(runs: Sequence[Run]) -> list[Run]:
    """The newest shape that was tuned on several GPUs or versions; failing that, the newest kernel's shapes.

    All are of the newest winner's goal.
    """
    runs = [run for run in runs if run.mlflow_id]  # the others still wait in the outbox
    winners = [run for run in runs if run.result.status == "ok"] or runs
    winners = [run for run in winners if run.origin.goal == winners[-1].origin.goal]
    by_shape: dict[object, list[Run]] = {}
    for run in reversed(winners):
        by_shape.setdefault((run.origin.template, run.result.task.key[2:]), []).append(run)
    alike = [run for run in reversed(winners) if run.origin.template == winners[-1].origin.template]
    return next((group for group in by_shape.values() if group[1:]), alike)[:_MAX_COMPARED]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class Server:
    def __init__(self, address: Address, port: int | None) -> None:
        if not all(map(find_spec, ("flask", "uvicorn"))):
            raise TunerError("the UI needs the whole of MLflow, and this is mlflow-skinny; run: pip install mlflow")
        self._address, self._port = address, _free_port(port)
        self.url = f"http://{HOST}:{self._port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        # From inside the folder its name needs no escaping; in the environment, a password stays out of `ps`.
        uri = f"sqlite:///{quote(address.database.name)}" if address.database else address.uri
        flags = ["--host", HOST, "--port", str(self._port), "--workers", "1", "--no-serve-artifacts"]
        if entry_points(group="mlflow.app", name="tuner"):  # a checkout that was never installed has none
            flags += ["--app-name", "tuner"]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *flags],
            cwd=address.database.parent if address.database else None,
            env=os.environ | _ENVIRONMENT | {"MLFLOW_BACKEND_STORE_URI": uri},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.2)

    def serve(self) -> None:
        """Until it is interrupted."""
        self._process.wait()
        raise self._failure("stopped")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._log, self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _answers(self) -> bool:
        with closing(HTTPConnection(HOST, self._port, timeout=5)) as connection, suppress(OSError, HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _failure(self, what: str) -> TunerError:
        cause = self._address.scrub(last_line(self._log))[:400]
        return TunerError(f"MLflow's server {what} on {self._address}: {cause}")


def _free_port(wanted: int | None) -> int:
    for port in [_USUAL_PORT, 0] if wanted is None else [wanted]:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((HOST, port))
                return int(probe.getsockname()[1])
            except (OSError, OverflowError) as error:
                problem = getattr(error, "strerror", "ports go from 0 to 65535")
    raise TunerError(f"cannot listen on {HOST}:{port}: {problem}; try another --port")


def _end_with_parent() -> None:
    """Also if the parent is killed. MLflow passes the signal on to its worker."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
