"""A search that is killed, interrupted or out of disk loses no finished trial, and leaves nothing running."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tuner.search.journal import Journal

PLAIN = f"{Path(__file__).parents[1]}/templates/plain.py:plain"
SEARCH = ["search", PLAIN, "--gpu", "cpu", "--sampler", "random", "--json"]
KILLS = int(os.environ.get("KILLS", 3))  # each costs an import of torch


def start(store, trials=100_000, **options):
    command = [sys.executable, "-m", "tuner", *SEARCH, "--trials", str(trials)]
    env = os.environ | {"SEARCH_UNDER_TEST": str(store)}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors(store):
    def environment(process):
        try:
            return (process / "environ").read_bytes()
        except OSError:
            return b""

    return [p.name for p in Path("/proc").glob("[0-9]*") if f"SEARCH_UNDER_TEST={store}".encode() in environment(p)]


def stored(store):
    return [trial for _, trial in Journal(store).read()]


def assert_resumes(cli, count):
    (result,) = json.loads(cli(*SEARCH, "--trials", count + 2).stdout)["results"]
    assert (result["status"], result["trials"], result["reused"]) == ("ok", count + 2, count)


def test_kills_and_ctrl_c(cli, tmp_path):
    store, rng, finished = tmp_path / "store", random.Random(0), []
    for how in [signal.SIGKILL] * KILLS + [signal.SIGINT]:
        process = start(store, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
        if how == signal.SIGINT or rng.random() < 0.8:  # else it dies while it starts
            wait_until(lambda count=len(finished): len(stored(store)) > count)  # noqa: B008
        time.sleep(rng.random())
        before = stored(store)
        process.send_signal(how)
        _, errors = process.communicate()
        wait_until(lambda: not survivors(store))
        assert "Traceback" not in errors
        assert before[: len(finished)] == finished
        finished = stored(store)
        assert finished[: len(before)] == before
    assert process.returncode == 130
    assert "resumes" in errors
    assert_resumes(cli, len(finished))
    assert len(json.loads(cli("show", "--json").stdout)["results"]) == 1


@pytest.mark.parametrize("module", ["typer", "optuna"])
def test_ctrl_c_during_an_import(python, tmp_path, module):
    program = f"""
import signal, sys
from tuner.__main__ import main

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(signal.SIGINT))
main()
"""
    done = python("-c", program, *SEARCH, code=130, SEARCH_UNDER_TEST=str(tmp_path))
    assert "Traceback" not in done.stderr
    wait_until(lambda: not survivors(tmp_path))


def test_a_full_disk(cli, tmp_path):
    store = tmp_path / "store"
    process = start(store, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    _, errors = process.communicate()
    assert process.returncode == 2
    assert "cannot write" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert_resumes(cli, len(stored(store)))


def test_two_searches_share_a_store(cli, tmp_path):
    processes = [start(tmp_path / "store", trials=40) for _ in range(2)]
    assert [json.loads(process.communicate()[0])["results"][0]["status"] for process in processes] == ["ok", "ok"]
    assert len(stored(tmp_path / "store")) >= 40
    assert len(json.loads(cli("show", "--json").stdout)["results"]) == 1
