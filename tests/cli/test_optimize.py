"""`tuner optimize` on the interpreter."""

import json
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tuner.api.observer import Observer
from tuner.api.optimize import _name_of, optimize
from tuner.api.report import write_report
from tuner.api.tune import SearchOptions
from tuner.capture.pin.files import store_folder
from tuner.capture.session import Session
from tuner.core.errors import TunerError

from ..tracking.samples import blank_database

STEPS = Path(__file__).parents[1] / "capture/programs/steps.py"
TRIALS = 14  # enough to time several large blocks, since a busy machine can make any one trial look slow
OPTIONS = SearchOptions(gpu="cpu", trials=TRIALS)


def test_an_endless_program_is_tuned_proved_recorded_and_pinned(cli, tmp_path):
    (store := tmp_path / "store").mkdir()
    (store / "mlflow.db").write_bytes(blank_database())
    program = [sys.executable, STEPS, "endless", "--token=secret"]
    flags = ["--gpu", "cpu", "--trials", TRIALS, "--for", "2s", "--summary", "out/s.json"]
    done = cli("optimize", *flags, "--", *program)
    assert "runs the program more than once" in done.stderr.splitlines()[0]
    summary = json.loads((tmp_path / "out/s.json").read_text())
    (pin,) = summary["proof"]["pins"]
    assert (summary["format"], summary["status"], pin["kernel"], pin["outcome"]) == (1, "faster", "scale", "proven")
    assert pin["config"]["BLOCK"] > pin["authors"]["BLOCK"] == 32
    metrics = summary["metrics"]
    assert 0 < metrics["gpu_saved_low"] < metrics["gpu_saved"] < metrics["gpu_saved_high"] <= 1
    assert "Next: TRITON_INTERPRET=1 tuner run -- " in done.stderr
    assert all(finding in done.stderr for finding in summary["findings"])

    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("tuner").experiment_id], "tags.program = 'steps.py'")
    assert run.data.metrics == pytest.approx(metrics) and "secret" not in str(run.data.tags)
    page = Path(write_report(None, None, tmp_path)["path"]).read_text()
    assert summary["findings"][0] in page
    assert "1 pin hit, by 3 launches" in cli("run", "--", *program[:2], 3, TRITON_INTERPRET="1").stderr


def test_the_verdict_names_exported_pins_that_hide_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "mine"))
    program = [sys.executable, str(STEPS), "3"]
    assert "TUNER_CONFIG_DIR" not in str(optimize(program, OPTIONS, None, None, Observer()).findings)
    shutil.copytree(store_folder(), tmp_path / "mine")
    verdict = optimize(program, replace(OPTIONS, trials=1, bitwise=True), None, None, Observer())
    assert "$TUNER_CONFIG_DIR has other pins for 1 of the kernels, such as scale" in str(verdict.findings)


def test_a_search_that_fails_gives_a_summary_and_takes_the_older_verdict_out_of_the_report(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise TunerError("the card was lost")

    (folder := tmp_path / "p.capture").mkdir()
    (folder / "verdict.json").write_text("{}")
    monkeypatch.setattr("tuner.api.optimize._capture_folder", lambda command: folder)
    monkeypatch.setattr("tuner.api.optimize._Optimization._capture", lambda run: None)
    monkeypatch.setattr("tuner.api.optimize.has_work", lambda capture, arch: True)
    monkeypatch.setattr("tuner.api.optimize.tune", fail)
    optimize(["true"], OPTIONS, None, tmp_path / "s.json", Observer())
    summary = json.loads((tmp_path / "s.json").read_text())
    assert (summary["status"], summary["exit_code"], list(folder.iterdir())) == ("failed", 2, [])
    assert summary["findings"] == ["The search failed: the card was lost"]


@pytest.mark.parametrize(("bitwise", "block"), [(True, "64"), (False, "32")])
def test_only_a_bitwise_search_captures_the_config_that_the_authors_autotuner_chooses(
    capfd, monkeypatch, bitwise, block
):
    monkeypatch.setattr("tuner.api.optimize.has_work", lambda capture, arch: False)
    optimize(
        [sys.executable, str(STEPS.with_name("chooser.py"))], replace(OPTIONS, bitwise=bitwise), None, None, Observer()
    )
    assert capfd.readouterr().out.split() == [block]


def test_an_autotuner_whose_configs_write_other_partial_sums_is_left_to_choose():
    verdict = optimize([sys.executable, str(STEPS.with_name("partial_sums.py"))], OPTIONS, None, None, Observer())
    assert (verdict.status, verdict.autotuners_pinned, list(store_folder().glob("*"))) == ("nothing_to_win", 0, [])
    assert "give other results than the one that was captured, so it is left as it was" in str(verdict.findings)


def test_the_verdict_says_that_a_pins_shape_did_not_come_again(tmp_path):
    (program := tmp_path / "steps.py").write_text(STEPS.read_text().replace("500 if", "int(sys.argv[2]) if"))
    script = 'test -e "$1.ran" && n=600; touch "$1.ran"; "$0" "$1" 2 "${n:-500}"'
    verdict = optimize(["sh", "-c", script, sys.executable, str(program)], OPTIONS, None, None, Observer())
    assert "1 of the pins were not launched when the program ran again, such as scale" in str(verdict.findings)


def test_a_live_display_whose_terminal_has_closed_lets_the_interrupt_through(python):
    lines = [
        "import os; from tuner.cli.render.console import live_display",
        "ours, theirs = os.openpty(); os.dup2(theirs, 2)",
        "try:",
        "    with live_display() as redraw: redraw('text'); os.close(ours); raise KeyboardInterrupt",
        "except KeyboardInterrupt: print('interrupted')",
    ]
    assert python("-c", "\n".join(lines), TERM="xterm").stdout == "interrupted\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_the_search_gives_a_summary(tmp_path, monkeypatch, number):
    monkeypatch.setattr("tuner.api.optimize._Optimization._capture", lambda run: None)
    monkeypatch.setattr("tuner.api.optimize.has_work", lambda capture, arch: True)
    monkeypatch.setattr("tuner.api.optimize.tune", lambda *args, **kwargs: signal.raise_signal(number))
    before = signal.signal(number, signal.SIG_DFL)
    optimize(["true"], OPTIONS, None, tmp_path / "s.json", Observer())
    assert signal.signal(number, before) is signal.SIG_DFL
    summary = json.loads((tmp_path / "s.json").read_text())
    assert (summary["status"], summary["exit_code"]) == ("interrupted", 128 + number)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("raise ValueError", 1),
        ("pass", 0),
        ("sys.excepthook(OSError, OSError(), None)", 0),
        ("if not os.fork(): raise ValueError", 0),
    ],
)
def test_a_program_that_has_crashed_fails_although_a_thread_keeps_it_alive_until_it_is_interrupted(ending, code):
    with Session(0.5, pins={"folders": []}) as session:
        lines = [
            "import os, pathlib, sys, threading, time, tuner.capture.interrupt as interrupt",
            "threading.Thread(target=time.sleep, args=[60]).start()",
            f"interrupt.note_launch(pathlib.Path({str(session.folder)!r}))",
        ]
        assert session.run([sys.executable, "-c", "\n".join([*lines, ending])]) == code


