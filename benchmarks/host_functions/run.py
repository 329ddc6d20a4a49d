"""Captures, tunes and pins host functions of vLLM, SGLang, Liger, FLA and torchao, and measures what they gain.

python benchmarks/host_functions/run.py sources results --gpu h100

`sources` is the folder that sources.py wrote. Exits 1 if a case fails, is wrong or is slower.
"""

import argparse
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from queue import SimpleQueue
from statistics import median

from table import markdown, verdict

_HERE = Path(__file__).resolve().parent
_TUNER = [sys.executable, "-m", "tuner"]
_FRESH_INPUTS = [(1, False), (2, True)]  # the seed, and whether sequences are ragged; the capture saw (0, False)
_ROUNDS = 7  # in which the two processes take turns to be timed
_ANSWER_S = 90


class CaseFailed(Exception):
    pass


class Worker:
    """A process of worker.py. One that fails is replaced at the next request."""

    def __init__(self, prefix: list[str], environment: dict[str, str], log: Path) -> None:
        self._command, self._environment, self._log = [*prefix, sys.executable, _HERE / "worker.py"], environment, log
        self._start()

    def ask(self, *request: object):
        if self._process.poll() is not None:
            self._start()
        with suppress(BrokenPipeError):  # the missing answer will show it
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
        if not select.select([self._process.stdout], [], [], _ANSWER_S)[0]:
            self._process.kill()
            self._process.wait()
            raise CaseFailed(f"no answer in {_ANSWER_S} s")
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._process.wait()
        raise CaseFailed(f"see {self._log.name}")

    def close(self) -> None:
        self._process.stdin.close()
        self._process.wait()

    def _start(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, env=self._environment, stderr=log, **pipes)


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch, self._folder = arguments, scratch, arguments.folder.resolve()
        self._capture, self._on_card = scratch / "program.capture", arguments.gpu != "cpu"
        self._stage_began = time.monotonic()
        self.report: dict = {"on_card": self._on_card, "seconds": {}, "cases": {}}

    def run(self) -> None:
        written = self._as_written("as_written")
        try:
            self._compile(written)
            self._end_stage("compile")
            if not self._arguments.control:
                self._tune()
            self._measure(written)
            self._end_stage("measure")
        finally:
            written.close()

    def write(self) -> str:
        """Writes the results so far, and returns their table."""
        (self._folder / "results.json").write_text(json.dumps(self.report, indent=1))
        (self._folder / "results.md").write_text(table := markdown(self.report))
        return table

    def _compile(self, written: Worker) -> None:
        """Calls each case once, on several cores. That fills Triton's cache, and finds cases that fail as written."""
        workers = [self._as_written(f"compile{i}") for i in range(os.cpu_count())]
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in workers:
            idle.put(worker)
        self._select_cases(written.ask("describe"))

        def call(name: str) -> None:
            worker = idle.get()
            try:
                worker.ask("call", name)
            except CaseFailed as error:
                self.report["cases"][name]["failure"] = f"fails as written: {error}"
            idle.put(worker)

        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(call, reversed(self._working())))  # the slowest compiles are last in the list
            list(pool.map(Worker.close, workers))

    def _select_cases(self, described: dict) -> None:
        self.report["gpu"] = described["gpu"]
        for pattern in self._arguments.only:
            matching = {n: c for n, c in described["cases"].items() if fnmatch(f"{c['package']}.{n}", f"*{pattern}*")}
            if not matching:
                raise SystemExit(f"no case matches {pattern}; there are {', '.join(described['cases'])}")
            self.report["cases"] |= matching

    def _tune(self) -> None:
        program = [sys.executable, _HERE / "program.py", *self._working()]
        self._command("capture", "capture", "-o", self._capture, "--", *program)
        with suppress(FileNotFoundError):
            shutil.copy(self._capture / "capture.json", self._folder)
        options = ["--gpu", self._arguments.gpu, "--time", self._arguments.time, "--json"]
        self._command("search", "search", self._capture, *options)
        with suppress(FileNotFoundError):
            shutil.copy(self._capture / "changes.md", self._folder)

    def _command(self, stage: str, *arguments: object) -> None:
        """Runs a command of `tuner`'s. Whatever its exit code, the pins that exist are then measured."""
        with (self._folder / f"{stage}.out").open("w") as out, (self._folder / f"{stage}.log").open("w") as log:
            code = subprocess.run([*_TUNER, *arguments], env=self._environment(), stdout=out, stderr=log).returncode
        self.report.setdefault("exit_codes", {})[stage] = code
        self._end_stage(stage)

    def _measure(self, written: Worker) -> None:
        pinned = Worker([*_TUNER, "run", "--"], self._environment(), self._folder / "pinned.log")
        try:
            for name in self._working():
                try:
                    self.report["cases"][name] |= self._compare(name, written, pinned)
                    self.report["cases"][name] |= self._time(name, {"written": written, "pinned": pinned})
                except CaseFailed as error:
                    self.report["cases"][name]["failure"] = f"failed: {error}"
                self.write()
        finally:
            pinned.close()

    def _compare(self, name: str, written: Worker, pinned: Worker) -> dict:
        path, errors = str(self._scratch / "results.pt"), []
        for inputs in _FRESH_INPUTS:
            written.ask("save", name, *inputs, path)
            errors.append(pinned.ask("compare", name, *inputs, path))
        return {"errors": errors}

    def _time(self, name: str, workers: dict[str, Worker]) -> dict:
        found = {side: {"launches": worker.ask("prepare", name), "rounds": []} for side, worker in workers.items()}
        for turn in range(_ROUNDS if self._on_card else 1):
            for side in sorted(workers, reverse=turn % 2 == 0):
                found[side]["rounds"].append(workers[side].ask("measure"))
        for facts in found.values():
            facts |= {key: median(one[key] for one in facts["rounds"]) for key in facts["rounds"][0]}
        return found

    def _working(self) -> list[str]:
        return [name for name, row in self.report["cases"].items() if "failure" not in row]

    def _as_written(self, name: str) -> Worker:
        # With no card, Triton's autotuner runs only under the hook. That store stays empty.
        environment = self._environment() | {"TUNER_STORE": str(self._scratch / "no_pins")}
        return Worker([] if self._on_card else [*_TUNER, "run", "--"], environment, self._folder / f"{name}.log")

    def _environment(self) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if k not in ("TUNER_CONFIG_DIR", "MLFLOW_TRACKING_URI")}
        paths = [str(self._arguments.sources.resolve()), *filter(None, [variables.get("PYTHONPATH")])]
        return variables | {
            "PYTHONPATH": os.pathsep.join(paths),
            "TRITON_CACHE_DIR": str(self._scratch / "triton"),
            "TRITON_INTERPRET": "0" if self._on_card else "1",
            "TUNER_STORE": str(self._folder / "store"),
            "FLA_CACHE_RESULTS": "0",  # or FLA would keep what its autotuners chose while the card was shared
        }

    def _end_stage(self, stage: str) -> None:
        began, self._stage_began = self._stage_began, time.monotonic()
        self.report["seconds"][stage] = round(self._stage_began - began, 1)
        print(f"[{stage}: {self.report['seconds'][stage]} s]", file=sys.stderr)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path, help="the folder that sources.py wrote")
    parser.add_argument("folder", type=Path, help="a new folder for the results, the logs and the store")
    parser.add_argument("--gpu", default="h100", help="as for tuner search; cpu runs tiny shapes on the interpreter")
    parser.add_argument("--time", default="130s", help="for the search")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="cases whose package.name holds this")
    parser.add_argument("--control", action="store_true", help="tune nothing, which shows the method's own noise")
    arguments = parser.parse_args()
    if not (arguments.sources / "stand_ins.py").exists():
        parser.error(f"{arguments.sources} was not written by sources.py")
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty, and an older store would be resumed")
    return arguments


def main() -> None:
    arguments = _parse()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(arguments, Path(scratch))
        try:
            benchmark.run()
        except CaseFailed as error:
            sys.exit(f"the cases could not be listed: {error} in {arguments.folder}")
        finally:
            if benchmark.report["cases"]:
                print(benchmark.write())
    sys.exit(1 if any(map(verdict, benchmark.report["cases"].values())) else 0)


if __name__ == "__main__":
    main()
