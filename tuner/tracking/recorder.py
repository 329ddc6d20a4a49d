"""Records a search's results in MLflow without ever making the search wait for it."""

import time
import uuid
from contextlib import closing
from pathlib import Path

from tuner.core.result import Origin, Result
from tuner.tracking.mlflow_proxy import MlflowProxy
from tuner.tracking.outbox import Outbox
from tuner.tracking.run import ProgramRun, Run

_TIMEOUT_S = 2.0  # for one answer of a server, once the search is over
_BACKUPS = "mlflow.db.*.bak"


class Recorder:
    def __init__(self, store: Path) -> None:
        """Starts to open the MLflow store in the background, and to deliver what earlier commands left."""
        self._store, self._outbox = store, Outbox(store)
        self._backups = set(store.glob(_BACKUPS))
        self._mlflow = MlflowProxy(store, _TIMEOUT_S, writer=True)
        self._last_ns = 0

    def record(self, origin: Origin, result: Result, search_id: str) -> None:
        """The result is safe on disk when this returns, and reaches MLflow later."""
        self._outbox.put(Run(self._new_id(), search_id, origin, result))

    def record_program(self, name: str, metrics: dict[str, float], tags: dict[str, str]) -> None:
        self._outbox.put(ProgramRun(self._new_id(), name, metrics, tags))

    def _new_id(self) -> str:
        self._last_ns = max(time.time_ns(), self._last_ns + 1)
        return f"{self._last_ns:020}-{uuid.uuid4().hex[:12]}"

    def close(self) -> str | None:
        """Waits for delivery and ends the worker. Returns a warning of results left waiting, or of a migration."""
        with closing(self._mlflow):
            warning = self._mlflow.flush()
        for backup in set(self._store.glob(_BACKUPS)) - self._backups:
            warning = warning or f"migrated the store for this MLflow, so earlier ones cannot add to it; kept {backup}"
        return warning
