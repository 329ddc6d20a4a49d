"""What the courier's process does with MLflow."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException

from tuner.core.errors import TunerError
from tuner.tracking.address import Address
from tuner.tracking.client import connect, ensure_experiment, find_experiment
from tuner.tracking.delivery import deliver
from tuner.tracking.layout import RECORD_TAG
from tuner.tracking.links import VIEW, VIEW_TAG
from tuner.tracking.outbox import Outbox

_PAGE = 200  # a busy server takes so long over 1,000 runs that it would pass for one that hangs


class Connection:
    def __init__(self, store: Path, progress: Callable[[], None]) -> None:
        self._address = Address.of(store)
        self._outbox = Outbox(store.resolve())
        self._progress = progress
        if self._address.uri.startswith(("postgresql", "mysql", "mssql")):
            # Left to MLflow, the seconds of this import would look like a database that does not answer.
            import_module("mlflow.store.tracking.sqlalchemy_store")

    @cached_property
    def _client(self) -> MlflowClient:
        return connect(self._address)

    @cached_property
    def _experiment(self) -> str:
        return ensure_experiment(self._client)

    def deliver(self) -> None:
        """Empties the outbox. A result that is unreadable or refused stays, and does not hold up the others."""
        experiment = self._experiment
        problems: list[Exception] = []
        for path in self._outbox.waiting():
            self._progress()
            with self._outbox.turn():
                try:
                    if path.exists():
                        deliver(self._client, experiment, self._outbox.read(path), self._progress)
                        path.unlink()
                except (TunerError, MlflowException) as error:
                    if isinstance(error, MlflowException) and error.error_code != "INVALID_PARAMETER_VALUE":
                        raise
                    problems.append(error)
        if problems:
            raise problems[0]

    def share_view(self) -> str:
        """Returns the experiment's id. A reader who may not write still gets the table, in MLflow's own columns."""
        with suppress(MlflowException):
            self._client.set_experiment_tag(self._experiment, VIEW_TAG, VIEW)
        return self._experiment

    def fetch(self, superseded: bool) -> dict[str, dict[str, str]]:
        records: dict[str, dict[str, str]] = {}
        experiment, token = find_experiment(self._client), None
        view = ViewType.ALL if superseded else ViewType.ACTIVE_ONLY
        while experiment:
            self._progress()
            page = self._client.search_runs([experiment], "status != 'RUNNING'", view, _PAGE, page_token=token)
            for run in page:
                if tags := {key: value for key, value in run.data.tags.items() if key.startswith(RECORD_TAG)}:
                    records[run.info.run_id] = tags
            if not (token := page.token):
                break
        return records
