import sqlite3
from contextlib import closing
from importlib.resources import files

import pytest
from alembic.script import ScriptDirectory
from mlflow import MlflowClient

from tuner.core.errors import TunerError
from tuner.tracking.address import Address
from tuner.tracking.database import connect
from tuner.tracking.outbox import Outbox
from tuner.tracking.reader import read_runs
from tuner.tracking.recorder import Recorder

from .samples import ORIGIN, Store, result, run

HEAD, PREVIOUS, *_ = (s.revision for s in ScriptDirectory(str(files("mlflow.store.db_migrations"))).walk_revisions())


def execute(database, statement, *values):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def revision(database):
    return execute(database, "SELECT version_num FROM alembic_version")[0][0]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `connect` changes the folder
    store = Store(tmp_path / "store")
    store.add(run(result(1)))
    return store


@pytest.fixture
def earlier(store):
    """The store's database, as the MLflow before the last migration would have left it."""
    from alembic import command
    from alembic.config import Config

    config, database = Config(), store.folder / "mlflow.db"
    config.set_main_option("script_location", str(files("mlflow.store.db_migrations")))
    config.set_main_option("sqlalchemy.url", f"sqlite:///{database}")
    command.downgrade(config, PREVIOUS)
    return database


def test_only_a_search_upgrades_an_embedded_store_and_it_keeps_a_copy(store, earlier):
    Outbox(store.folder).put(run(result(2)))
    before, warnings = earlier.read_bytes(), []
    assert [each.result for each in read_runs(store.folder, warnings.append)] == [result(1), result(2)]
    assert earlier.read_bytes() == before and "only tuner search or tuner ui upgrades it" in warnings[0]

    recorder = Recorder(store.folder)
    recorder.record(ORIGIN, result(3), "search")
    assert "migrated the store" in recorder.close()
    assert len(read_runs(store.folder, pytest.fail)) == 3
    assert (revision(earlier), revision(f"{earlier}.{PREVIOUS}.bak")) == (HEAD, PREVIOUS)


@pytest.mark.parametrize("uri", ["sqlite:///{}", "sqlite:///{}?timeout=5", "sqlite+pysqlite:///{}", None])
def test_a_database_of_others_is_never_migrated(store, earlier, monkeypatch, uri):
    if uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(earlier))
    else:
        execute(earlier, "DELETE FROM tags")  # its run is now someone else's
    before = earlier.read_bytes()
    with pytest.raises(TunerError, match=r"would lock out its other users.*mlflow db upgrade"):
        connect(Address.of(store.folder), may_upgrade=True)
    assert earlier.read_bytes() == before


def test_a_database_of_a_later_mlflow_is_read_but_not_written(store):
    execute(store.folder / "mlflow.db", "UPDATE alembic_version SET version_num = 'future'")
    assert len(read_runs(store.folder, pytest.fail)) == 1
    with pytest.raises(TunerError, match="pip install --upgrade mlflow"):
        connect(Address.of(store.folder), may_upgrade=True)


@pytest.mark.parametrize("damage", ["text", "truncated", "no table"])
def test_a_damaged_database_names_the_cause_and_the_mend(store, damage):
    database = store.folder / "mlflow.db"
    if damage == "no table":
        execute(database, "DROP TABLE tags")
    else:
        database.write_bytes(b"some text " * 100 if damage == "text" else database.read_bytes()[:20_000])
    with pytest.raises(TunerError, match=r"mlflow\.db: .*The file is damaged: restore it .* or move it aside"):
        read_runs(store.folder, pytest.fail)


def test_a_search_keeps_its_results_until_a_damaged_database_is_moved_aside(tmp_path):
    (tmp_path / "mlflow.db").write_text("some text " * 100)
    recorder = Recorder(tmp_path)
    recorder.record(ORIGIN, result(), "search")
    assert "file is not a database. The file is damaged" in recorder.close()
    Store(tmp_path)
    assert [each.result for each in read_runs(tmp_path, pytest.fail)] == [result()]


def test_the_experiment_is_named_by_mlflows_variable(store, monkeypatch):
    def sizes():
        return [each.result.shape["N"] for each in read_runs(store.folder, pytest.fail)]

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/ann/it's kernels")
    Outbox(store.folder).put(run(result(2)))
    assert sizes() == [1, 2]  # an embedded store's earlier runs stay in view
    client = MlflowClient(f"sqlite:///{store.folder}/mlflow.db")
    assert len(client.search_runs([client.get_experiment_by_name("/Users/ann/it's kernels").experiment_id])) == 1
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store.folder}/mlflow.db")
    assert sizes() == [2]
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    assert sizes() == [1]
