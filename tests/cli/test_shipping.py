"""From a real search on the interpreter to the files that people ship, and their check."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..tracking.samples import Store, result, run, template_file

TEMPLATE = Path(__file__).parents[1] / "export/rows.py"
WIDE = {"BLOCK": 64, "MODE": "right"}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    shutil.copy(TEMPLATE, folder)
    # The default alone is tried, so that each shape has its own winner whatever the timings.
    command = [sys.executable, "-m", "tuner", "search", "rows.py:rows", "--gpu", "cpu", "--trials", "1"]
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    subprocess.run(command, cwd=folder, env=env | {"TUNER_STORE": "store"}, check=True, capture_output=True)
    (folder / "rows.py").unlink()
    return folder / "store"


@pytest.fixture
def project(searched, tmp_path):
    shutil.copytree(searched, tmp_path / "store")
    shutil.copy(TEMPLATE, tmp_path)
    return tmp_path / "configs/rows/cpu-interpreter.json"


def test_shapes_share_one_config_at_a_measured_cost(cli, project):
    [file] = json.loads(cli("export", "rows.py:rows", "--max-configs", 1, "--json").stdout)["files"]
    assert (file["configs_before"], file["configs"]) == (2, 1)
    narrow, wide = json.loads(project.read_text())["entries"]
    assert narrow["config"] == wide["config"] == WIDE and "winner_us" not in wide
    assert file["shapes"][0]["slowdown"] == pytest.approx(narrow["latency_us"] / narrow["winner_us"], abs=1e-3)

    assert "no speed is given up" in cli("export", "rows.py:rows", "--max-configs", 2).stdout
    assert "winner_us" not in project.read_text()


def test_max_configs_without_the_card_writes_nothing(cli, tmp_path):
    file = template_file(tmp_path)
    Store(tmp_path / "store").add(*(run(result(n, gpu="Rare", config={"BLOCK": n}), file=file) for n in (8, 16)))
    assert "there is no Rare here" in cli("export", "scale", "--max-configs", 1, code=2).stderr
    assert "above 0" in cli("export", "scale", "--max-configs", 0, code=2).stderr
    assert not list(tmp_path.glob("configs/*/*"))


def test_verify_passes_a_fresh_export_and_names_each_fault(cli, project, tmp_path):
    assert "no config file for cpu-interpreter" in cli("verify", "--gpu", "cpu", code=2).stderr
    cli("export", "rows.py:rows")
    results = json.loads(cli("verify", "rows.py:rows", "--gpu", "cpu", "--json").stdout)["results"]
    assert [(each["verdict"], each["file"]) for each in results] == [("ok", str(project))] * 2
    assert all(each["latency_us"] == each["default_us"] > 0 for each in results)

    file = json.loads(project.read_text())
    faulty = [
        ({"M": 8, "N": 40}, WIDE | {"MODE": "wrong"}),
        ({"M": 8, "N": 65}, WIDE),
        ({"M": 8, "N": 50}, {"BLOCK": 64}),
    ]
    file["entries"] += [{"dtype": "float32", "shape": shape, "config": config} for shape, config in faulty]
    project.write_text(json.dumps(file | {"source": "other"}))
    results = json.loads(cli("verify", "--gpu", "cpu", "--json", code=1).stdout)["results"]
    assert [each["verdict"] for each in results] == ["stale", "stale", "wrong", "unmeasurable", "invalid"]

    project.write_text(json.dumps(file | {"gpu": "NVIDIA A100", "arch": "sm_80"}))
    assert "would never read it" in cli("verify", project, "--gpu", "cpu", code=2).stderr


def test_verify_can_fail_when_the_winner_and_the_default_both_slow_down(cli, project, tmp_path):
    cli("export")
    (tmp_path / "upgraded").touch()
    done = cli("verify", "--gpu", "cpu", "--fail-on-regression", "--json", code=1)
    for entry in json.loads(done.stdout)["results"]:
        assert (entry["verdict"], entry["regressed"], entry["scaled_by"]) == ("regressed", True, "the probes")
        assert entry["latency_us"] == entry["default_us"] > 5 * entry["expected_us"]
        assert entry["baseline_name"] == "one product"
    assert "2 of 2 entries fail: 2 regressed" in done.stderr
    assert "is a percentage" in cli("verify", "--tolerance", "much", code=2).stderr


def test_a_python_module_needs_nothing_and_never_overwrites_other_code(cli, python, project, tmp_path):
    module = tmp_path / "tuned.py"
    module.write_text("precious = 1\n")
    export = ["export", "rows.py:rows", "--format", "python", "-o", module]
    assert "left alone" in cli(*export, code=2).stderr
    cli(*export, "--replace")
    assert (tmp_path / "tuned.py.bak").read_text() == "precious = 1\n"

    module.write_text(module.read_text().replace("{'M': 8, 'N': 64}", "{'M': 9, 'N': 60}"))
    assert "3 entries for cpu-interpreter (1 kept" in cli(*export).stdout
    code = "import tuned; print(*(tuned.config_for('cpu-interpreter', 'float32', M=8, N=n) for n in (17, 65)))"
    assert python("-S", "-c", code).stdout == f"{WIDE} None\n"
