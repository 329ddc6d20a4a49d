"""`tuner capture`, `search` and `run`, as a user types them."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tuner.api.capture import capture_program, run_pinned
from tuner.capture.record.assembly import scratch_folder
from tuner.capture.session import Session
from tuner.cli.main import app
from tuner.core.errors import TunerError
from tuner.workload.targets import read_plan

TRAIN = Path(__file__).parent / "programs/train.py"
INTERPRET = {"TRITON_INTERPRET": "1"}
PINNED_FROM_INSIDE = """
import runpy, sys, tuner
tuner.pin("exported")
sys.argv = [sys.argv[1], "4", "0", "fork"]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    assert not {"optuna", "mlflow", "scipy", "typer"} & sys.modules.keys()
"""


def test_capture_search_and_run(cli, python, tmp_path):
    name = "my run's.capture"
    done = cli("capture", "-o", name, "--", sys.executable, TRAIN, 2, 7, "fork", "spawn", code=7, **INTERPRET)
    assert json.loads(done.stdout) == {"benchmarks": 2, "BLOCK": 128}
    rows = [line.split() for line in done.stderr.splitlines() if "float32" in line]
    expected = [(count, kernel) for count in "23" for kernel in ("double", "row_sums")]
    assert sorted((row[3], row[4]) for row in rows) == expected  # each child launched the other shape once
    # Exported pins are found by these, on every Python, torch and Triton.
    assert {"id=e1e7b53a8b", "id=3100154b90"} < {row[-1] for row in rows}
    shares = [float(row[0].rstrip("%")) for row in rows]
    assert shares == sorted(shares, reverse=True)

    (tmp_path / name / "row_sums.toml").write_text("[values]\nnum_warps = [4]\nBLOCK = [64, 128, 256]\n")
    done = cli("search", name, "--gpu", "cpu", "--trials", 9, "--json")
    results = json.loads(done.stdout)["results"]
    assert [result["status"] for result in results] == ["ok"] * 4
    for result in results:
        wrong = {(each["config"]["BLOCK"], each["status"]) for each in result["rejected"]}
        assert wrong == ({(64, "wrong")} if result["kernel"] == "row_sums" else set())
    assert "Next: tuner run" in done.stderr

    done = cli("run", sys.executable, TRAIN, 2, 5, code=5, **INTERPRET)
    (winner,) = [r["config"] for r in results if r["kernel"] == "row_sums" and r["shape"]["size"] == "2x100"]
    assert json.loads(done.stdout) == {"benchmarks": 0, "BLOCK": winner["BLOCK"]}
    assert done.stderr.startswith("tuner: 2 pins hit, by 6 launches; 0 launches missed.\n  never used: 2 pins of ")

    assert CliRunner().invoke(app, ["export", str(tmp_path / name), "-o", str(tmp_path / "exported")]).exit_code == 0
    done = python("-c", PINNED_FROM_INSIDE, TRAIN, TUNER_STORE=str(tmp_path / "empty"), **INTERPRET)
    assert json.loads(done.stdout)["benchmarks"] == 0
    assert "2 pins hit, by 2 launches; 6 launches missed" in done.stderr
    assert "missed: row_sums, 3 launches: shapes that were not tuned" in done.stderr

    def plan(target, *shapes):
        return read_plan(str(tmp_path / target), "cpu", shapes, None, []).jobs

    (job,) = plan(f"{name}:double", "size=3x100")
    assert [request.shape["size"] for request in job.requests] == ["3x100"]
    with pytest.raises(TunerError, match="has no launch at n=5"):
        plan(name, "n=5")
    with pytest.raises(TunerError, match="did you mean double"):
        plan(f"{name}:duble")
    (tmp_path / name / "rowsums.toml").touch()
    with pytest.raises(TunerError, match="is the space of no captured kernel; did you mean row_sums"):
        plan(name)
    (tmp_path / name / "capture.json").write_text('{"format": 1, "kernels": [{}]}')
    with pytest.raises(TunerError, match="is damaged"):
        plan(name)


def test_a_program_keeps_its_own_sitecustomize_streams_and_old_capture(cli, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    (tmp_path / "old.capture").mkdir()
    (tmp_path / "old.capture/capture.json").write_text("old")
    code = "import sitecustomize, sys; print(sitecustomize.MARK, 'tuner' in sys.modules, sys.argv[1:])"
    done = cli("capture", "-o", "old.capture", sys.executable, "-c", code, "-o", "$x y", PYTHONPATH="site")
    assert done.stdout == "theirs False ['-o', '$x y']\n"
    assert "launched no Triton kernel" in done.stderr
    assert (tmp_path / "old.capture/capture.json").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"site", "old.capture"}


def test_a_signal_reaches_the_program():
    program = [sys.executable, "-c", "import time; print(flush=True); time.sleep(60)"]
    with subprocess.Popen([sys.executable, "-m", "tuner", "run", "--", *program], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        os.kill(command.pid, signal.SIGTERM)
        assert command.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["capture", "-o", "train", "true"], "must end in .capture"),
        (["capture", "-o", "mine.capture", "true"], "exists and is not a capture"),
        (["capture", "-o", "a.capture", "--max-size", "lots", "true"], "such as 500MB"),
        (["capture", "-o", "a.capture", "no-such-program"], "cannot run 'no-such-program'"),
        (["run", "train.py"], "try: python train.py"),
        (["run", "python train.py"], "as separate words"),
        (["check", "lost.capture", "--gpu", "cpu"], "there is no capture "),
    ],
)
def test_bad_usage_names_its_cause(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.capture").write_text("notes")
    with pytest.raises(TunerError, match=message):
        CliRunner().invoke(app, words, catch_exceptions=False)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.capture"]


def test_with_no_stderr_the_report_stays_out_of_the_program_s_output(capfd, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    exit_code, report = run_pinned(["echo", "mine"])
    report.print()
    assert (exit_code, capfd.readouterr().out) == (0, "mine\n")


@pytest.mark.parametrize("words", [["run"], ["capture", "-o", "a.capture"]])
def test_the_exit_code_outlives_a_broken_stderr(words, tmp_path):
    unread, pipe = os.pipe()
    os.close(unread)
    done = subprocess.run([sys.executable, "-m", "tuner", *words, "sh", "-c", "exit 7"], stderr=pipe, cwd=tmp_path)
    os.close(pipe)
    assert done.returncode == 7


def test_a_capture_that_the_disk_or_the_budget_emptied_does_not_replace_a_good_one(bench, monkeypatch):
    def run_in_process(session, command, scratch):
        with bench.hooked(session.folder, **json.loads((session.folder / "session.json").read_text())):
            runpy.run_path(str(TRAIN))["step"](2)
        return 0

    def contents():
        return {path: path.read_bytes() for path in bench.folder.parent.rglob("*") if path.is_file()}

    monkeypatch.setattr(Session, "run", run_in_process)
    assert capture_program(["train"], bench.folder, 2**20, 16).written
    good = contents()
    assert not capture_program(["train"], bench.folder, 1, 16).written
    for room in (0, 2):  # for nothing, and for the first kernel alone
        free = chain(repeat(2**40, room), repeat(0))
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=next(free)))
        with pytest.raises(TunerError, match=r"the disk has no room .* the older capture .* was kept"):
            capture_program(["train"], bench.folder, 2**20, 16)
    assert contents() == good


FAMILY = """
import os, subprocess, time
orphan = subprocess.run("sleep 60 > /dev/null & echo $!", shell=True, stdout=subprocess.PIPE, text=True).stdout.strip()
apart = subprocess.Popen(["sleep", "60"], env={"PATH": os.environ["PATH"]}, start_new_session=True)
print(os.getpid(), orphan, apart.pid, flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("words", [["run"], ["capture", "-o", "a.capture"]])
def test_a_killed_command_leaves_no_process_and_no_folder(words, tmp_path):
    def is_running(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        return False

    line, env = [sys.executable, "-m", "tuner", *words, sys.executable, "-c", FAMILY], os.environ | {"TMPDIR": tmp_path}
    with subprocess.Popen(line, stdout=subprocess.PIPE, cwd=tmp_path, env=env) as command:
        pids = [*map(int, command.stdout.readline().split())]
        assert [*map(is_running, pids)] == [True] * 3
        command.kill()
    for _ in range(3000):
        if not (left := [*filter(is_running, pids), *tmp_path.iterdir()]):
            break
        time.sleep(0.01)
    assert left == []


def test_a_folder_that_a_crash_left_is_removed_and_one_in_use_is_not(tmp_path):
    stale = tmp_path / ".a.capture.0123.partial"
    stale.mkdir()
    (stale / "in-use").touch()
    with scratch_folder(tmp_path / "a.capture") as in_use:
        assert capture_program(["true"], tmp_path / "a.capture", 1, 1).exit_code == 0
        assert list(tmp_path.iterdir()) == [in_use]
