"""Opening an MLflow store. This takes seconds and changes the process, so only the courier does it."""

import os
import sqlite3
from pathlib import Path
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tuner.core.errors import TunerError
from tuner.core.files import locked
from tuner.tracking.address import Address
from tuner.tracking.layout import EXPERIMENT

# Without it, MLflow's UI opens an experiment on its GenAI page.
_KIND = {"mlflow.experimentKind": "custom_model_development"}


def connect(address: Address) -> MlflowClient:
    if address.database is None:
        return MlflowClient(address.uri)
    with locked(address.database.parent):
        # From inside the folder its name needs no escaping, on which SQLAlchemy's versions disagree.
        os.chdir(address.database.parent)
        if not address.database.exists() or not address.database.stat().st_size:
            _create_database(address.database)
    sqlite3.connect(address.database).close()  # MLflow would retry a file that cannot be opened for 100 s
    return MlflowClient(f"sqlite:///{quote(address.database.name)}")


def find_experiment(client: MlflowClient) -> str | None:
    experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment is not None and experiment.lifecycle_stage == "deleted":
        raise TunerError(
            f"the experiment {EXPERIMENT} was deleted; bring it back with: "
            f"mlflow experiments restore -x {experiment.experiment_id}"
        )
    return None if experiment is None else str(experiment.experiment_id)


def ensure_experiment(client: MlflowClient) -> str:
    try:
        return find_experiment(client) or client.create_experiment(EXPERIMENT, tags=_KIND)
    except MlflowException as error:
        if error.error_code == "RESOURCE_ALREADY_EXISTS" and (found := find_experiment(client)):
            return found  # another search was quicker
        raise


def _create_database(database: Path) -> None:
    """MLflow's migrations are not atomic, and a half-migrated store never opens. So build it aside."""
    scratch = database.with_name(".new-mlflow.db")
    for leftover in (scratch, scratch.with_name(f"{scratch.name}-journal")):
        leftover.unlink(missing_ok=True)
    ensure_experiment(MlflowClient(f"sqlite:///{scratch.name}"))
    scratch.replace(database)
