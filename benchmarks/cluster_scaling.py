"""How much sooner more workers finish one search. Every figure is simulated.

Dask, the workers' processes, the sampler, the journal and MLflow are real. Each worker has one card, which replays a
landscape: a compile takes its recorded time, and a trial 3 ms and two of the kernel's recorded runs. Timings have 3%
of noise, and the cards differ by up to 6%.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean

from cold_start import empty_caches
from loopback_cluster import LoopbackCluster
from simulated_node import VARIABLE, Machine, SimulatedNode, replay_of

from tuner.api.observer import Observer
from tuner.api.scheduling import run_jobs
from tuner.cluster.dask_hosts import DaskHosts
from tuner.cluster.manager import ClusterManager
from tuner.formats.landscape import read_landscape, write_landscape
from tuner.search.loop import Budget
from tuner.workload.plan import Job


def search(options: argparse.Namespace, landscape: str, workers: int) -> tuple[float, str]:
    """Its seconds from when the workers are up, and the rest of its row."""
    replay = replay_of(landscape)
    first = replay.problems[0].task
    paths = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    with empty_caches() as env, LoopbackCluster(env | {"PYTHONPATH": paths}) as cluster:
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ["TUNER_STORE"] = env["TUNER_STORE"]
        for number in range(workers):
            factor = 1 + 0.06 * (number % 4) / 3
            machine = Machine(landscape, [(first.gpu, factor)], options.cores, run_time=options.run_time)
            cluster.add_worker("--no-nanny", **{VARIABLE: json.dumps(asdict(machine))})
        cluster.wait_for(workers)
        hosts = DaskHosts(cluster.address, SimulatedNode)
        with ClusterManager(hosts, "auto", partial(print, file=sys.stderr)) as manager:
            (card,), job = manager.kinds(), Job(f"replay:{first.kernel}")
            started, cpu_s = time.monotonic(), time.process_time()
            (group,) = manager.groups({card: 10.0}, options.seed, [job.target])
            budget = Budget(options.trials, None, options.exhaustive)
            sampler = "exhaustive" if options.exhaustive else "surrogate"
            outcome = run_jobs({group: [job]}, budget, sampler, options.seed, Observer())
            seconds, cpu_s, usage = time.monotonic() - started, time.process_time() - cpu_s, group.usage()
    if outcome.error:
        raise outcome.error
    results = outcome.results
    shares = [replay.optimum(r.task) / replay.trial(r.task, r.config).result().latency_us for r in results]
    counts = f"{sum(result.trials for result in results):,} | {usage.binaries:,}"
    return seconds, f"{counts} | {fmean(shares):.3f} | {min(shares):.3f} | {cpu_s:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a landscape of one kernel on one GPU")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--shapes", type=int, help="how many of its shapes, evenly spread; all by default")
    parser.add_argument("--cores", type=int, default=14, help="that compile, on each worker")
    parser.add_argument("--trials", type=int, help="for each shape; by default the sampler says when to stop")
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--run-time", nargs="*", default=[], metavar="NAME", help="parameters that need no compile")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = read_landscape(options.file)
    tasks = list(dict.fromkeys(row.task for row in rows))
    count = min(options.shapes or len(tasks), len(tasks))
    kept = {tasks[i * len(tasks) // count] for i in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        write_landscape(landscape := Path(folder, "landscape.csv"), (row for row in rows if row.task in kept))
        runs = [search(options, str(landscape), workers) for workers in options.workers]
    print("| Workers | Seconds | Speed-up | Trials | Compiles | Of the optimum | At worst | Searching CPU seconds |")
    for workers, (seconds, rest) in zip(options.workers, runs, strict=True):
        print(f"| {workers} | {seconds:.1f} | {runs[0][0] / seconds:.1f} | {rest} |")


if __name__ == "__main__":
    main()
