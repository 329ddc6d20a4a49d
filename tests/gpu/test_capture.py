"""Capturing and pinning on a card: the launch timer, loaded binaries, and Inductor's own launchers."""

import json
import sys
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards
from tuner.formats.capture import read_capture

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
PROGRAMS = Path(__file__).parents[1] / "capture/programs"


@pytest.mark.parametrize(("program", "pins"), [(["train.py", 2, 0], 2), (["compiled.py"], 3)])
def test_a_program_is_captured_tuned_and_pinned(program, pins, cli, tmp_path):
    command = [sys.executable, PROGRAMS / program[0], *program[1:]]
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    cli("capture", "-o", "a.capture", "--", *command, **caches)
    launches = [launch for kernel in read_capture(tmp_path / "a.capture").kernels for launch in kernel.launches]
    assert [launch.reason for launch in launches] == [None] * pins
    assert all(0 < launch.time_us < 5000 for launch in launches)
    results = json.loads(cli("search", "a.capture", "--trials", 10, "--json").stdout)["results"]
    assert all(result["latency_us"] <= result["default_us"] for result in results)
    wrong = [each["config"] for result in results for each in result["rejected"] if each["status"] == "wrong"]
    assert all(config.get("BLOCK") == 64 for config in wrong)

    # Winners of so small a kernel are mostly the defaults, which would need no compile.
    for file in tmp_path.glob("store/pins/*/*.json"):
        pinned = json.loads(file.read_text())
        pinned["entries"][0]["config"]["num_warps"] = 16
        file.write_text(json.dumps(pinned))
    report = cli("run", "--", *command, **caches).stderr
    assert f"tuner: {pins} pins hit" in report
    assert "; 0 launches missed" in report


def test_inductors_templates_are_captured_tuned_and_pinned(cli, tmp_path):
    """The program checks its own results."""
    command = [sys.executable, PROGRAMS / "templates.py"]
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    cli("capture", "-o", "a.capture", "--", *command, **caches)
    kernels = read_capture(tmp_path / "a.capture").kernels
    assert {launch.reason for kernel in kernels for launch in kernel.launches} == {None}
    assert sum(launch.count for kernel in kernels if "_tem_" in kernel.name for launch in kernel.launches) == 6
    results = json.loads(cli("search", "a.capture", "--trials", 6, "--json").stdout)["results"]
    assert {each["status"] for result in results for each in result["rejected"]} <= {"out_of_resources"}

    # Winners of so small a kernel are mostly the defaults, which would keep Inductor's grid.
    for file in tmp_path.glob("store/pins/*/*.json"):
        pinned = json.loads(file.read_text())
        for config in (entry["config"] for entry in pinned["entries"]):
            config |= dict.fromkeys(config.keys() & {"BLOCK_M", "BLOCK_N", "BLOCK_M2", "BLOCK_N2"}, 32)
        file.write_text(json.dumps(pinned))
    report = cli("run", "--", *command, **caches).stderr
    assert f"tuner: {len(results)} pins hit" in report
    assert "; 0 launches missed" in report


def test_a_pinned_program_compiles_nothing_that_the_search_has_compiled(cli, tmp_path, monkeypatch):
    """With no cache set, Inductor and the search each have their own."""
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    command = [sys.executable, PROGRAMS / "compiled.py"]
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "TRITON_HOME": str(tmp_path / "home")}
    cli("capture", "-o", "a.capture", "--", *command, **caches)
    results = json.loads(cli("search", "a.capture", "--trials", 10, "--json", **caches).stdout)["results"]
    rivals = {r["kernel"]: next(c["config"] for c in r["contenders"] if c["role"] == "rival") for r in results}
    for file in tmp_path.glob("store/pins/*/*.json"):
        pinned = json.loads(file.read_text())
        pinned["entries"][0]["config"] = rivals[pinned["kernel"]]
        file.write_text(json.dumps(pinned))
    compiled = {path.parent.name for path in tmp_path.rglob("*.cubin")}
    assert "tuner: 3 pins hit, by 3 launches; 0 launches missed" in cli("run", "--", *command, **caches).stderr
    assert {path.parent.name for path in tmp_path.rglob("*.cubin")} == compiled
