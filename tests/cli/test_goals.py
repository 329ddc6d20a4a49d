"""A goal from the search to the call, on the interpreter."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import tuner
from tuner.api.verify import verify_configs
from tuner.bench.workers.client import ForkServer
from tuner.core.goal import Goal
from tuner.core.gpu import INTERPRETER
from tuner.formats.config_file import ConfigFile, Entry, write_config_file

from ..templates.summed import summed
from ..tracking.samples import H100, blank_database

SUMMED = f"{Path(__file__).parents[1]}/templates/summed.py:summed"


@pytest.fixture(autouse=True)
def _store(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/mlflow.db").write_bytes(blank_database())
    yield
    ForkServer.keep_idle = False
    ForkServer.close_idle()


def test_bitwise_from_a_study_to_the_call(tmp_path, monkeypatch):
    (study := tmp_path / "study.toml").write_text(f"bitwise = true\n[[kernels]]\ntarget = {json.dumps(SUMMED)}")
    with pytest.raises(tuner.TunerError, match="--objective energy needs a card"):
        tuner.tune(study, gpu="cpu", objective="energy")
    with pytest.warns(UserWarning, match="--timing warm has no effect on the interpreter"):
        results = tuner.tune(study, gpu="cpu", exhaustive=True, timing="warm")
    [found] = results
    assert (found.bitwise, found.config["CHUNK"], found.trials, found.timing) == (True, 8, 4, "interpreter")
    assert [each.config["CHUNK"] for each in found.rejected if "--bitwise" in each.reason] == [32, 32]
    assert repr(results).splitlines()[0].endswith(", bitwise")

    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "configs"))
    [path], [module] = results.export(), results.export(format="python")
    assert runpy.run_path(str(module))["EXACT"] == ["M", "N"]
    data = json.loads(path.read_text())
    data["entries"][0]["config"] = other = {"CHUNK": 32, "ROWS": 2}
    path.write_text(json.dumps(data))
    [(_, verified)] = verify_configs(SUMMED, "cpu")
    assert (verified.verdict, verified.result.bitwise) == ("wrong", True)
    monkeypatch.chdir(Path(SUMMED).parent)  # where the file's template is looked for
    [checked] = tuner.check(path, gpu="cpu", shapes=[{"M": 6, "N": 100}])
    [of_calls] = tuner.check(SUMMED, gpu="cpu")
    assert {(each.status, each.bitwise) for each in (checked, of_calls)} == {("failed", True)}
    chosen = [summed.choose({"M": 6, "N": N}, torch.float32, INTERPRETER) for N in (100, 101)]
    assert chosen == [other, {"CHUNK": 8, "ROWS": 1}]


def test_the_check_of_a_bitwise_study_holds_an_ordinary_file_to_the_bits_of_the_default(tmp_path, monkeypatch):
    entries = [Entry("float32", {"M": 6, "N": 100}, {"CHUNK": 32, "ROWS": 2})]
    file = ConfigFile("summed", INTERPRETER.name, entries, source=summed.template.source)
    write_config_file(tmp_path / "configs/summed/cpu-interpreter.json", file)
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "configs"))
    (study := tmp_path / "study.toml").write_text(f"bitwise = true\n[[kernels]]\ntarget = {json.dumps(SUMMED)}")
    [ordinary], [held] = tuner.check(SUMMED, gpu="cpu"), tuner.check(study, gpu="cpu")
    assert (ordinary.status, ordinary.bitwise, ordinary.config) == ("ok", False, entries[0].config)
    assert (held.status, held.bitwise) == ("failed", True) and "--bitwise" in held.rejected[0].reason


def test_a_file_that_was_tuned_for_energy_can_be_checked_with_no_card(tmp_path):
    entries = [Entry("float32", {"M": 6, "N": 100}, {"CHUNK": 32, "ROWS": 2})]
    file = ConfigFile("summed", H100, entries, template="summed:summed", notes=Goal("sustained", "energy").keys)
    shutil.copy(SUMMED.rpartition(":")[0], tmp_path)
    write_config_file(path := tmp_path / "configs/summed/card.json", file)
    assert tuner.check(path, gpu="cpu").ok


@pytest.mark.parametrize("command", ["search", "export"])
def test_flags_that_contradict_each_other(cli, command):
    done = cli(command, "matmul", "--timing", "warm", "--objective", "energy", "--bitwise", code=2)
    assert "--objective energy needs --timing sustained, not warm" in done.stderr