def test_a_hangup_under_nohup_does_not_end_the_command():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        verdict = optimize(["sh", "-c", "sleep 0.2; kill -HUP $PPID; sleep 0.1"], OPTIONS, None, None, Observer())
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (verdict.status, verdict.exit_code) == ("nothing_to_win", 0)


def test_no_argument_becomes_the_programs_name():
    assert _name_of(["sh", "-c", "python login.py --token=secret && python train.py"]) == "sh"
    assert _name_of(["python", "-m", "serve", "--config=secret.py"]) == "serve"
    assert _name_of(["torchrun", "--standalone", str(STEPS), "3"]) == "steps.py"


@pytest.mark.parametrize(
    ("code", "status", "exit_code", "words"),
    [
        ("pass", "nothing_to_win", 0, "launched no Triton kernel"),
        ("raise SystemExit(7)", "failed", 7, "failed with exit code 7"),
        ("import os, time; time.sleep(0.5); os.kill(os.getppid(), 15); time.sleep(60)", "interrupted", 143, "resumes"),
    ],
)
def test_a_program_that_gives_nothing_to_search_runs_once(tmp_path, code, status, exit_code, words):
    runs = tmp_path / "runs"
    command = [sys.executable, "-c", f"print(file=open({str(runs)!r}, 'a'), flush=True); {code}"]
    verdict = optimize(command, OPTIONS, None, tmp_path / "s.json", Observer())
    assert (verdict.status, verdict.exit_code, runs.read_text()) == (status, exit_code, "\n")
    assert words in " ".join(json.loads((tmp_path / "s.json").read_text())["findings"])


@pytest.mark.parametrize(
    ("options", "duration", "summary", "words"),
    [
        (OPTIONS, "soon", None, "cannot read the time"),
        (SearchOptions(gpu="cpu", time="0s"), None, None, "more than 0"),
        (SearchOptions(gpu="no such card"), None, None, "--gpu"),
        (SearchOptions(gpu="cpu", objective="energy"), None, None, "needs a card"),
        (OPTIONS, None, ".", "must be a file"),
        (OPTIONS, None, "train.py", "left alone"),
        (OPTIONS, None, "train.py/s.json", "must be a file"),
    ],
)
def test_bad_options_are_refused_before_the_program_runs(tmp_path, options, duration, summary, words):
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(TunerError, match=words):
        optimize(["touch", str(tmp_path / "ran")], options, duration, summary and tmp_path / summary, Observer())
    assert not (tmp_path / "ran").exists() and (tmp_path / "train.py").read_text() == "mine"


def test_the_clock_starts_at_the_first_launch_and_a_stubborn_worker_is_ended(tmp_path, monkeypatch):
    graces = {signal.SIGINT: 0.3, signal.SIGTERM: 0.3, signal.SIGKILL: 5}
    monkeypatch.setattr("tuner.capture.interrupt._GRACE_S", graces)
    with Session(0.1, pins={"folders": []}) as session:
        worker = (
            f"trap '' INT TERM; echo $$ > {tmp_path}/pid; sleep 0.5; touch {session.folder}/launched; exec sleep 60"
        )
        began = time.monotonic()
        assert session.run(["sh", "-c", 'setsid sh -c "$0" & wait', worker]) == 0
    assert time.monotonic() - began > 0.6
    status = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/status")
    assert not status.exists() or "zombie" in status.read_text()
