"""What the benchmarks of captures share: one program run as its author has it, captured, tuned, and run pinned."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from program_run import be_program
from program_tables import print_kernels, print_steps

_ROUNDS = 5  # in which the variants take turns to be timed
_LOG_LINES = 25  # of a stage that failed


class Rival(NamedTuple):
    """One of Inductor's own autotuners."""

    name: str
    variable: str  # of the environment, which turns it on
    replay: str | None = None  # another, with which the program gives Inductor the choices of an earlier run


def main(
    script: str,
    steps: Callable,
    budget: str | int,
    rival: Rival | None = None,
    graphs: bool = False,
    targets: dict[str, float] | None = None,
) -> None:
    """`steps(on_card)` maps each name to a function that makes a step. Those with a `rival` are torch.compile's.

    `budget` is the search's time, or its trials for each shape. `graphs` times steps as CUDA graphs. `targets` has the
    gain to reach in the steps whose names end in each word.
    """
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__.splitlines()[0])
    parser.add_argument("--gpu", default="auto", help="as for tuner search; cpu runs tiny shapes on the interpreter")
    parser.add_argument("--time", dest="budget", default=budget, help="for the search")
    parser.add_argument("--trials", dest="budget", type=int, help="for each shape, in place of a time")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs, the capture's index and the store")
    parser.add_argument("--pins", type=Path, help="the store/pins that an earlier run kept, in place of a search")
    parser.add_argument("--no-rival", action="store_true", help="leave out Inductor's own autotuner")
    if rival and rival.replay:
        parser.add_argument("--replay-rival", action="store_true", help="time its known choices, without its search")
    parser.add_argument("--program", type=Path, help=argparse.SUPPRESS)  # be the program, and write results there
    parser.add_argument("--part", nargs=2, type=int, default=(0, 1), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    on_card = arguments.gpu != "cpu"
    if arguments.program:
        be_program(steps, arguments.program, arguments.part, on_card, graphs, compiled=rival is not None)
        return
    if getattr(arguments, "replay_rival", False):
        rival = Rival(f"{rival.name}-replayed", rival.replay)
    if arguments.keep and arguments.keep.exists() and any(arguments.keep.iterdir()):
        parser.error(f"{arguments.keep} is not empty, and an older store would be resumed")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    with tempfile.TemporaryDirectory() as scratch:
        trial = _Trial(script, arguments, Path(scratch), rival)
        try:
            trial.run()
        finally:
            trial.stop()
            close = print_steps(trial.scratch, [*trial.variants, "pinned"], on_card, targets or {})
    sys.exit(0 if close and trial.sound else 1)


class _Trial:
    """The processes import side by side. Each then does its next stage when told to, and answers with a line."""

    def __init__(self, script: str, arguments: argparse.Namespace, scratch: Path, rival: Rival | None) -> None:
        self._script, self._arguments, self.scratch, self._rival = script, arguments, scratch, rival
        self._on_card, self._began = arguments.gpu != "cpu", time.monotonic()
        self._kept = (arguments.keep or scratch / "kept").resolve()
        self._kept.mkdir(parents=True, exist_ok=True)
        self._runs: dict[str, list[subprocess.Popen]] = {}
        self.variants = ["before", rival.name] if rival and self._on_card and not arguments.no_rival else ["before"]
        self.sound = True

    def run(self) -> None:
        tuner, capture = [sys.executable, "-m", "tuner"], self.scratch / "program.capture"
        parts = 3 if self._rival and self._on_card else 1  # torch.compile mostly uses one core
        ahead = ["ahead"] if self._on_card and not self._rival else []
        for name in (*ahead, *self.variants):
            # With no card Triton's autotuner runs only under the hook. The store has no pins yet.
            self._start(name, [] if self._on_card else [*tuner, "run", "--"], parts)
        if not self._arguments.pins:
            self._start("captured", [*tuner, "capture", "--launches-only", "-o", str(capture), "--"], 1)
        self._start("pinned", [*tuner, "run", "--"], parts)
        self._wait("import", *self._runs)
        for name in ahead:
            self._advance("compile", name)
        self._tell(*self.variants)
        self._wait("first steps", *self.variants)
        if self._arguments.pins:
            shutil.copytree(self._arguments.pins, self._kept / "store/pins")
        else:
            self._advance("first steps", "captured")
            self._end("captured")
        if capture.exists():
            shutil.copy(capture / "capture.json", self._kept)
            self._search([*tuner, "search", str(capture), "--gpu", self._arguments.gpu])
        self._advance("first steps", "pinned")
        for name in (*self.variants, "pinned") * (_ROUNDS if self._on_card else 1):
            for run in self._runs[name]:  # alone on the card
                _send(run)
                self._check(name, "timing", run.stdout.readline() == b"ok\n")
        self._end(*self._runs)
        self._quote("pinned", "tuner:", "  missed:")
        self._note("timing")

    def stop(self) -> None:
        for run in (run for runs in self._runs.values() for run in runs if run.poll() is None):
            run.terminate()

    def _search(self, command: list[str]) -> None:
        budget = self._arguments.budget
        command += ["--trials" if isinstance(budget, int) else "--time", str(budget)]
        command += ["--json", *([] if self._on_card else ["--timeout", "60"])]
        found = self._kept / "search.json"
        with found.open("w") as out, self._log("search").open("w") as log:
            code = subprocess.run(command, env=self._environment("search"), stdout=out, stderr=log).returncode
        self._note("search")
        self._quote("search", "left alone:", "warning:", "Took", "  card:", "  compiling:")
        if self._check("search", "run", code in (0, 1) and found.stat().st_size > 0):
            self.sound &= print_kernels(json.loads(found.read_text())["results"], self._on_card)

    def _environment(self, name: str) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if k not in ("TUNER_CONFIG_DIR", "MLFLOW_TRACKING_URI")}
        caches = self.scratch / (name if self._rival and name in (self._rival.name, "pinned") else "before")
        variables |= {"TRITON_CACHE_DIR": str(caches / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
        variables |= {self._rival.variable: "1"} if self._rival and name == self._rival.name else {}
        variables |= {} if self._on_card else {"TRITON_INTERPRET": "1"}
        return variables | {"TUNER_STORE": str(self._kept / "store")}

    def _start(self, name: str, prefix: list[str], parts: int) -> None:
        program = [*prefix, sys.executable, self._script, "--gpu", self._arguments.gpu, "--program"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with self._log(name).open("a") as log:
            for part in range(parts):
                command = [*program, str(self.scratch / f"{name}.{part}.json"), "--part", str(part), str(parts)]
                run = subprocess.Popen(command, env=self._environment(name), stderr=log, **pipes)
                self._runs.setdefault(name, []).append(run)

    def _tell(self, *names: str) -> None:
        for run in (run for name in names for run in self._runs[name]):
            _send(run)

    def _wait(self, stage: str, *names: str) -> None:
        for name in names:
            answers = [run.stdout.readline() for run in self._runs[name]]
            self._check(name, stage, answers == [b"ok\n"] * len(answers))
        if names:
            self._note(f"{stage} of {', '.join(names)}")

    def _advance(self, stage: str, name: str) -> None:
        self._tell(name)
        self._wait(stage, name)

    def _end(self, *names: str) -> None:
        runs = [run for name in names for run in self._runs[name]]
        for run in runs:
            run.stdin.close()
        for run in runs:
            run.wait()

    def _check(self, name: str, stage: str, passed: bool) -> bool:
        if not passed:
            self.sound = False
            tail = self._log(name).read_text(errors="replace").splitlines()[-_LOG_LINES:]
            print(f"{name} failed in its {stage}:", *tail, sep="\n  ", file=sys.stderr)
        return passed

    def _quote(self, name: str, *beginnings: str) -> None:
        for line in self._log(name).read_text(errors="replace").splitlines():
            if line.startswith(beginnings):
                print(line, flush=True)

    def _note(self, what: str) -> None:
        print(f"[{time.monotonic() - self._began:.0f} s: {what} done]", file=sys.stderr)

    def _log(self, name: str) -> Path:
        return self._kept / f"{name}.log"


def _send(run: subprocess.Popen) -> None:
    with suppress(BrokenPipeError):  # it has died, as the missing answer will show
        run.stdin.write(b"go\n")
