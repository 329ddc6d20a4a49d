"""The process that talks to MLflow for an `MlflowProxy`.

It receives `(method, arguments)` for a `Worker`, and replies with `("answer", value)` or `("error", text)`. Before
that it sends `("progress", None)` whenever the store has answered, so that the proxy can tell slow from stuck.
"""

import gc
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from tuner.core.errors import TunerError, summary
from tuner.tracking import layout
from tuner.tracking.address import Address, sqlite_problem
from tuner.tracking.database import connect, ensure_experiment, find_experiment
from tuner.tracking.outbox import Outbox
from tuner.tracking.run import DAMAGE, ProgramRun, Run
from tuner.tracking.templates import TemplateIndex

_BATCH = 100  # MLflow's limit on the params, and on the tags, of one request
_PAGE = 200  # a busy server takes so long over 1,000 runs that it would pass for one that hangs
_POLL_S = 0.05  # between looks at the outbox


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    store, writer = pipe.recv()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    answering = False

    def progress() -> None:
        if answering or pipe.poll():  # otherwise nobody reads, and a full pipe would block
            pipe.send(("progress", None))

    worker = Worker(store, writer, progress)
    gc.freeze()  # the proxy turned collection off for the imports
    gc.enable()
    pipe.send(("progress", None))  # from here on, any delay is the store's
    while True:
        while writer and not pipe.poll(_POLL_S):
            worker.deliver_new()
        method, arguments = pipe.recv()
        answering = True
        try:
            pipe.send(("answer", getattr(worker, method)(*arguments)))
        except Exception as error:
            pipe.send(("error", _cause(error)))
        answering = False


def _exit_with_parent() -> None:
    """Standard input closes when the parent ends, however it ends."""
    os.read(0, 1)
    os._exit(0)


def _cause(error: BaseException) -> str:
    """A failed connection arrives inside four layers of retry errors; the innermost says what happened."""
    inner: BaseException | None = error
    while inner is not None and not isinstance(error, TunerError):
        if isinstance(inner, sqlite3.Error):
            return sqlite_problem(inner)
        if isinstance(inner, OSError) and inner.strerror:
            return inner.strerror
        inner = inner.__cause__ or inner.__context__
    return str(error) if isinstance(error, TunerError) else summary(error, limit=10**6)


class Worker:
    def __init__(self, store: Path, writer: bool, progress: Callable[[], None]) -> None:
        self._address, self._outbox = Address.of(store), Outbox(store)
        self._writer, self._progress = writer, progress
        self._seen: set[Path] | None = None
        if self._address.is_sql:
            # Left until later, the seconds of these imports would look like a database that does not answer.
            for module in ("mlflow.store.tracking.sqlalchemy_store", "alembic.script"):
                import_module(module)

    @cached_property
    def _client(self) -> MlflowClient:
        return connect(self._address, may_upgrade=self._writer)

    @cached_property
    def _experiment(self) -> str:
        return ensure_experiment(self._client, self._address.experiment)

    def deliver_new(self) -> None:
        """Tries each result once. What fails is tried again, and reported, when the command calls `deliver`."""
        waiting, seen = set(self._outbox.waiting()), self._seen
        self._seen = waiting
        if seen is None or waiting - seen:  # the first call opens the store, even with nothing to deliver
            with suppress(Exception):
                self.deliver(skip=seen or ())

    def deliver(self, skip: Container[Path] = ()) -> None:
        """A result that is unreadable or refused stays in the outbox, and does not hold up the others."""
        experiment = self._experiment
        problems = []
        for path in (path for path in self._outbox.waiting() if path not in skip):
            self._progress()
            with self._outbox.turn():
                try:
                    if path.exists():
                        if isinstance(run := self._outbox.read(path), Run):
                            deliver(self._client, experiment, run, self._progress)
                        else:
                            _deliver_program(self._client, experiment, run, self._progress)
                        path.unlink()
                except (TunerError, MlflowException) as error:
                    if _cause(error) == "database is locked":  # each of the others would wait as long
                        raise
                    problems.append(error)
        if problems:
            raise problems[0]

    def tag_experiment(self, key: str, value: str) -> str:
        """Returns the experiment's id, also to a user who may not write."""
        with suppress(MlflowException):
            self._client.set_experiment_tag(self._experiment, key, value)
        return self._experiment

    def fetch(self, superseded: bool) -> layout.Records:
        """Of every live run, and if asked of the deleted ones too."""
        records: layout.Records = {}
        experiment, token = find_experiment(self._client, self._address.experiment), None
        view = ViewType.ALL if superseded else ViewType.ACTIVE_ONLY
        while experiment:
            self._progress()
            page = self._client.search_runs([experiment], "status != 'RUNNING'", view, _PAGE, page_token=token)
            for run in page:
                if tags := {key: value for key, value in run.data.tags.items() if key.startswith(layout.RECORD_TAG)}:
                    records[run.info.run_id] = tags
            if not (token := page.token):
                break
        return records


