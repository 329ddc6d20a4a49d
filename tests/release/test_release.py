"""What the first release wrote must go on working.

`v1/` is a project in which commit b514dbf ran `search`, `export`, `capture` and `show` on the interpreter, with
Python 3.11, torch 2.14, Triton 3.8 and MLflow 3.18. Never write these files again with a later version. They are as
the release left them, except that the database is compressed and each capture's `path` keeps only its first entry.
"""

import json
import lzma
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import triton

V1 = Path(__file__).parent / "v1"
COMPILED = Path(__file__).parents[1] / "capture/programs/compiled.py"
WINNERS = {100: {"BLOCK": 64}, 300: {"BLOCK": 256}}

same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a capture holds Python 3.11's bytecode")


@pytest.fixture(autouse=True)
def _project(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "store/mlflow.db").write_bytes(lzma.decompress((V1 / "store/mlflow.db.xz").read_bytes()))


def results(text):
    return sorted(json.loads(text)["results"], key=lambda result: (result["kernel"], str(result["shape"])))


def test_the_config_file_applies_with_no_warning(python):
    call = "import torch, scaling; print([scaling.scale.config_for(torch.ones(n)) for n in (100, 300)])"
    done = python("-W", "error", "-c", call, TUNER_CONFIG_DIR="exported", TRITON_INTERPRET="1")
    assert (done.stdout.strip(), done.stderr) == (str(list(WINNERS.values())), "")


def test_the_config_file_verifies(cli):
    done = cli("verify", "scaling.py:scale", "--gpu", "cpu", "--json", TUNER_CONFIG_DIR="exported")
    assert [(result["status"], result["config"]) for result in results(done.stdout)] == [
        ("ok", config) for config in WINNERS.values()
    ]
    assert "warning" not in done.stderr


def test_the_store_shows_every_value_that_it_showed(cli):
    done = cli("show", "--json")
    for then, now in zip(results((V1 / "show.json").read_text()), results(done.stdout), strict=True):
        del then["target"]  # the project has moved
        assert {key: now[key] for key in then} == then
    assert done.stderr == ""


def test_the_store_exports_into_the_files_that_it_exported(cli, tmp_path):
    done = cli("export", "scaling.py:scale", "-o", "exported")
    then, now = (json.loads((root / "exported/scale/cpu-interpreter.json").read_text()) for root in (V1, tmp_path))
    assert now["entries"] == then["entries"]
    assert "warning" not in done.stderr

    done = cli("export", "scaling.py:scale", "--format", "python", "-o", ".")
    for root in (V1, tmp_path):
        config_for = runpy.run_path(str(root / "scale_configs.py"))["config_for"]
        assert {n: config_for("cpu-interpreter", "float32", N=n) for n in WINNERS} == WINNERS
    assert "warning" not in done.stderr


@pytest.mark.skipif(not triton.__version__.startswith("3.8.0"), reason="trials count only for their own Triton")
def test_a_search_of_the_study_resumes_from_the_journal(cli):
    done = cli("search", "study.toml", "--gpu", "cpu", "--exhaustive", "--json")
    for then, now in zip(results((V1 / "search.json").read_text()), results(done.stdout), strict=True):
        assert then.keys() <= now.keys()
        assert (now["status"], now["shape"], now["trials"], now["reused"]) == (
            "ok",
            then["shape"],
            *[then["trials"]] * 2,
        )


def test_the_landscape_replays(cli):
    replayed = results(cli("replay", "scale.csv.gz", "--trials", "3", "--json").stdout)
    assert [(result["config"], result["share"]) for result in replayed] == [(c, 1.0) for c in WINNERS.values()]


def test_the_pins_apply_with_no_warning(cli):
    done = cli("run", "--", sys.executable, "program.py", TRITON_INTERPRET="1")
    summary, unused = done.stderr.splitlines()
    assert (done.stdout, summary) == ("128 128\n", "tuner: 2 pins hit, by 2 launches; 0 launches missed.")
    assert unused.startswith("  never used: 3 pins of triton_")  # those of the other capture


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="another torch generates other kernels")
def test_the_pins_of_inductors_kernels_apply(cli, tmp_path):
    variables = {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    assert (
        "3 pins hit, by 3 launches; 0 launches missed" in cli("run", "--", sys.executable, COMPILED, **variables).stderr
    )


@same_python
def test_the_triton_capture_is_searched_again_and_its_new_pins_apply(cli, tmp_path):
    shutil.rmtree(tmp_path / "store/pins")
    found = results(cli("search", "triton.capture", "--gpu", "cpu", "--trials", "5", "--json").stdout)
    assert [(result["kernel"], result["status"]) for result in found] == [("negate", "ok"), ("shift", "ok")]
    assert "2 pins hit" in cli("run", "--", sys.executable, "program.py", TRITON_INTERPRET="1").stderr


def test_a_launch_whose_id_gains_a_hash_of_its_globals_is_still_one_launch(cli, tmp_path):
    def shapes(*words):
        found = json.loads(cli(*words, "--json").stdout)["results"]
        return [each["shape"]["id"] for each in found if each["kernel"] == "shift"]

    cli("capture", "-o", "new.capture", "--", sys.executable, "program.py", TRITON_INTERPRET="1")
    cli("export", "new.capture:shift", "-o", "pins")
    old = shutil.copy(pins := next((tmp_path / "pins").glob("*/*.json")), tmp_path / "old.json")
    (id,) = shapes("search", "new.capture:shift", "--gpu", "cpu", "--trials", "2")
    cli("export", "new.capture:shift", "-o", "pins")
    assert "-" in id and [entry["shape"]["id"] for entry in json.loads(pins.read_text())["entries"]] == [id]
    assert shapes("show") == shapes("compare", old, pins) == [id]

    stored = json.loads(old.read_text())
    stored["entries"].append(stored["entries"][0] | {"shape": {"size": "7", "n": 7, "id": "elsewhere"}})
    pins.write_text(json.dumps(stored))
    shutil.rmtree(tmp_path / "store/pins")
    done = cli("verify", "new.capture:shift", "--gpu", "cpu", "--json", TUNER_CONFIG_DIR="pins")
    assert [(result["shape"]["id"], result["config"]["BLOCK"]) for result in results(done.stdout)] == [(id, 128)]
    assert "1 of its pins are not verified" in done.stderr
    pins.write_text(json.dumps(stored | {"source": "0" * 16, "entries": stored["entries"][1:]}))
    assert "1 stale" in cli("verify", "new.capture:shift", "--gpu", "cpu", code=1, TUNER_CONFIG_DIR="pins").stderr
    assert "name that, as in train.capture" in cli("search", pins, "--gpu", "cpu", code=2).stderr


@same_python
def test_the_inductor_capture_passes_the_gate(cli):
    checked = results(cli("check", "inductor.capture", "--gpu", "cpu", "--json").stdout)
    assert [(r["kernel"].split("_")[1], r["status"]) for r in checked] == [("per", "ok"), ("poi", "ok"), ("red", "ok")]


def test_the_pickled_study_goes_on_with_our_sampler():
    from tuner.search.sampler.optuna_sampler import SurrogateSampler

    def objective(trial):
        return (
            (trial.suggest_int("x", -20, 20) - 3) ** 2 + 5 * (trial.suggest_categorical("kind", ["a", "b"]) == "b") + 1
        )

    study = pickle.loads((V1 / "study.pickle").read_bytes())
    study.optimize(objective, n_trials=6)
    assert isinstance(study.sampler, SurrogateSampler)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == len(study.trials) == 18
    assert study.best_params == {"x": 3, "kind": "a"}
