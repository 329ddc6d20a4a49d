"""How long `tuner search matmul` takes, and how close its winners come to the exhaustive ones.

Each search starts from empty caches. All winners of a shape are then raced together, with cuBLAS.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from cold_start import empty_caches, tuner

from tuner.bench.cards import choose_card
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.core.task import Task, key_of, text_of
from tuner.formats.landscape import read_landscape

TARGET = "tuner.kernels.matmul:matmul"
ALONE = ["M=16,N=4096,K=4096", "M=256,N=4096,K=14336", "M=4096,N=4096,K=4096"]
ROUNDS = 60


def search(gpu: str, *flags: str) -> dict[str, Any]:
    with empty_caches() as env:
        found, seconds = tuner(["search", "matmul", "--gpu", gpu, *flags], env)
    return {"flags": " ".join(flags), "seconds": seconds, "results": found["results"]}


def from_landscape(path: Path, like: list[dict[str, Any]]) -> dict[str, Any]:
    """For the shape of each of these results, the landscape's fastest config among those timed most often."""
    passed, results = [trial for trial in read_landscape(path) if trial.measurement.ok], []
    for result in like:
        own = [trial for trial in passed if trial.task.shape.items() <= result["shape"].items()]
        best = min(own, key=lambda trial: (-trial.measurement.samples, trial.measurement.latency_us))
        results.append(result | {"config": best.config, "trials": len(own)})
    return {"flags": path.name, "seconds": None, "results": results}


def task_of(result: dict[str, Any]) -> Task:
    return Task(result["kernel"], result["gpu"], result["dtype"], result["shape"])


def sizes_of(result: dict[str, Any]) -> str:
    return " x ".join(str(result["shape"][name]) for name in "MNK")


def race(gpu: str, runs: list[dict[str, Any]]) -> None:
    """Adds to each result its median in the common race, and cuBLAS's."""
    by_task: dict[Task, list[dict[str, Any]]] = {}
    for result in (result for run in runs for result in run["results"]):
        by_task.setdefault(task_of(result), []).append(result)
    with WorkerPool(choose_card(gpu)) as pool:
        bench = LocalBench(pool, pool.ask("describe", TARGET))
        fields = {task: {key_of(r["config"]): r["config"] for r in results} for task, results in by_task.items()}
        races = {task: bench.race(task, list(field.values()), ROUNDS, True) for task, field in fields.items()}
        for task, results in by_task.items():
            timings = races[task].result()
            samples = dict(zip(fields[task], timings.samples, strict=True))
            for result in results:
                result["raced_us"], result["cublas_us"] = (
                    median(samples[key_of(result["config"])]),
                    median(timings.baseline),
                )
            if timings.warning:
                print(f"warning: {task}: {timings.warning}")


def report(exhaustive: dict[str, Any] | None, runs: list[dict[str, Any]]) -> None:
    best = {task_of(result): result["raced_us"] for result in exhaustive["results"]} if exhaustive else {}
    print(f"{runs[0]['results'][0]['gpu']}\n\n| Shape | Time | cuBLAS | Against cuBLAS | Winner |")
    for r in runs[0]["results"]:
        ours, cublas, winner = r["raced_us"], r["cublas_us"], text_of(r["config"], " ")
        print(f"| {sizes_of(r)} | {ours:.1f} | {cublas:.1f} | {cublas / ours:.2f} | {winner} |")
    print("\n| Search | Seconds | Trials | Against cuBLAS | Slower than exhaustive | Worst shape |")
    for run in [*runs, *([exhaustive] if exhaustive else [])]:
        results = run["results"]
        seconds = "recorded" if run["seconds"] is None else f"{run['seconds']:.1f}"
        cells = [run["flags"], seconds, f"{sum(r['trials'] for r in results):,}"]
        cells.append(f"{geometric_mean(r['cublas_us'] / r['raced_us'] for r in results):.3f}")
        if best and run is not exhaustive:
            gaps = {sizes_of(r): r["raced_us"] / best[task_of(r)] for r in results}
            worst = max(gaps, key=gaps.__getitem__)
            cells += [f"{geometric_mean(gaps.values()) - 1:.1%}", f"{gaps[worst] - 1:.1%} at {worst}"]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--seeds", type=int, default=3, help="how many searches of all the shapes")
    parser.add_argument("--alone", nargs="*", default=ALONE, help="shapes to search one at a time")
    parser.add_argument("--trials", nargs="+", default=[], help="budgets for searches that start from shipped configs")
    parser.add_argument(
        "--exhaustive", type=Path, help="where the exhaustive search is kept; it runs if that is missing"
    )
    parser.add_argument("--landscape", type=Path, help="a recording of this card, in place of an exhaustive search")
    parser.add_argument("--also", nargs="+", type=Path, default=[], help="saved runs to race, such as cluster.py's")
    options = parser.parse_args()
    exhaustive = None
    if options.exhaustive:
        if not options.exhaustive.exists():
            options.exhaustive.write_text(json.dumps(search(options.gpu, "--exhaustive")))
        exhaustive = json.loads(options.exhaustive.read_text())
    runs = [search(options.gpu, "--seed", str(seed)) for seed in range(options.seeds)]
    if options.landscape:
        exhaustive = from_landscape(options.landscape, runs[0]["results"])
    runs += [json.loads(path.read_text()) for path in options.also]
    runs += [search(options.gpu, "--trials", trials) for trials in options.trials]
    runs += [search(options.gpu, "--shape", shape) for shape in options.alone]
    race(options.gpu, [*runs, *([exhaustive] if exhaustive else [])])
    report(exhaustive, runs)


if __name__ == "__main__":
    main()