def deliver(client: MlflowClient, experiment: str, run: Run, progress: Callable[[], None]) -> None:
    """Writes one run. Stopped at any step and started again, it still leaves exactly one."""
    begun = client.search_runs([experiment], f"tags.`{layout.ID_TAG}` = '{run.id}'", ViewType.ALL)
    progress()
    if begun:
        info = begun[0].info
    else:
        keys = {layout.ID_TAG: run.id, layout.SLOT_TAG: run.slot}
        info = client.create_run(experiment, run.recorded_ms, keys, layout.name_of(run)).info
        progress()
    if info.status == "RUNNING" and info.lifecycle_stage == "active":
        for metrics, params, tags in _batches(run):
            client.log_batch(info.run_id, metrics, params, tags, synchronous=True)
            progress()
        # Readers skip a run until this has marked it complete.
        client.set_terminated(info.run_id, "FINISHED" if run.result.status == "ok" else "FAILED", run.recorded_ms)
        progress()
    for superseded in _superseded(client, experiment, run, info.run_id):
        progress()
        # A server may let a user write but not delete. Readers take the newest run of a shape in any case.
        with suppress(MlflowException):
            client.delete_run(superseded)


def _deliver_program(client: MlflowClient, experiment: str, run: ProgramRun, progress: Callable[[], None]) -> None:
    """As `deliver`. The earlier verdicts on a program stay, as its history."""
    name, tags = layout.program_fields(run)
    begun = client.search_runs([experiment], f"tags.`{layout.ID_TAG}` = '{run.id}'", ViewType.ALL)
    progress()
    info = (begun[0] if begun else client.create_run(experiment, run.recorded_ms, tags, name)).info
    progress()
    if info.status == "RUNNING" and info.lifecycle_stage == "active":
        metrics = [Metric(key, value, run.recorded_ms, 0) for key, value in run.metrics.items()]
        client.log_batch(info.run_id, metrics, synchronous=True)
        progress()
        client.set_terminated(info.run_id, "FINISHED", run.recorded_ms)


def _batches(run: Run) -> Iterator[tuple[list[Metric], list[Param], list[RunTag]]]:
    metrics = [Metric(key, value, run.recorded_ms, step) for key, value, step in layout.metrics_of(run)]
    params = [Param(key, value) for key, value in layout.params_of(run).items()]
    tags = [RunTag(key, value) for key, value in layout.tags_of(run).items()]
    for start in range(0, max(len(metrics), len(params), len(tags)), _BATCH):
        batch = slice(start, start + _BATCH)
        yield metrics[batch], params[batch], tags[batch]


def _superseded(client: MlflowClient, experiment: str, run: Run, mlflow_id: str) -> list[str]:
    """MLflow's ids of all but the newest run of the slot. That may not be this run, if it waited in an outbox."""
    abandoned, complete = [], []
    for found in client.search_runs([experiment], f"tags.`{layout.SLOT_TAG}` = '{run.slot}'"):
        if found.info.status != "RUNNING":
            with suppress(TunerError, *DAMAGE):
                other = layout.run_from_tags(found.data.tags, found.info.run_id)
                index = TemplateIndex((run.result.task.kernel, each.origin) for each in (run, other))
                if len(set(index.ids.values())) == 1:
                    complete.append((other.id, found.info.run_id))
        elif found.data.tags.get(layout.ID_TAG) == run.id and found.info.run_id != mlflow_id:
            abandoned.append(found.info.run_id)  # a server that hung has acted on a request that was given up
    return abandoned + [older for _, older in sorted(complete)[:-1]]
