"""Reading the live runs back, after delivering any that wait."""

import gc
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.tracking.address import Address
from tuner.tracking.layout import EXPERIMENT, RECORD_TAG, run_from_tags
from tuner.tracking.mlflow_proxy import MlflowProxy
from tuner.tracking.outbox import Outbox
from tuner.tracking.run import DAMAGE, Run

Records = dict[str, dict[str, str]]  # each run's record tags
_PATIENCE_S = 15.0  # for one answer of a server, or of a locked database
_QUERY = """
    SELECT run_uuid, key, value FROM tags JOIN runs USING (run_uuid) JOIN experiments USING (experiment_id)
    WHERE key GLOB ? AND experiments.name = ? AND (runs.lifecycle_stage = 'active' OR ?) AND status != 'RUNNING'
"""


def read_runs(store: Path, warn: Callable[[str], None], superseded: bool = False) -> list[Run]:
    """Oldest first; with `superseded`, the deleted ones too. Where there is no store, none is made."""
    address = Address.of(store)
    try:
        if address.database:
            deliver_waiting(store, warn)
            records = _read_database(address.database, superseded)
        else:
            with closing(MlflowProxy(store)) as courier:
                if warning := courier.flush(_PATIENCE_S):
                    warn(warning)
                records = courier.fetch(_PATIENCE_S, superseded)
    except (TunerError, sqlite3.Error, OSError) as error:
        raise TunerError(f"cannot read MLflow at {address}: {error}") from None
    gc.disable()  # none of these objects is garbage, and looking for some would double the time
    try:
        return sorted(_decode(records, warn), key=lambda run: run.id)
    finally:
        gc.freeze()
        gc.enable()


def share_view(store: Path) -> str:
    """Readies the store for MLflow's UI, and returns the experiment's id."""
    try:
        with closing(MlflowProxy(store)) as courier:
            return courier.share_view(_PATIENCE_S)
    except TunerError as error:
        raise TunerError(f"cannot open MLflow at {Address.of(store)}: {error}") from None


def deliver_waiting(store: Path, warn: Callable[[str], None]) -> None:
    if Outbox(store).waiting():
        with closing(MlflowProxy(store)) as courier:
            if warning := courier.flush(_PATIENCE_S):
                warn(warning)


def _decode(records: Records, warn: Callable[[str], None]) -> list[Run]:
    runs, skipped = [], []
    for mlflow_id, tags in records.items():
        try:
            runs.append(run_from_tags(tags, mlflow_id))
        except (TunerError, *DAMAGE) as error:
            skipped.append(f"run {mlflow_id}: {error if isinstance(error, TunerError) else 'its record is damaged'}")
    if skipped:
        warn(f"left out {skipped[0]}" + (f" (and {len(skipped) - 1} more)" if skipped[1:] else ""))
    return runs


def _read_database(database: Path, superseded: bool) -> Records:
    """Straight from MLflow's tables: its client takes seconds to start, and many more to build thousands of runs."""
    records: Records = {}
    if database.exists() and database.stat().st_size:
        # `rw` creates nothing, and unlike `ro` can roll back what a killed writer left.
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", _PATIENCE_S, uri=True)) as connection:
            for mlflow_id, key, value in connection.execute(_QUERY, (f"{RECORD_TAG}*", EXPERIMENT, superseded)):
                records.setdefault(mlflow_id, {})[key] = value
    return records
