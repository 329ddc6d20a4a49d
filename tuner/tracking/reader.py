"""Reading the recorded runs back, with those that still wait in the outbox."""

import gc
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.tracking.address import DEFAULT_EXPERIMENT, Address, sqlite_problem
from tuner.tracking.layout import RECORD_TAG, Records, run_from_tags
from tuner.tracking.mlflow_proxy import MlflowProxy
from tuner.tracking.outbox import Outbox
from tuner.tracking.run import DAMAGE, Run

TIMEOUT_S = 15.0  # for one answer of a server, or of a locked database
_QUERY = """
    SELECT run_uuid, key, value FROM tags JOIN runs USING (run_uuid) JOIN experiments USING (experiment_id)
    WHERE key GLOB ? AND experiments.name IN (?, ?) AND (runs.lifecycle_stage = 'active' OR ?) AND status != 'RUNNING'
"""


def read_runs(store: Path, warn: Callable[[str], None], superseded: bool = False) -> list[Run]:
    """Oldest first; with `superseded`, the deleted ones too. Where there is no store, none is made."""
    address = Address.of(store)
    # Read first, so that a result that another command delivers meanwhile is seen in one of the two places.
    waiting = _read_outbox(Outbox(store), warn)
    try:
        if waiting or not address.database:
            with closing(MlflowProxy(store, TIMEOUT_S)) as mlflow:
                undelivered = mlflow.flush()
                records = _read_database(address, superseded) if address.database else mlflow.call("fetch", superseded)
            if undelivered:
                warn(f"{undelivered}. Until then, the results are read from there")
            else:
                waiting = []
        else:
            records = _read_database(address, superseded)
    except (TunerError, OSError) as error:
        raise TunerError(f"cannot read MLflow at {address}: {error}") from None
    collecting = gc.isenabled()
    gc.disable()  # none of these objects is garbage, and looking for some would double the time
    try:
        runs = {run.id: run for run in [*waiting, *_decode(records, warn)]}
    finally:
        if collecting:
            gc.enable()
    return sorted(runs.values(), key=lambda run: run.id)


def deliver_waiting(store: Path, warn: Callable[[str], None]) -> None:
    if Outbox(store).waiting():
        with closing(MlflowProxy(store, TIMEOUT_S)) as mlflow:
            if warning := mlflow.flush():
                warn(warning)


def _read_outbox(outbox: Outbox, warn: Callable[[str], None]) -> list[Run]:
    runs = []
    for path in outbox.waiting():
        try:
            runs.append(outbox.read(path))
        except FileNotFoundError:
            continue  # it has just been delivered
        except (TunerError, OSError) as error:
            warn(f"left out a result: {error}")
    return [run for run in runs if isinstance(run, Run)]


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


def _read_database(address: Address, superseded: bool) -> Records:
    """Straight from MLflow's tables: its client takes seconds to start, and many more to build thousands of runs."""
    records: Records = {}
    if not (database := address.database) or not database.exists() or not database.stat().st_size:
        return records
    # The variable that names an experiment may be set for another program, and must not hide an embedded store's runs.
    experiments = address.experiment, address.experiment if address.uri else DEFAULT_EXPERIMENT
    try:
        # `rw` creates nothing, and unlike `ro` can roll back what a killed writer left.
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", TIMEOUT_S, uri=True)) as connection:
            for mlflow_id, key, value in connection.execute(_QUERY, (f"{RECORD_TAG}*", *experiments, superseded)):
                records.setdefault(mlflow_id, {})[key] = value
    except sqlite3.Error as error:
        raise TunerError(sqlite_problem(error)) from None
    return records
