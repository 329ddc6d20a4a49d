import json
from itertools import product

import numpy as np
import pytest

from tuner.core.measurement import Measurement, Trial
from tuner.dashboards.parameters import explained
from tuner.formats.landscape import write_landscape
from tuner.search.journal import Journal

from ..tracking.samples import ORIGIN, Store, failure, result, run

pytest.importorskip("plotly")

ODD = "</script><img src=x onerror=alert(1)><b>%{x}&amp;"
CARD = {"flops": 1e9, "traffic_bytes": 10**6, "ceilings": {"tflops": 700.0, "gbps": 2800.0}, "curve": [(1, 8), (4, 2)]}


def trials_of(task):
    """Only `BLOCK` matters much."""
    for block, mode, stages in product((16, 64, 128), ("plain", ODD), (2, 3, 4)):
        timed = Measurement("ok", latency_us=128 / block * (1 if mode == ODD else 1.25))
        found = Measurement("wrong", ODD) if (block, mode) == (128, ODD) else timed
        yield Trial(task, {"STAGES": stages, "BLOCK": block, ODD: mode}, found)


def opened(page, path, number=1):
    page.goto(f"{path.as_uri()}#{number}")
    section = page.locator("section").nth(number - 1)
    section.and_(page.locator("[data-state=drawn]")).wait_for()
    assert (page.errors, page.blocked, page.locator("img").count()) == ([], [], 0)
    charts = section.locator("[data-chart].js-plotly-plot").all()
    return section, {chart.get_attribute("data-chart"): chart for chart in charts}


def test_a_store_gives_every_chart_offline_and_names_stay_text(cli, page, tmp_path):
    winners = [result(n, kernel=ODD, intervals={"latency_us": (1.6, 2.5)}, **CARD) for n in (8, 16)]
    no_flops = result(kernel="copy", **CARD | {"flops": None})
    Store(tmp_path / "store").add(*map(run, [*winners, failure(32, kernel=ODD), no_flops]))
    journal = Journal(tmp_path / "store")
    for trial in (trial for winner in winners for trial in trials_of(winner.task)):
        journal.add(ORIGIN, trial, {})
    assert json.loads(cli("report", "--json").stdout)["shapes"] == 4

    section, charts = opened(page, tmp_path / "report.html")
    assert list(charts) == ["speedups", "roofline", "convergence", "importance", "heatmap"]
    assert section.locator("h1").inner_text().startswith(ODD)
    assert "2.00x over the default" in charts["speedups"].text_content()
    assert charts["speedups"].evaluate("node => node.data[0].error_x.array") == [0.5, 0.5]
    assert charts["importance"].locator(".ytick").all_text_contents() == ["BLOCK", "STAGES", ODD]
    section.locator("select[name=y]").select_option(label=ODD)
    charts["heatmap"].locator(".ytitle", has_text=ODD).wait_for()
    assert charts["heatmap"].evaluate("node => node.data[0].z") == [[1.25 / 8, 1.25 / 2, None], [1 / 8, 1 / 2, 1]]
    assert section.locator(".cause .count").all_inner_texts() == ["6"]
    assert "all have BLOCK=128" in section.inner_text() and "every config was wrong" in section.inner_text()

    section, charts = opened(page, tmp_path / "report.html", 2)
    assert list(charts) == ["speedups", "bandwidth", "convergence"] and "no journal" in section.inner_text()


def test_a_landscape_needs_no_store_and_is_never_overwritten(cli, page, tmp_path):
    write_landscape(tmp_path / "found.csv.gz", trials_of(result().task))
    assert "no results" in cli("report", code=2).stderr
    assert "no web page" in cli("report", "found.csv.gz", "-o", "found.csv.gz", code=2).stderr
    cli("report", "found.csv.gz", "-o", "out/page.html")
    _, charts = opened(page, tmp_path / "out/page.html")
    assert list(charts) == ["speedups", "convergence", "importance", "heatmap"]
    assert "2.00x over the median config" in charts["speedups"].text_content()


def test_the_example_is_a_whole_report_of_an_h100(cli, page, tmp_path):
    cli("report", "--example")
    section, charts = opened(page, tmp_path / "report.html")
    assert "H100" in section.locator("h1").inner_text()
    assert list(charts) == ["speedups", "roofline", "convergence", "importance", "heatmap"]


def test_a_damaged_journal_is_named_and_the_report_still_written(cli, tmp_path):
    Store(tmp_path / "store").add(run())
    (tmp_path / "store/journal.log").write_text("not a journal\n" * 2)
    assert "journal.log is damaged" in cli("report").stderr


def test_chance_explains_nothing():
    rng = np.random.default_rng(0)
    groups, noise = rng.integers(0, 40, 400), rng.normal(size=400)
    assert explained(groups, noise) < 0.04
    assert explained(groups % 2, noise + 2 * (groups % 2)) == pytest.approx(0.5, abs=0.06)
