import json
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

from ..tracking.samples import H100, Store, result, run

pytest.importorskip("flask", reason="mlflow-skinny has no server")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_links_land_on_the_runs_their_comparison_and_their_curves(page, tmp_path, monkeypatch):
    ours = result(config={"BLOCK": 64}, latency_us=2.25, curve=[(1, 9.0), (5, 2.5)])
    theirs = result(gpu="NVIDIA A100", config={"BLOCK": 128}, latency_us=4.75, curve=[(1, 8.0), (3, 5.5)])
    Store(tmp_path / "elsewhere").add(run(ours), run(theirs), run(result(99)))
    moved = (tmp_path / "elsewhere").rename(tmp_path / "a store #1?")
    monkeypatch.setenv("TUNER_STORE", str(moved))
    command = [sys.executable, "-m", "tuner", "ui", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as ui:
        try:
            links = json.loads(ui.stdout.readline())["links"]
            page.goto(links["runs"])
            for text in ("3 matching runs", "latency_us", "4.75"):
                page.get_by_text(text).first.wait_for()

            page.goto(links["compare"])
            for row in (r"BLOCK\s+128\s+64", r"\s4\.75\s+2\.25\s", rf"gpu\s+NVIDIA A100\s+{H100}"):
                page.wait_for_function("row => new RegExp(row).test(document.body.innerText)", arg=row, polling=250)

            page.goto(links["curves"])
            page.get_by_text("2.5 (step=5)").first.wait_for()
            assert page.get_by_role("radio", name="Step").is_checked()
        finally:
            ui.kill()
    port, deadline = urlsplit(links["runs"]).port, time.monotonic() + 60
    while listening(port):
        assert time.monotonic() < deadline, "the server outlived the command"
        time.sleep(0.1)


def test_no_results_and_a_taken_port_are_refused(cli, tmp_path):
    assert "no results" in cli("ui", code=2).stderr
    Store(tmp_path / "store").add(run())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "try another --port" in cli("ui", "--port", taken.getsockname()[1], code=2).stderr
