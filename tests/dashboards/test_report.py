import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tuner.analysis.report import Section
from tuner.core.choice import Choice, Sample
from tuner.core.measurement import Measurement, Trial
from tuner.dashboards.parameters import explained
from tuner.formats.landscape import write_landscape
from tuner.search.journal import Journal

from ..tracking.samples import H100, ORIGIN, Store, failure, result, run
from ..tracking.samples import explained as sample

render = pytest.importorskip("tuner.dashboards.report").render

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
    assert "press the camera" in cli("report", "found.csv.gz", "-o", "out.png", code=2).stderr
    cli("report", "found.csv.gz", "-o", "out/page.v2")
    (tmp_path / "out/page.v2").rename(tmp_path / "out/page.html")
    _, charts = opened(page, tmp_path / "out/page.html")
    assert list(charts) == ["speedups", "convergence", "importance", "heatmap"]
    assert "2.00x over the median config" in charts["speedups"].text_content()


def test_the_example_is_a_whole_report_of_an_h100(cli, page, tmp_path):
    cli("report", "--example")
    section, charts = opened(page, tmp_path / "report.html")
    assert "H100" in section.locator("h1").inner_text() and "over cuBLAS" in section.inner_text()
    assert section.locator(".why").count() == page.locator("section", has_text="H200").locator(".why").count() == 23
    assert list(charts) == ["speedups", "roofline", "convergence", "importance", "heatmap"]


WIDTHS = (390, 640, 1280)
# The text of a chart that leaves it, or that lies on other text.
MISPLACED = """chart => {
    const frame = chart.getBoundingClientRect();
    const texts = [...chart.querySelectorAll(".annotation-text, .xtick text, .x2tick text, .ytick text, .y2tick text")];
    const boxes = texts.map((text) => text.getBoundingClientRect());
    const overlap = (a, b) => a !== b && Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    const bad = (box) => box.left < frame.left - 1 || box.right > frame.right + 1 || boxes.some((b) => overlap(box, b));
    return texts.filter((_, i) => bad(boxes[i])).map((text) => text.textContent);
}"""


@pytest.fixture(scope="module")
def report(shared_page, tmp_path_factory):
    """Only the first shape met BLOCK=256, and only there does BLOCK matter. The second tab has one parameter."""
    results = [sample(n, baseline_name="cuBLAS with a fused epilogue") for n in (8, 16, 32)]
    results[2] = replace(results[2], flops=1.36e9)
    section = Section("scale", results)
    for found in results:
        first = found is results[0]
        for block, stages, name in product((16, 64, 256)[: 2 + first], (2, 3, 4), ("pointer", "persistent")):
            timed = Measurement("ok", latency_us=(512 / block if first else stages) + 0.1 * len(name))
            outcome = Measurement("out_of_resources", "too large") if (stages, name) == (4, "persistent") else timed
            trial = Trial(found.task, {"ALGORITHM": name, "BLOCK": block, "num_stages": stages}, outcome)
            section.trials.setdefault(found.task, []).append(trial)
    lone = result(kernel="copy")
    trials = [Trial(lone.task, {"BLOCK": block}, Measurement("ok", latency_us=block)) for block in (1, 2)]
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(render([section, Section("copy", [lone], trials={lone.task: trials})]), "utf-8")
    return shared_page, *opened(shared_page, path)


@pytest.fixture(scope="module", params=WIDTHS)
def resized(report, request):
    page, _, charts = report
    page.set_viewport_size({"width": request.param, "height": 900})
    for chart in charts.values():
        page.wait_for_function("node => node.layout.width === node.clientWidth", arg=chart.element_handle())
    yield report
    assert page.errors == []


def choose(section, **labels):
    for name, label in labels.items():
        section.locator(f"select[name={name}]").select_option(label=label)
    section.and_(section.page.locator("[data-state=drawn]")).wait_for()


def chosen(section):
    return section.locator("select option:checked").all_text_contents()


def press(chart, title):
    chart.locator(f"[data-title^='{title}']").dispatch_event("click")


def test_no_text_is_cut_or_overprinted(resized):
    page, section, charts = resized
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert {name: chart.evaluate(MISPLACED) for name, chart in charts.items()} == {name: [] for name in charts}
    pattern = section.locator(".cause .pattern")
    assert "ALGORITHM=persistent" in pattern.inner_text() and "num_stages=4" in pattern.inner_text()
    for each in (pattern, section.locator(".why[open] .scroll")):
        assert each.evaluate("node => node.clientWidth > 200 && node.scrollWidth <= node.clientWidth")


