"""From a real search of a range to the files that serve it."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tuner.analysis.verify import verify_ranges
from tuner.api.export import export_kernel
from tuner.api.observer import Observer
from tuner.api.records import latest_results
from tuner.api.tune import SearchOptions, tune
from tuner.bench.cards import interpreter_card
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import load_workload
from tuner.core.errors import TunerError
from tuner.formats.config_file import read_config_file
from tuner.workload.targets import read_plan

from ..tracking.samples import blank_database

TEMPLATE = Path(__file__).parents[1] / "templates/chunked.py"
TARGET, FILE = "chunked.py:chunked", Path("configs/chunked/cpu-interpreter.json")
SIZES = range(1, 601)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    shutil.copy(TEMPLATE, folder)
    (folder / "shapes.csv").write_text("M,N,weight\n2,1..600,90\n3,64,4\n3,64,6\n")
    (folder / "store").mkdir()
    (folder / "store/mlflow.db").write_bytes(blank_database())
    command = [sys.executable, "-m", "tuner", "search", TARGET, "--gpu", "cpu", "--shapes", "shapes.csv", "--json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_STORE", "store")
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "chunked.py").unlink()
    return folder / "store", json.loads(done.stdout)


@pytest.fixture
def project(searched, tmp_path, monkeypatch):
    shutil.copytree(searched[0], tmp_path / "store")
    shutil.copy(TEMPLATE, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pool():
    with WorkerPool(interpreter_card()) as pool:
        yield pool


def kernel():
    return runpy.run_path(str(Path("chunked.py").resolve()), run_name="chunked")["chunked"]


def test_the_search_reports_shapes_and_the_range(searched):
    results, (found,) = searched[1]["results"], searched[1]["ranges"]
    assert {1, 600} < {result["shape"]["N"] for result in results} and results[-1]["weight"] == 10
    assert (found["shape"], found["weight"], found["held_out"]) == ({"M": 2, "N": "1..600"}, 90, 4)
    assert found["choice"]["derived"] == {"even": [False, True], "elements": []}
    assert {each["config"]["MODE"] for each in found["rejected"]} == {"unmasked"}


def test_the_progress_counts_the_trials_across_a_range(project):
    class Counting(Observer):
        def progress(self, states, trials):
            self.at_shapes, self.trials = sum(len(state.trials) for state in states), trials

    tune(TARGET, SearchOptions(gpu="cpu", shapes=["M=1,N=1..40"], trials=2), observer := Counting())
    assert observer.trials > observer.at_shapes > 0


def test_the_export_serves_every_size_and_the_module_agrees(project):
    [file] = export_kernel(TARGET).to_json()["files"]
    assert file["ranges"][0]["loss"] is not None and len(latest_results()[0].ranges) == 1
    chunked, module = kernel(), runpy.run_path(str(export_kernel(TARGET, format="python").paths[0]))
    tuned = {e.shape["N"]: e.config for e in read_config_file(FILE).entries if e.shape["M"] == 2}
    for size in [*SIZES, 602, 5000]:
        config = chunked.config_for(x := torch.ones(2, size))
        assert config == module["config_for"]("cpu-interpreter", "float32", **chunked.template.shape(x))
        assert config == tuned[size] if size in tuned else size > 600 or config["MODE"] == "masked"
    compiled = chunked.precompile(device="cpu")
    assert all(chunked.config_for(torch.ones(2, size)) in compiled for size in SIZES)

    before = FILE.read_text()
    export_kernel(TARGET)
    assert FILE.read_text() == before
    assert {"M": 2, "N": "1..600"} in [
        each.shape for each in read_plan(str(FILE), "cpu", [], None, []).jobs[0].requests
    ]


def test_max_configs_bounds_the_entries_and_the_range_together(project):
    [file] = export_kernel(TARGET, max_configs=1).to_json()["files"]
    chunked = kernel()
    assert file["configs"] == file["ranges"][0]["configs"] == 1
    assert all(chunked.config_for(torch.ones(2, size)) == {"BLOCK": 1024, "MODE": "masked"} for size in SIZES)


def test_verify_gates_what_a_range_chooses(project, pool):
    export_kernel(TARGET)
    target, data = f"{TEMPLATE}:chunked", json.loads(FILE.read_text())
    data["ranges"][0] |= {
        "shape": {"M": 2, "N": "4..36:16"},
        "configs": [{"BLOCK": 64, "MODE": "unmasked"}],
        "tree": [0],
    }
    FILE.write_text(json.dumps(data | {"entries": []}))
    found = verify_ranges(pool, target, read_config_file(FILE), 0)
    assert [(each.result.shape["N"], each.verdict) for each in found] == [(4, "wrong"), (20, "wrong"), (36, "wrong")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tree": [9]}, "its tree cannot hold"),
        ({"tree": {"input": 5, "limit": 1, "low": [0], "high": [0]}}, "its tree cannot hold"),
        ({"inputs": ["__import__('os')"], "tree": [0]}, "unknown function"),
        ({"inputs": ["K + 1"], "tree": [0]}, "unknown name K"),
        ({"shape": {"M": 2, "N": 5}}, "no range"),
    ],
)
def test_a_damaged_range_is_named_and_a_call_still_runs(searched, tmp_path, monkeypatch, change, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TEMPLATE, tmp_path)
    chunked, (found,) = kernel(), searched[1]["ranges"]
    labels = {"format": 1, "kernel": "chunked", "gpu": "cpu-interpreter", "source": chunked.template.source}
    damaged = {"dtype": "float32", "shape": found["shape"], **found["choice"], **change}
    FILE.parent.mkdir(parents=True)
    FILE.write_text(json.dumps(labels | {"entries": [], "ranges": [damaged]}))
    with pytest.warns(UserWarning, match=cause):
        assert chunked.config_for(torch.ones(2, 37)) == {"BLOCK": 1024, "MODE": "masked"}


def test_a_range_of_an_unknown_dimension_is_refused(pool):
    [job] = read_plan(f"{TEMPLATE}:chunked", "cpu", ["m=2,n=3,K=1..4"], None, []).jobs
    with pytest.raises(TunerError, match=r"in the range .*unknown dimension K"):
        load_workload(pool, job)
    [job] = read_plan(f"{TEMPLATE}:chunked", "cpu", ["m=2,K=1..4"], None, []).jobs
    with pytest.raises(TunerError, match="unknown dimension K") as raised:
        load_workload(pool, job)
    assert "step" not in str(raised.value)


def edited(pool, tmp_path, shape, *changes):
    text = TEMPLATE.read_text()
    for old, new in changes:
        text = text.replace(old, new)
    (path := tmp_path / f"{tmp_path.name}.py").write_text(text)
    return load_workload(pool, read_plan(f"{path}:chunked", "cpu", [shape], None, []).jobs[0])


def test_a_flag_that_few_sizes_have_follows_from_the_range(pool, tmp_path):
    (found,) = edited(
        pool, tmp_path, "M=2,N=1..2001", ("% 2 == 0", "% 256 == 0"), (', "elements": x.numel()', "")
    ).ranges
    assert (found.task.shape, found.derived) == ({"M": 2, "N": "1..2001"}, {"even": [False, True]})


@pytest.mark.parametrize("rule", ["N % BLOCK == 0", "N >= 7000"])
def test_a_range_is_searched_only_at_sizes_where_the_rules_allow_a_config(pool, tmp_path, rule):
    workload = edited(pool, tmp_path, "M=2,N=1..8191", ("BLOCK == 1024 or N <= 256", rule))
    assert len(workload.problems) > 1 and not workload.refused


@pytest.mark.parametrize("typed", ["1-200", "1:200"])
def test_a_mistyped_range_is_shown_the_right_form(pool, typed):
    [job] = read_plan(f"{TEMPLATE}:chunked", "cpu", [f"m=2,n={typed}"], None, []).jobs
    with pytest.raises(TunerError, match=r"write a range as 1\.\.8192"):
        load_workload(pool, job)
