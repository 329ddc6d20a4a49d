"""What ten times the trials, and ten times the shapes, cost the search. Every figure is replayed."""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path

from tuner.bench.replay import ReplayBench
from tuner.core.measurement import Trial
from tuner.formats.landscape import read_landscape
from tuner.search.loop import Budget, Listener, Search
from tuner.search.studies import Studies


def cpu_seconds(rows: list[Trial], trials: int) -> float:
    bench, started = ReplayBench(rows), time.process_time()
    Search(bench, bench.problems, Studies(bench.problems, "surrogate", 0), Budget(trials), Listener()).run()
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a landscape of one kernel")
    parser.add_argument("--shapes", type=int, default=8, help="how many of its shapes the smallest search has")
    parser.add_argument("--trials", type=int, default=50)
    options = parser.parse_args()
    rows = read_landscape(options.file)
    tasks = list(dict.fromkeys(row.task for row in rows))[: options.shapes]
    copies = [{task: replace(task, shape={**task.shape, "copy": n}) for task in tasks} for n in range(1, 11)]
    few, many = (
        [replace(r, task=c[r.task]) for c in used for r in rows if r.task in c] for used in (copies[:1], copies)
    )
    base = cpu_seconds(few, options.trials)
    print(f"{len(tasks)} shapes, {options.trials} trials each: {base:.1f} s of CPU")
    print(f"ten times the trials: {cpu_seconds(few, 10 * options.trials) / base:.1f} times as long")
    print(f"ten times the shapes: {cpu_seconds(many, options.trials) / base:.1f} times as long")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
