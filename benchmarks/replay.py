"""The share of the optimum that samplers reach on recorded landscapes. Every figure is replayed or simulated.

python benchmarks/replay.py FILE... [--samplers surrogate tpe] [--trials 25 50] [--seeds 5] [--simulate]
    [--features SPACE.toml]
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

from simulated_card import simulate

from tuner.bench.interface import Problem
from tuner.bench.replay import ReplayBench
from tuner.core.domain import RuleDomain
from tuner.core.gpu import multiprocessors_of
from tuner.core.space import Space
from tuner.formats.landscape import read_landscape
from tuner.formats.space import read_space
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.registry import SAMPLERS
from tuner.search.studies import Studies


def declare_features(problems: Sequence[Problem], path: Path) -> None:
    """Gives each landscape's table the features of a space file, which may name the dimensions and `sms`."""
    features = read_space(path).features
    for problem in problems:
        facts = {**problem.task.shape, "sms": multiprocessors_of(problem.task.gpu)}
        problem.domain.features = RuleDomain(Space(problem.domain.values, features=features), facts).features


def replayed(bench: ReplayBench, problems: Sequence[Problem], sampler: str, trials: int, seeds: int) -> str:
    started, shares = time.process_time(), []
    for seed in range(seeds):
        for result in Search(bench, problems, Studies(problems, sampler, seed), Budget(trials), Listener()).run():
            if optimum := bench.optimum(result.task):
                shares.append(optimum / result.latency_us if result.latency_us else 0.0)
    seconds = (time.process_time() - started) / seeds
    return f"replayed at {trials} trials: mean {fmean(shares):.3f}, worst {min(shares):.3f}, {seconds:.1f} s of CPU"


def simulated(bench: ReplayBench, problems: Sequence[Problem], sampler: str, seeds: int) -> str:
    runs = [simulate(bench, problems, Studies(problems, sampler, seed), seed) for seed in range(seeds)]
    shares = [share for run in runs for share in run.shares]
    return (
        f"simulated until settled: geometric mean {geometric_mean(shares):.3f}, worst {min(shares):.3f}, "
        f"{sum(share < 1 / 1.03 for share in shares) / seeds:.1f} tasks over 3% behind, "
        f"{fmean(run.compiles for run in runs):.0f} compiles in {fmean(run.compiling_s for run in runs):.1f} s, "
        f"{fmean(run.trials for run in runs):.0f} trials, {fmean(run.seconds for run in runs):.1f} s in all, "
        f"{fmean(run.cpu_s for run in runs):.1f} s of CPU"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["surrogate"])
    parser.add_argument("--trials", nargs="+", type=int, default=[25, 50], help="per task")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--simulate", action="store_true", help="a card and 14 compile workers, in virtual time")
    parser.add_argument("--features", type=Path, help="a space file, whose features the sampler is given")
    args = parser.parse_args()
    for file in args.files:
        bench = ReplayBench(read_landscape(file))
        if args.features:
            declare_features(bench.problems, args.features)
        for kernel in dict.fromkeys(problem.task.kernel for problem in bench.problems):
            problems = [problem for problem in bench.problems if problem.task.kernel == kernel]
            for sampler in args.samplers:
                label = f"{kernel} ({len(problems)} tasks), {sampler},"
                if args.simulate:
                    print(label, simulated(bench, problems, sampler, args.seeds), flush=True)
                else:
                    for trials in args.trials:
                        print(label, replayed(bench, problems, sampler, trials, args.seeds), flush=True)


if __name__ == "__main__":
    main()
