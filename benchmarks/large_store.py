"""How long the commands take on a store of thousands of runs. The runs are made up; only the seconds are measured.

python benchmarks/large_store.py FOLDER [--runs 5000] [--trials 30]

Filling FOLDER takes minutes, so a later call uses it again.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Origin, Rejection, Result
from tuner.core.task import Task
from tuner.search.journal import Journal
from tuner.tracking.address import Address
from tuner.tracking.mlflow_proxy import OFFLINE
from tuner.tracking.run import Run

KERNELS, GPUS = 5, ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB")
VALUES = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), (16, 32, 64, 128, 256)) | {"num_stages": (2, 3, 4, 5)}
COMMANDS = ("--help", "show", "export kernel0 -o exported", "compare a100 h100", "report")
REPEATS = 3


def made_up(count: int, trials: int) -> Iterator[tuple[Run, list[Trial]]]:
    rng = random.Random(0)
    for number in range(count):
        size, (gpu, kernel) = number // (KERNELS * len(GPUS)) + 1, divmod(number % (KERNELS * len(GPUS)), KERNELS)
        task = Task(f"kernel{kernel}", GPUS[gpu], "bfloat16", {"M": size, "N": 4096, "K": 4096})
        origin = Origin(f"made_up:{task.kernel}", "/made_up.py", "source", "harness", "sm_90", "cold", "3", "2", "1")
        configs = [{name: rng.choice(values) for name, values in VALUES.items()} for _ in range(trials)]
        times = sorted((round(rng.uniform(20, 60), 3) for _ in configs[3:]), reverse=True)
        rejected = [Rejection(config, "out_of_resources", "it needs too much shared memory") for config in configs[:3]]
        found = [Measurement(each.status, each.reason) for each in rejected] + [
            Measurement("ok", None, t) for t in times
        ]
        medians = {"latency_us": times[-1], "default_us": times[0], "baseline_us": times[-2]}
        result = Result(
            task,
            "ok",
            configs[-1],
            **medians,
            trials=trials,
            rejected=rejected,
            intervals={name: (0.99 * value, 1.01 * value) for name, value in medians.items()},
            flops=2.0 * size * 4096**2,
            traffic_bytes=2 * (4096**2 + 2 * size * 4096),
            ceilings={"tflops": 700.0, "gbps": 2800.0},
            curve=list(enumerate(times, 4))[::4],
        )
        run = Run(f"{time.time_ns():020}-{number}", "search", origin, result)
        yield run, [Trial(task, config, measurement) for config, measurement in zip(configs, found, strict=True)]


def fill(store: Path, count: int, trials: int) -> None:
    os.environ.update(OFFLINE)  # before MLflow is imported
    from tuner.tracking.database import connect, ensure_experiment
    from tuner.tracking.mlflow_worker import deliver

    store.mkdir(parents=True)
    with chdir(store):
        client, journal = connect(Address.of(store)), Journal(store)
        experiment = ensure_experiment(client, Address.of(store).experiment)
        for run, tried in made_up(count, trials):
            deliver(client, experiment, run, lambda: None)
            for trial in tried:
                journal.add(run.origin, trial, VALUES)


def seconds(command: str, folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tuner", *command.split()], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--trials", type=int, default=30, help="in the journal, for each run")
    args = parser.parse_args()
    store = args.folder / "store"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["TUNER_STORE"] = str(store)
    if not store.exists():
        fill(store, args.runs, args.trials)
    for command in COMMANDS:
        print(f"{statistics.median(seconds(command, args.folder) for _ in range(REPEATS)):6.2f} s  tuner {command}")


if __name__ == "__main__":
    main()
