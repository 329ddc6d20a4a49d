"""Runs `tuner optimize` on whole training steps from an empty store, and checks its verdict by other means.

pip install torchvision transformers flash-linear-attention
python benchmarks/optimize.py --gpu h100 resnet llama fla fla-lengths

`fla-lengths` is captured at three lengths, and then timed at 20 others that are drawn afresh.
"""

import argparse
import json
import math
import operator
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median

from scipy import stats
from training_steps import PROGRAMS

_TUNER = [sys.executable, "-m", "tuner"]
_SEARCH_TIMES = {"resnet": "90s", "llama": "30s", "fla": "20s", "fla-lengths": "45s", "tiny": "10s"}
_STAGES = "written", "descent", "optimize", "compare", "first"
_FIRST_STEPS = 3  # of each variant
_DESCENT_PARTS = {"resnet": 6, "llama": 1}  # of the programs that Inductor compiles
_CLAIMS = {"gpu_ms": "gpu_saved", "inductor_ms": "triton_saved"}  # the verdict's names for the profile's figures

Runs = dict[str, subprocess.Popen]


class Benchmark:
    """Prints each figure as soon as it is known. Compiled kernels go into caches of these names under `folder`."""

    def __init__(self, name: str, gpu: str, folder: Path, rounds: int) -> None:
        self._name, self._gpu, self._folder, self._rounds = name, gpu, folder, rounds
        self._program = [sys.executable, str(Path(__file__).with_name("training_steps.py")), name]
        self._summary, self._descended = folder / name / "summary.json", folder / name / "descended"
        self._plain_cache = "ours" if name in _DESCENT_PARTS else "own"
        (folder / name).mkdir(parents=True, exist_ok=True)

    def _environment(self, cache: str) -> dict[str, str]:
        own = {k: v for k, v in os.environ.items() if k not in ("TUNER_CONFIG_DIR", "MLFLOW_TRACKING_URI")}
        caches = self._folder / "caches" / self._name.partition("-")[0] / cache  # both of FLA's programs share theirs
        own |= {"TRITON_CACHE_DIR": str(caches / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
        own |= {"TUNER_CACHE_DIR": str(caches / "tuner")}
        own |= {"TORCHINDUCTOR_COORDINATE_DESCENT_TUNING": "1"} if cache == "descent" else {}
        own |= {"TRITON_INTERPRET": "1"} if self._gpu == "cpu" else {}
        return own | {"TUNER_STORE": str(self._folder / self._name / "store")}

    def _first_step(self, cache: str, part: int = 0, parts: int = 1) -> dict[str, float]:
        command = [*self._program, "--first", str(part), str(parts), str(self._folder / "card")]
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": "2"} if cache == "descent" else {}
        done = subprocess.run(command, env=self._environment(cache) | threads, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)

    def run_as_written(self) -> None:
        """From empty caches. The owner of a compiled program has run it before, and `optimize` gets its caches."""
        if self._name != "fla-lengths":
            first = self._first_step(self._plain_cache)
            print(f"{self._name}: from empty caches, the first step takes {first['seconds']:.0f} s")

    def descend(self) -> None:
        """One process would leave all cores but one idle for many minutes, so several share the kernels."""
        if not (parts := _DESCENT_PARTS.get(self._name)):
            return
        with ThreadPoolExecutor(parts) as threads:
            shares = list(threads.map(lambda part: self._first_step("descent", part, parts), range(parts)))
        seconds = sum(share["in_kernels"] for share in shares)
        again = self._first_step("descent")["in_kernels"] if parts > 1 else 0.0
        print(f"{self._name}: coordinate descent takes {seconds:.0f} s in all, and {again:.0f} s in a later run")
        self._descended.touch()

    def optimize(self) -> None:
        options = ["--gpu", self._gpu, "--time", _SEARCH_TIMES[self._name], "--summary", str(self._summary)]
        began = time.monotonic()
        subprocess.run([*_TUNER, "optimize", *options, "--", *self._program], env=self._environment("ours"), check=True)
        summary, took = json.loads(self._summary.read_text()), time.monotonic() - began
        size = sum(file.stat().st_size for file in Path(summary["capture"]).rglob("*"))
        print(f"{self._name}: the command took {took:.0f} s, {summary['seconds']}; its capture has {size / 1e9:.2f} GB")

    def compare(self) -> None:
        descent = {"descent": "descent"} if self._descended.exists() else {}
        found = self._by_turns({"plain": self._plain_cache, "pinned": "ours", **descent})
        claims = json.loads(self._summary.read_text())["metrics"] if self._name != "fla-lengths" else {}
        for key, own in found["pinned"].items():
            low, high = (claims.get(f"{_CLAIMS.get(key)}_{end}") for end in ("low", "high"))
            verdict = "" if low is None else f"; the verdict says {low:.1%} to {high:.1%}"
            print(f"  {key} falls by {_saving(own, found['plain'][key])}{verdict}")
        for key, own in found.get("descent", {}).items():
            print(f"  with coordinate descent, {key} falls by {_saving(own, found['plain'][key])}")

    def first_steps(self) -> None:
        """With warm caches, by turns. One first step is too noisy to compare."""
        variants = {"plain": self._plain_cache, "pinned": "ours"}
        caches = {f"{variant} {number}": cache for number in range(_FIRST_STEPS) for variant, cache in variants.items()}
        with self._started(caches) as runs:
            steps = [f"{variant} {_ask(run, 'first')['first_s']:.2f} s" for variant, run in runs.items()]
        print(f"{self._name}: first steps: {', '.join(steps)}")

    def _by_turns(self, caches: dict[str, str]) -> dict[str, dict[str, list[float]]]:
        """Each variant's figures in each round. The clock's rounds come first, as a profiler slows later launches.

        The order is reversed in every other round, since the card's clock depends on what it ran just before.
        """
        answers = {variant: defaultdict(list) for variant in caches}
        with self._started(caches) as runs:
            samples = {}
            for variant, run in runs.items():
                samples[variant] = (first := _ask(run, "first"))["sample"]
                print(f"  {variant}: first step {first['first_s']:.2f} s, {first['autotuned_configs']} configs timed")
            plain = samples.pop("plain")
            for variant, sample in samples.items():
                print(f"  {variant}: the gradient differs by {math.dist(plain, sample) / math.hypot(*plain):.1e}")
            questions = sorted((["clock"] if self._gpu == "cpu" else ["clock", "profile"]) * self._rounds)
            for number, question in enumerate(questions):
                for variant in reversed(runs) if number % 2 else runs:
                    for key, value in _ask(runs[variant], question).items():
                        answers[variant][key].append(value)
        for variant, figures in answers.items():
            print(f"  {variant}: " + ", ".join(f"{key} {median(values):.3f}" for key, values in figures.items()))
        return answers

    @contextmanager
    def _started(self, caches: dict[str, str]) -> Iterator[Runs]:
        """A process for each variant, which has made its model."""
        runs, program = {}, [*self._program, "--rounds", str(random.randrange(2**31))]
        try:
            for variant, cache in caches.items():
                command = [*_TUNER, "run", "--", *program] if variant.startswith("pinned") else program
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                runs[variant] = subprocess.Popen(command, env=self._environment(cache), **pipes)
            for run in runs.values():
                run.stdout.readline()
            yield runs
        finally:
            for run in runs.values():
                run.stdin.close()
            for run in runs.values():
                run.wait()


def _ask(run: subprocess.Popen, question: str) -> dict:
    print(question, file=run.stdin, flush=True)
    return json.loads(run.stdout.readline())


def _saving(ours: list[float], theirs: list[float]) -> str:
    """The mean over the rounds, with its 95% interval."""
    saved = [1 - a / b for a, b in zip(ours, theirs, strict=True)]
    margin = stats.sem(saved) * stats.t.ppf(0.975, len(saved) - 1)
    return f"{mean(saved):.1%} ({mean(saved) - margin:.1%} to {mean(saved) + margin:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="+", choices=PROGRAMS)
    parser.add_argument("--gpu", default="auto", help="as for tuner optimize; cpu runs only tiny")
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=_STAGES)
    parser.add_argument("--keep", type=Path, help="a folder for stores, caches and summaries, which later stages need")
    parser.add_argument("--rounds", type=int, default=12, help="of the comparison, by the clock and by the profile")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        kept = (arguments.keep or Path(folder)).resolve()
        benchmarks = [Benchmark(name, arguments.gpu, kept, arguments.rounds) for name in arguments.programs]
        # These keep one core busy each, so they run side by side, and take turns on the card.
        beside = [each.run_as_written for each in benchmarks if "written" in arguments.stages]
        beside += [each.descend for each in benchmarks if "descent" in arguments.stages]
        with ThreadPoolExecutor(len(beside) or 1) as threads:
            list(threads.map(operator.call, beside))
        for benchmark in benchmarks:
            if "optimize" in arguments.stages:
                benchmark.optimize()
            if "compare" in arguments.stages:
                benchmark.compare()
            if "first" in arguments.stages:
                benchmark.first_steps()


if __name__ == "__main__":
    main()
