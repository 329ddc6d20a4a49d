"""A command's handle on the process that talks to MLflow for it.

It is a process because importing MLflow and creating a database would hold the search's interpreter lock for
seconds, because both change logging and the environment, and because a thread stuck on a socket cannot be stopped.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from textwrap import shorten
from typing import IO, Any

from tuner.core.errors import TunerError
from tuner.tracking.address import Address
from tuner.tracking.outbox import Outbox

# For work on this machine: starting MLflow, creating a database, waiting for another command's write.
_LOCAL_TIMEOUT_S = 120.0

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_ENVIRONMENT = OFFLINE | {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # what fails stays in the outbox
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "OPENBLAS_NUM_THREADS": "1",
}
# Garbage collection would only slow the imports.
_START = "import gc; gc.disable(); from tuner.tracking.mlflow_worker import main; main()"


class MlflowProxy:
    def __init__(self, store: Path, timeout_s: float, writer: bool = False) -> None:
        """`timeout_s` is for one answer of a server. A `writer` opens the store at once, and watches the outbox."""
        self._address, self._outbox, self._timeout_s = Address.of(store), Outbox(store.resolve()), timeout_s
        self._started = self._timed_out = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._pipe, workers_end = Pipe()
        with workers_end:
            self._pipe.send((store.resolve(), writer))
            self._process = subprocess.Popen(
                # -P: a user's `random.py` or `mlflow/` in the working folder must not be imported.
                [sys.executable, "-P", "-c", _START, str(workers_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[workers_end.fileno()],
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # after Ctrl-C the command may still want its results delivered
            )

    def flush(self) -> str | None:
        """Waits until the outbox is delivered, or the store stops answering. Returns a warning of what is left."""
        try:
            if self._outbox.waiting():
                self.call("deliver")
        except TunerError as error:
            if count := len(self._outbox.waiting()):
                results = "1 result has" if count == 1 else f"{count} results have"
                return (
                    f"{results} not reached MLflow at {self._address} ({error}); "
                    f"the next search, show or export delivers what waits in {self._outbox.folder}"
                )
        return None

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of `mlflow_worker.Worker`."""
        with suppress(OSError):  # if the worker has ended, receiving says so
            if not self._timed_out:
                self._pipe.send((method, arguments))
        waiting = self._outbox.waiting()
        while not self._timed_out:  # after a timeout, a late answer would pass for that of the next call
            on_server = self._started and not self._address.database
            if self._pipe.poll(self._timeout_s if on_server else _LOCAL_TIMEOUT_S):
                kind, value = self._receive()
                if kind == "answer":
                    return value
                if kind == "error":
                    raise TunerError(shorten(self._address.scrub(value), 500))
            else:
                # Another command may hold the outbox's lock, and be getting answers.
                before, waiting = waiting, [path for path in waiting if path.exists()]
                self._timed_out = waiting == before
            self._started = True
        raise TunerError("it does not answer")

    def close(self) -> None:
        with self._log, self._pipe, self._process:
            self._process.kill()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return "error", f"its client stopped with exit code {self._process.wait()}: {last_line(self._log)}"


def last_line(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace").strip().rpartition("\n")[2] or "it said nothing"
