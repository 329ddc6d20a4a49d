"""MLflow's own server on a store, for this machine alone."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from typing import Self
from urllib.parse import quote

from tuner.core.errors import TunerError
from tuner.tracking.address import Address
from tuner.tracking.mlflow_proxy import OFFLINE

HOST = "127.0.0.1"
_USUAL_PORT = 5000
_PATIENCE_S = 180.0
_PR_SET_PDEATHSIG = 1
_ENVIRONMENT = OFFLINE | {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # several more processes, for features that we do not use
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONSAFEPATH": "1",  # nothing is imported from a store, which may have come from anywhere
}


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
        deadline = time.monotonic() + _PATIENCE_S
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
        connection = HTTPConnection(HOST, self._port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def _failure(self, what: str) -> TunerError:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines() or ["it said nothing"]
        return TunerError(f"MLflow's server {what} on {self._address}: {self._address.scrub(lines[-1])[:400]}")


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
    """Even one that is killed outright. MLflow passes the signal on to its worker."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
