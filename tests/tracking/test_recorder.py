import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import requests

from tuner.api.export import export_kernel
from tuner.tracking.address import Address
from tuner.tracking.outbox import Outbox
from tuner.tracking.reader import read_runs
from tuner.tracking.recorder import Recorder

from .samples import ORIGIN, Store, result, run

PASSWORD = "hunter2-of-this-test"
AUTH_CONFIG = """[mlflow]
default_permission = READ
database_uri = sqlite:///auth.db
admin_username = admin
auth_cache_ttl_seconds = 600
"""
IDLE_SEARCH = "import sys, pathlib, tuner.tracking.recorder as r; _ = r.Recorder(pathlib.Path(sys.argv[1])); input()"


def wait_for(condition):
    for _ in range(20_000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def parent_of(pid):
    """None once the process has ended."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else int(parent)


def answers(port):
    try:
        return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=60).status == 200
    except OSError:
        return False


@contextmanager
def mlflow_server(folder, port):
    """With basic auth. Gives a function that posts a request as the administrator."""

    def post(endpoint, **body):
        with requests.Session() as session:
            session.trust_env = False
            url = f"http://127.0.0.1:{port}/api/{endpoint}"
            session.post(url, json=body, auth=("admin", PASSWORD), timeout=60).raise_for_status()

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--app-name", "basic-auth"]
    settings = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "of this test",
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
    }
    (folder / "auth.ini").write_text(AUTH_CONFIG)
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"} | settings
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as server:
        try:
            wait_for(lambda: server.poll() is not None or answers(port))
            yield post
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_two_searches_create_and_share_a_store_quietly(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("random.py").write_text("raise SystemExit")
    store = tmp_path / "a b?c#d%20e"
    store.mkdir()
    (store / ".new-mlflow.db").write_text("left by a search that was killed")
    recorders = [Recorder(store), Recorder(store)]
    for n in range(8):
        recorders[n % 2].record(ORIGIN, result(n), "search")
    assert [recorder.close() for recorder in recorders] == [None, None]
    assert [back.result for back in read_runs(store, pytest.fail)] == [result(n) for n in range(8)]
    assert {path.name for path in tmp_path.rglob("*")} - {".tuner.lock"} == {
        "random.py",
        store.name,
        "mlflow.db",
        "outbox",
    }
    assert capfd.readouterr() == ("", "")


def test_a_search_killed_in_mid_delivery_leaves_no_process_and_loses_nothing(tmp_path):
    store = Store(tmp_path / "store")
    outbox = Outbox(store.folder)
    for n in range(20):
        outbox.put(run(result(n)))
    with subprocess.Popen([sys.executable, "-c", IDLE_SEARCH, store.folder], stdin=subprocess.PIPE) as search:
        wait_for(lambda: len(outbox.waiting()) < 18)
        others = Path("/proc").glob("[0-9]*")
        [worker] = [path.name for path in others if parent_of(path.name) == search.pid]
        search.kill()
    wait_for(lambda: parent_of(worker) is None)
    (outbox.folder / "0-damaged.json").write_text("{")
    warnings = []
    assert [back.result for back in read_runs(store.folder, warnings.append)] == [result(n) for n in range(20)]
    assert len(store.search(deleted_too=True)) == 20
    assert "0-damaged.json is damaged" in warnings[0]


def test_results_wait_while_the_server_is_down_or_hangs_or_refuses_and_then_arrive_once(tmp_path, monkeypatch):
    def search(n):
        recorder = Recorder(tmp_path / "store")
        recorder.record(ORIGIN, result(n), "search")
        return recorder.close()

    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:{PASSWORD}@127.0.0.1:{port}")
        assert f"1 result has not reached MLflow at http://127.0.0.1:{port} (Connection refused)" in search(1)
        reserved.listen()
        assert f"2 results have not reached MLflow at http://127.0.0.1:{port} (it does not answer)" in search(2)

    pytest.importorskip("flask_wtf", reason="the server's basic auth needs mlflow[auth]")
    shared, outbox = Store(tmp_path / "shared"), Outbox(tmp_path / "store")
    shared.add(replace(run(result(1, latency_us=9.0)), id=f"{1:020}-old"))
    with mlflow_server(shared.folder, port) as post:
        post("2.0/mlflow/users/create", username="ann", password=PASSWORD)
        done = export_kernel("scale", output=tmp_path / "out")  # she may only read
        assert done.files[0].exported == 2 and "2 results have not reached" in done.warnings[0]
        assert '"latency_us": 9.0' not in done.paths[0].read_text()

        grant = {"resource_type": "experiment", "resource_id": shared.experiment, "permission": "EDIT"}
        post("3.0/mlflow/users/permissions/grant", username="ann", **grant)
        done = export_kernel("scale", output=tmp_path / "out")
        assert (done.files[0].exported, done.warnings, outbox.waiting()) == (2, [], [])
        assert '"latency_us": 9.0' not in done.paths[0].read_text()
    assert len(shared.search()) == len(shared.search(deleted_too=True)) == 3  # she may not delete the superseded one
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["outbox"]


def test_a_refused_result_holds_up_no_other_and_is_still_read(tmp_path):
    store = Store(tmp_path / "store")
    with closing(sqlite3.connect(store.folder / "mlflow.db")) as database:
        database.execute(
            "CREATE TRIGGER no BEFORE INSERT ON runs WHEN NEW.name LIKE '%N=1 %' BEGIN SELECT RAISE(FAIL, 'no'); END"
        )
    environment, recorder = dict(os.environ), Recorder(store.folder)
    for n in range(3):
        recorder.record(ORIGIN, result(n), "search")
    assert "1 result has not reached" in recorder.close()
    assert len(store.search()) == 2 and os.environ == environment
    assert [back.result for back in read_runs(store.folder, print)] == [result(n) for n in range(3)]


@pytest.mark.parametrize(
    "uri",
    [
        "https://ann:hunter2@host/x",
        "postgresql://ann:hun/ter2#@host/db",
        "mysql://host/db?password=hunter%32",
        "mysql://host/db?password=hun@ter2",
    ],
)
def test_credentials_stay_out_of_messages(tmp_path, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    address = Address.of(tmp_path)
    piece = "ter2" if "hunter" not in uri else "hunter2"
    message = address.scrub(f"{address}: cannot reach {uri}, nor parse '{piece}'")
    assert "ter2" not in message and "hun" not in message
    assert ("://***" if "=hun@" in uri else "://host/") in message and "cannot reach" in message
