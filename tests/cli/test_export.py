import json
from dataclasses import replace
from pathlib import Path

from tuner.core.measurement import Measurement, Trial
from tuner.formats.config_file import read_config_file
from tuner.formats.landscape import read_landscape
from tuner.search.journal import Journal

from ..tracking.samples import H100, ORIGIN, Store, failure, result, run, template_file


def test_each_gpu_gets_a_file_beside_the_template(cli, tmp_path):
    file = template_file(tmp_path / "project")
    Store(tmp_path / "store").add(run(file=file), run(result(gpu="cpu-interpreter"), file=file))
    done = cli("export", "project/mine.py:scale", "--json")
    paths = [Path(written["path"]) for written in json.loads(done.stdout)["files"]]
    folder = tmp_path / "project/configs/scale"
    assert paths == [folder / "NVIDIA_H100_80GB_HBM3.json", folder / "cpu-interpreter.json"]
    assert read_config_file(paths[0]).entries[0].config == {"BLOCK": 64}
    assert str(tmp_path) not in paths[0].read_text() and "TUNER_CONFIG_DIR" not in done.stderr

    paths[0].write_text("{")
    assert paths[0].name in cli("export", "scale", code=2).stderr
    assert ".bak" in cli("export", "scale", "--replace", "--gpu", "h100").stderr


def test_a_built_in_goes_to_the_working_folder_and_no_winner_exits_1(cli, tmp_path):
    Store(tmp_path / "store").add(run(result(kernel="matmul"), template="tuner.kernels.matmul:matmul"), run(failure()))
    assert f"TUNER_CONFIG_DIR={tmp_path}/configs" in cli("export", "matmul").stderr
    assert "no winner" in cli("export", "scale", code=1).stderr
    assert [read_config_file(path).gpu for path in tmp_path.glob("configs/*/*")] == [H100]


def test_a_landscape_holds_the_trials_of_the_latest_source(cli, tmp_path):
    journal = Journal(tmp_path / "store")
    trials = [Trial(result().task, {"BLOCK": n}, Measurement("ok", latency_us=float(n))) for n in (1, 2, 3, 4)]
    origins = [replace(ORIGIN, source="old"), ORIGIN, ORIGIN, replace(ORIGIN, template="other:scale")]
    for origin, trial in zip(origins, trials, strict=True):
        journal.add(origin, trial, {})
    cli("export", "mine:scale", "--format", "landscape", "-o", "out")
    cli("export", "other:scale", "--format", "landscape", "-o", "other.csv")
    assert read_landscape(tmp_path / "out/scale.csv.gz") == trials[1:3]
    assert read_landscape(tmp_path / "other.csv") == trials[3:]


def test_with_no_name_it_exports_each_kernel_of_the_last_search(cli, tmp_path):
    earlier = run(result(kernel="other"), template="mine:other")
    last = [run(result(kernel=name), template=f"mine:{name}") for name in ("scale", "shift")]
    Store(tmp_path / "store").add(earlier, *(replace(each, search_id="last") for each in last))
    files = json.loads(cli("export", "--json").stdout)["files"]
    assert [(file["kernel"], Path(file["path"]).parent.name) for file in files] == [("scale",) * 2, ("shift",) * 2]
    assert "only one kernel" in cli("export", "--format", "python", "-o", "all.py", code=2).stderr

    Path(files[0]["path"]).write_text("{")
    done = cli("export", code=2)
    assert "not valid JSON" in done.stderr and files[1]["path"] in done.stdout
