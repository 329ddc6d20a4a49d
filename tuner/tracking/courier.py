"""A command's handle on the process that talks to MLflow for it.

A process, not a thread: importing MLflow and migrating a new store would hold the search's interpreter lock for
seconds, and a thread that is stuck on a socket cannot be stopped.
"""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.tracking.address import Address

# For work on this machine: starting MLflow, creating a database, waiting for another command's write.
_LOCAL_PATIENCE_S = 120.0

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the outbox is the retry
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "OPENBLAS_NUM_THREADS": "1",
}


class Courier:
    def __init__(self, store: Path) -> None:
        self.address = Address.of(store)
        self._process = subprocess.Popen(
            # -P: a user's `random.py` or `mlflow/` in the working folder must not be imported.
            [sys.executable, "-P", "-m", "tuner.tracking.courier_process", str(store)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the command, which may still want its results delivered
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._reports = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._orders, False)
        self._unread = b""
        self._started = False

    def nudge(self) -> None:
        """Have the outbox delivered, without waiting."""
        with suppress(OSError):
            os.write(self._orders, b"n")

    def deliver(self, patience_s: float) -> None:
        """Have the outbox delivered. Raises if that fails, or if a server is silent for `patience_s`."""
        self._ask(b"d", patience_s)

    def fetch(self, patience_s: float) -> dict[str, dict[str, str]]:
        """The record tags of every live run, by run id."""
        return dict(self._ask(b"f", patience_s))

    def stop(self) -> None:
        with self._process:
            self._process.kill()

    def _ask(self, order: bytes, patience_s: float) -> Any:
        with suppress(OSError):  # if it has died, the next report says so
            os.write(self._orders, order)
        while True:
            on_server = self._started and not self.address.database
            report = self._next_report(patience_s if on_server else _LOCAL_PATIENCE_S)
            self._started = True
            if "error" in report:
                raise TunerError(self.address.scrub(report["error"]))
            if "answer" in report:
                return report["answer"]

    def _next_report(self, patience_s: float) -> Any:
        pieces = [self._unread]
        while b"\n" not in pieces[-1]:
            if not select.select([self._reports], [], [], patience_s)[0]:
                raise TunerError(f"no answer in {patience_s:g} s")
            pieces.append(os.read(self._reports, 2**16))
            if not pieces[-1]:
                raise TunerError(f"its client stopped with exit code {self._process.wait()}")
        line, _, self._unread = b"".join(pieces).partition(b"\n")
        return json.loads(line)
