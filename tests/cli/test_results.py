"""The commands that read a store, run in this process on runs that need no MLflow."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tuner.analysis.report import store_sections
from tuner.cli.main import app
from tuner.core.errors import TunerError

from ..tracking.samples import H100, latest, result, run, template_file

A100 = "NVIDIA A100"


@pytest.fixture
def stored(monkeypatch, tmp_path):
    runs = []
    monkeypatch.chdir(tmp_path)
    for module in ("tuner.api.export", "tuner.api.records"):
        monkeypatch.setattr(f"{module}.read_runs", lambda *_: runs)
    return runs


def tuner(*args):
    done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def search(name, times, **origin):
    return [replace(run(result(gpu=gpu, latency_us=us), **origin), search_id=name) for gpu, us in times.items()]


def test_searches_of_several_gpus_are_compared_gpu_by_gpu(stored):
    stored += search("first", {A100: 20, H100: 10}) + search("second", {H100: 10, A100: 40}) + search("one", {A100: 20})

    def verdicts(a, b):
        return [(r["a"]["gpu"], r["verdict"]) for r in json.loads(tuner("compare", a, b, "--json"))["results"]]

    assert verdicts("first", "second") == [(A100, "slower"), (H100, "same")]
    assert verdicts("first", "one") == [(A100, "same"), (H100, "removed")]
    assert f"scale, {A100}, float16" in tuner("compare", "first", "second")
    assert len(json.loads(tuner("export", "scale", "--gpu", "all", "--json"))["files"]) == 2


def test_a_search_is_narrowed_by_any_name_of_its_kernel(stored, tmp_path):
    stored += search("first", {H100: 10}, file=template_file(tmp_path))
    assert "1 within noise" in tuner("compare", "latest", "h100", "--kernel", "mine.py:scale")
    with pytest.raises(TunerError, match="no kernel named 'scael'"):
        tuner("compare", "latest", "latest", "--kernel", "scael")
    with pytest.raises(TunerError, match="no previous search: the store has only one search"):
        tuner("compare", "previous", "latest")


def test_a_file_from_an_unwell_card_is_in_doubt(stored, tmp_path):
    stored.append(run(result(warning="throttled")))
    tuner("export", "scale", "--allow-unwell")
    [file] = tmp_path.glob("configs/scale/*.json")
    assert "a card was unwell" in tuner("compare", file, file)


@pytest.mark.parametrize("command", [["report"], ["export", "scale"], ["export", "scale", "--format", "vllm"]])
def test_an_impossible_output_is_named(stored, tmp_path, command):
    stored.append(run())
    (tmp_path / "loop").symlink_to("loop")
    for output in ("loop", "x" * 300):
        with pytest.raises(TunerError, match=f"cannot write {output}"):
            tuner(*command, "-o", output)


def test_a_report_makes_its_folder_and_gives_a_winning_default_no_whiskers(stored, tmp_path):
    pytest.importorskip("plotly")
    spans = {"latency_us": (1.6, 2.5), "default_us": (1.6, 2.5)}
    stored.append(run(result(default_us=2.0, intervals=spans)))
    tuner("report", "-o", "pages/")
    assert '"default":[1.0,1.0,1.0]' in (tmp_path / "pages/report.html").read_text()


def test_small_sections_leave_their_share_of_the_journal_to_large_ones(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("tuner.search.journal.Journal.read", lambda _, is_wanted: asked.append(is_wanted) or [])
    runs = [run(result(n, kernel)) for kernel, count in {"a": 2, "b": 4, "c": 200}.items() for n in range(count)]
    store_sections(latest(runs, None, None), tmp_path, print)
    (is_wanted,) = asked
    assert [each.result.kernel for each in runs if is_wanted(each.result.task)] == [*"aabbbb", *"c" * 90]
