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
from textwrap import shorten
from typing import Any

from tuner.core.errors import TunerError
from tuner.tracking.address import Address
from tuner.tracking.outbox import Outbox

# For work on this machine: starting MLflow, creating a database, waiting for another command's write.
_LOCAL_PATIENCE_S = 120.0

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_ENVIRONMENT = OFFLINE | {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the outbox is the retry
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "OPENBLAS_NUM_THREADS": "1",
}


class MlflowProxy:
    def __init__(self, store: Path) -> None:
        self._address = Address.of(store)
        self._outbox = Outbox(store)
        self._process = subprocess.Popen(
            # -P: a user's `random.py` or `mlflow/` in the working folder must not be imported.
            [sys.executable, "-P", "-m", "tuner.tracking.mlflow_worker", str(store)],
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
        self._started = self._silent = False

    def nudge(self) -> None:
        """Have the outbox delivered, without waiting."""
        with suppress(OSError):
            os.write(self._orders, b"n")

    def flush(self, patience_s: float) -> str | None:
        """Waits until the outbox is delivered, or a server has been silent for `patience_s`. Says what is left."""
        try:
            if self._outbox.waiting():
                self._ask(b"d", patience_s)
        except TunerError as error:
            if count := len(self._outbox.waiting()):
                results = "1 result has" if count == 1 else f"{count} results have"
                return (
                    f"{results} not reached MLflow at {self._address} ({error}); "
                    f"the next search, show or export delivers what waits in {self._outbox.folder}"
                )
        return None

    def fetch(self, patience_s: float, superseded: bool) -> dict[str, dict[str, str]]:
        """The record tags of every live run, and if asked of the deleted ones, by run id."""
        return dict(self._ask(b"a" if superseded else b"f", patience_s))

    def share_view(self, patience_s: float) -> str:
        """Stores the view of the runs table, and returns the experiment's id."""
        return str(self._ask(b"v", patience_s))

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _ask(self, order: bytes, patience_s: float) -> Any:
        with suppress(OSError):  # if it has died, the next report says so
            os.write(self._orders, order)
        waiting = self._outbox.waiting()
        while not self._silent:  # after a silence, a late answer would pass for the answer to the next order
            on_server = self._started and not self._address.database
            report = self._next_report(patience_s if on_server else _LOCAL_PATIENCE_S)
            if report is None:
                # Another command may have the turn, and be getting answers.
                before, waiting = waiting, [path for path in waiting if path.exists()]
                self._silent = waiting == before
            elif "error" in report:
                raise TunerError(shorten(self._address.scrub(report["error"]), 400))
            elif "answer" in report:
                return report["answer"]
            self._started = True
        raise TunerError("it does not answer")

    def _next_report(self, patience_s: float) -> Any:
        pieces = [self._unread]
        while b"\n" not in pieces[-1]:
            if not select.select([self._reports], [], [], patience_s)[0]:
                self._unread = b"".join(pieces)
                return None
            pieces.append(os.read(self._reports, 2**16))
            if not pieces[-1]:
                raise TunerError(f"its client stopped with exit code {self._process.wait()}")
        line, _, self._unread = b"".join(pieces).partition(b"\n")
        return json.loads(line)
