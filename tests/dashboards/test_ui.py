import json
import os
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

from ..tracking.samples import H100, Store, explained, result, run

pytest.importorskip("flask", reason="mlflow-skinny has no server")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def links(browser, tmp_path_factory):
    """Of `tuner ui` on an embedded store that has been moved."""
    folder = tmp_path_factory.mktemp("ui")
    ours = explained(curve=[(1, 9.0), (5, 2.5)], trials=54)
    theirs = result(gpu="NVIDIA A100", config={"BLOCK": 128}, latency_us=4.75, curve=[(1, 5.5)], trials=31)
    Store(folder / "elsewhere").add(run(ours), run(theirs), run(result(14336)))
    moved = (folder / "elsewhere").rename(folder / "a store #1?")
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    command = [sys.executable, "-m", "tuner", "ui", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, env=env | {"TUNER_STORE": str(moved)}) as ui:
        try:
            links = json.loads(ui.stdout.readline())["links"]
            yield links
        finally:
            ui.kill()
    port, deadline = urlsplit(links["runs"]).port, time.monotonic() + 60
    while listening(port):
        assert time.monotonic() < deadline, "the server outlived the command"
        time.sleep(0.1)


def cell(page, column, text):
    return page.locator(f"[role=gridcell][col-id='{column}']", has_text=text).first


def check_columns(page):
    for column, text in [("metrics.`latency_us`", "4.75"), ("tags.`baseline`", "cuBLAS"), ("tags.`gpu`", H100)]:
        assert cell(page, column, text).evaluate("node => node.scrollWidth <= node.clientWidth")
    assert cell(page, "tags.`shape.N`", "14336").inner_text() == "14336"


def check_widths(page):
    """MLflow draws only the columns in view, and scrolls to the others."""
    page.get_by_role("button", name="Toggle sidebar").click()
    for width in (390, 640, 1280):
        page.set_viewport_size({"width": width, "height": 1200})
        page.locator(".ag-body-horizontal-scroll-viewport").evaluate("node => node.scrollTo(450, 0)")
        cell(page, "metrics.`latency_us`", "4.75").wait_for()


def test_the_links_land_on_the_runs_their_comparison_and_their_curves(links, page):
    page.goto(links["runs"])
    page.get_by_text("3 matching runs").wait_for()
    check_columns(page)

    page.goto(links["compare"])
    for row in (r"BLOCK\s+128\s+64", r"\s4\.75\s+2\s", rf"gpu\s+NVIDIA A100\s+{H100}", "add 128 and 256"):
        page.wait_for_function("row => new RegExp(row).test(document.body.innerText)", arg=row, polling=250)
    page.go_back()
    check_columns(page)
    page.reload()
    check_columns(page)

    check_widths(page)

    page.goto(links["curves"])
    for last in ("2.5 (step=54)", "5.5 (step=31)"):
        page.get_by_text(last).first.wait_for()
    assert page.get_by_role("radio", name="Step").is_checked()


def test_a_tracking_server_without_the_plugin_keeps_the_columns_after_one_press(links, page, cli):
    server = links["runs"].partition("/#")[0]
    done = cli("ui", "--json", MLFLOW_TRACKING_URI=server)
    assert json.loads(done.stdout)["links"] == links and "Override saved view" in done.stderr
    page.route(f"{server}/", lambda route: route.fulfill(response=route.fetch(url=f"{server}/static-files/index.html")))
    page.goto(links["runs"])
    check_columns(page)
    page.get_by_role("button", name="Override saved view").click()
    page.wait_for_url(lambda url: "viewStateShareKey" not in url)
    page.reload()
    check_columns(page)
    check_widths(page)


def test_a_report_of_a_tracking_server_says_why(links, page, cli, tmp_path):
    cli("report", "--gpu", "h100", MLFLOW_TRACKING_URI=links["runs"].partition("/#")[0])
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("[data-chart=speedups]", has_text="over cuBLAS").wait_for()
    assert "The default spills 38" in page.locator(".why").inner_text() and page.errors == []


def test_no_results_and_a_taken_port_are_refused(cli, tmp_path):
    assert "no results" in cli("ui", code=2).stderr
    Store(tmp_path / "store").add(run())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "try another --port" in cli("ui", "--port", taken.getsockname()[1], code=2).stderr
