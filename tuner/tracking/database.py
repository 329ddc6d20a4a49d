"""Opening an MLflow store without changing its schema by accident.

MLflow's client migrates any database that lacks one of its tables, after which earlier versions of MLflow cannot
open it. So the schema is checked first. Only the worker process imports this module.
"""

import os
import sqlite3
from contextlib import closing
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tuner.core.errors import TunerError
from tuner.core.files import locked
from tuner.tracking.address import Address
from tuner.tracking.layout import ID_TAG
from tuner.tracking.outbox import Outbox

# Without this tag, MLflow's UI opens an experiment on its GenAI page.
_KIND = {"mlflow.experimentKind": "custom_model_development"}
# In a database that the tuner made, the first experiment and all runs are its own.
_MADE_BY_TUNER = f"""
    SELECT EXISTS (SELECT 1 FROM experiment_tags WHERE experiment_id = 1 AND key = 'mlflow.experimentKind')
    AND NOT EXISTS (SELECT run_uuid FROM runs EXCEPT SELECT run_uuid FROM tags WHERE key = '{ID_TAG}')
"""


def connect(address: Address, may_upgrade: bool = False) -> MlflowClient:
    """Creates a database that is missing. With `may_upgrade`, migrates an embedded one that the tuner made."""
    if (database := address.database) is None:
        if address.is_sql and (revision := _outdated_revision(address.uri)):
            raise _not_upgraded(address, revision)
        return MlflowClient(address.uri)
    uri = f"sqlite:///{quote(database.name)}"
    with locked(database.parent):
        # From inside the folder its name needs no escaping, on which SQLAlchemy's versions disagree.
        os.chdir(database.parent)
        if not database.exists() or not database.stat().st_size:
            _create(database, address.experiment)
        elif revision := _outdated_revision(uri):
            if address.uri or not _made_by_tuner(database):
                raise _not_upgraded(address, revision)
            if not may_upgrade:
                raise TunerError("an earlier MLflow made it, and only tuner search or tuner ui upgrades it")
            _upgrade(database, revision)
    return MlflowClient(uri)


def find_experiment(client: MlflowClient, name: str) -> str | None:
    experiment = client.get_experiment_by_name(name)
    if experiment is not None and experiment.lifecycle_stage == "deleted":
        raise TunerError(
            f"the experiment {name} was deleted; bring it back with: "
            f"mlflow experiments restore -x {experiment.experiment_id}"
        )
    return None if experiment is None else str(experiment.experiment_id)


def ensure_experiment(client: MlflowClient, name: str) -> str:
    try:
        return find_experiment(client, name) or client.create_experiment(name, tags=_KIND)
    except MlflowException as error:
        if error.error_code == "RESOURCE_ALREADY_EXISTS" and (found := find_experiment(client, name)):
            return found  # another search created it meanwhile
        raise


def _outdated_revision(uri: str) -> str | None:
    """The database's schema revision, if this MLflow would migrate it. Raises if it cannot use it at all."""
    # A client of an HTTP server may have only mlflow-skinny, which comes without these.
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory
    from sqlalchemy import NullPool, create_engine, inspect

    with create_engine(uri, poolclass=NullPool).connect() as connection:
        revision = MigrationContext.configure(connection).get_current_revision()
        tables = inspect(connection).get_table_names()
    if revision is None:
        if "experiments" in tables or (tables and uri.startswith("sqlite")):
            raise TunerError("it holds tables that are not MLflow's; name another database, or move this one aside")
        return None
    known = [script.revision for script in ScriptDirectory(str(files("mlflow.store.db_migrations"))).walk_revisions()]
    if revision not in known:
        raise TunerError(f"a later MLflow than {mlflow.__version__} has migrated it; run: pip install --upgrade mlflow")
    return None if revision == known[0] else revision


def _not_upgraded(address: Address, revision: str) -> TunerError:
    uri = f"sqlite:///{address.database}" if address.database else "URI"
    return TunerError(
        f"its schema ({revision}) is older than that of MLflow {mlflow.__version__}, and migrating it would lock out "
        f"its other users; install their version of MLflow, or agree to run: mlflow db upgrade {uri}"
    )


def _made_by_tuner(database: Path) -> bool:
    with closing(sqlite3.connect(database)) as connection:
        return not database.is_symlink() and bool(connection.execute(_MADE_BY_TUNER).fetchone()[0])


def _scratch(database: Path) -> Path:
    """MLflow's migrations are not atomic, and a half-migrated database never opens. So they run on this file."""
    scratch = database.with_name(".new-mlflow.db")
    for leftover in (scratch, scratch.with_name(f"{scratch.name}-journal")):
        leftover.unlink(missing_ok=True)
    return scratch


def _create(database: Path, experiment: str) -> None:
    scratch = _scratch(database)
    ensure_experiment(MlflowClient(f"sqlite:///{scratch.name}"), experiment)
    scratch.replace(database)


def _upgrade(database: Path, revision: str) -> None:
    """Keeps the old database beside the new one."""
    scratch = _scratch(database)
    with Outbox(database.parent).turn():  # so that no other command adds a run meanwhile
        _copy(database, scratch)
        import_module("mlflow.db").commands.main(["upgrade", f"sqlite:///{scratch.name}"], standalone_mode=False)
        _copy(database, database.with_name(f"{database.name}.{revision}.bak"))
        _copy(scratch, database)
    scratch.unlink()


def _copy(source: Path, target: Path) -> None:
    """In one transaction, so that it is safe while others have either file open."""
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)