def test_it_names_the_baseline_and_says_why_each_winner_wins(resized):
    _, section, charts = resized
    tiles = section.locator(".tiles").inner_text()
    assert "over cuBLAS with a fused" in tiles and "97% of the compute ceiling" in tiles and tiles.count("cuBLAS") == 1
    assert "1.50x over cuBLAS" in charts["speedups"].text_content() and "baseline" not in section.inner_text()
    edge = "on the edge of its space: BLOCK"
    assert section.locator(".why .pattern").all_inner_texts() == [edge, edge, "at the card's limit"]
    text = " ".join(section.locator(".why[open]").inner_text().split())
    for row in ("ceiling 70% 35% 56%", "registers 96 255 96", "spills 0 38 0", "waves 1.00 0.50", "add 128 and 256"):
        assert row in text


def test_the_heat_map_ranks_only_pairs_that_enough_shapes_met(resized):
    _, section, charts = resized
    choose(section, shape="all 3", x="BLOCK", y="ALGORITHM")
    coloured, grey = charts["heatmap"].evaluate("node => node.data.map((trace) => trace.z[1].map(Boolean))")
    assert (coloured, grey) == ([True, True, False], [False, False, True])
    assert "100%1/3" in charts["heatmap"].text_content()
    assert "Grey: fewer than 2 of the 3 shapes" in section.inner_text() and "Blank: " in section.inner_text()
    choose(section, y="BLOCK")
    assert chosen(section) == ["all 3", "ALGORITHM", "BLOCK"]


def test_reset_axes_keeps_the_chosen_shapes_scale(resized):
    _, section, charts = resized
    choose(section, shape="all 3")
    choose(section, shape="N=8")
    press(charts["importance"], "Reset axes")
    longest, (_, end) = charts["importance"].evaluate("node => [node.data[0].x[0], node._fullLayout.xaxis.range]")
    assert 0.9 < longest < end


def test_a_picture_says_what_it_shows(resized):
    page, section, charts = resized
    page.evaluate("""() => {
        const save = (window.save ??= Plotly.downloadImage);
        Plotly.downloadImage = (figure, options) => ((window.saved = figure.layout.title), save(figure, options));
    }""")
    choose(section, shape="N=16", x="BLOCK", y="num_stages")
    with page.expect_download() as download:
        press(charts["heatmap"], "Download")
    assert download.value.suggested_filename == "heatmap-BLOCK-num_stages-scale-NVIDIA-H100-80GB-HBM3-float16-N=16.png"
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
    title = page.evaluate("saved")
    assert "Heat map" in title["text"] and f"scale on {H100}, float16, N=16, M=4" in title["subtitle"]["text"]


def test_a_reload_and_a_change_of_tab_keep_the_selectors(resized):
    page, section, charts = resized
    choose(section, shape="N=32", x="num_stages", y="ALGORITHM")
    page.reload()
    charts["heatmap"].locator(".ytitle", has_text="ALGORITHM").wait_for()
    page.locator("nav a").last.click()
    lone = page.locator("section").last
    lone.locator("[data-chart=heatmap]", has_text="50%").wait_for()
    assert chosen(lone) == ["M=4 N=8", "BLOCK"]
    page.locator("nav a").first.click()
    section.wait_for()
    assert chosen(section) == ["N=32", "num_stages", "ALGORITHM"] and "shape=N%3D32" in page.url


def test_a_damaged_journal_is_named_and_the_report_still_written(cli, tmp_path):
    Store(tmp_path / "store").add(run())
    (tmp_path / "store/journal.log").write_text("not a journal\n" * 2)
    assert "journal.log is damaged" in cli("report").stderr


def test_chance_explains_nothing():
    rng = np.random.default_rng(0)
    groups, noise = rng.integers(0, 40, 400), rng.normal(size=400)
    assert explained(groups, noise) < 0.04
    assert explained(groups % 2, noise + 2 * (groups % 2)) == pytest.approx(0.5, abs=0.06)


def test_a_range_is_drawn_at_its_held_out_shapes(page, tmp_path):
    samples = [Sample({ODD: 4}, [(0, 5.0)], 4.0, True, 5.0, 10.0), Sample({ODD: 9}, [(0, 7.0)], 7.0)]
    single = result(8)
    ranged = replace(single, task=replace(single.task, shape={ODD: "1..64"}), samples=samples)
    ranged = replace(ranged, choice=Choice([{"BLOCK": 8}], [], [0]))
    (path := tmp_path / "report.html").write_text(render([Section("kernel", [single], ranges=[ranged])]))
    chart = opened(page, path)[1]["ranges"]
    assert chart.evaluate("node => [node.data[0].x, node.data[0].y]") == [[4], [2]]
    assert f"{ODD}=1..64: loss 25.0%" in chart.text_content()
