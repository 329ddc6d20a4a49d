"""`tuner replay`."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from tuner.cli import options


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A landscape: CSV, plain or gzipped.")],
    trials: options.Trials = None,
    seed: options.Seed = 0,
    sampler: options.Sampler = "surrogate",
    as_json: options.Json = False,
) -> None:
    """Search a recorded landscape, with no GPU.

    Prints the share of the optimum that the sampler reached. The store is neither read nor written.
    """
    from tuner.bench.replay import ReplayBench
    from tuner.cli.render.console import note, say
    from tuner.cli.render.progress import Progress
    from tuner.cli.render.table import Row, print_rows
    from tuner.formats.landscape import read_landscape
    from tuner.search.loop import Budget, Listener, Search
    from tuner.search.sampler.registry import check_sampler, make_strategy

    options.check_positive("--trials", trials)
    check_sampler(sampler)
    bench, rows = ReplayBench(read_landscape(file)), []
    for kernel in dict.fromkeys(problem.task.kernel for problem in bench.problems):
        problems = [problem for problem in bench.problems if problem.task.kernel == kernel]
        with Progress() as progress:
            listener = Listener()
            listener.tick = progress.progress  # type: ignore[method-assign]
            results = Search(bench, problems, make_strategy(sampler, problems, seed), Budget(trials), listener).run()
        for result in results:
            optimum = bench.optimum(result.task)
            share = optimum and (optimum / result.latency_us if result.latency_us else 0.0)
            rows.append(Row(result, {"optimum_us": optimum, "share": share}))
    print_rows(rows, as_json)
    if shares := [row.extra["share"] for row in rows if row.extra["share"] is not None]:
        line = (
            f"Replayed, not measured. Share of the optimum: {fmean(shares):.3f} on average, {min(shares):.3f} at worst."
        )
        (note if as_json else say)(line, "bold")
    raise typer.Exit(0 if all(row.result.status == "ok" for row in rows) else 1)
