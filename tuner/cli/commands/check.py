"""`tuner check`."""

from typing import Annotated

import typer

from tuner.cli import options


def check(
    target: options.Target,
    gpu: options.Gpu = "auto",
    shape: options.Shapes = None,
    shapes: options.ShapesFile = None,
    dtype: options.Dtypes = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Gate every config; list each failure.")] = False,
    seed: options.Seed = 0,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Run the full gate on the config that a call would use.

    Nothing is timed or stored. Exits 1 if a config fails.
    """
    from tuner.bench.cards import choose_card
    from tuner.bench.checking import check_workload
    from tuner.bench.pool import WorkerPool
    from tuner.bench.problems import load_workload
    from tuner.cli.render.console import note, say, warn
    from tuner.cli.render.launches import note_left_alone
    from tuner.cli.render.rejections import note_rejections
    from tuner.cli.render.table import print_results
    from tuner.core.task import text_of
    from tuner.workload.targets import read_plan

    options.check_positive("--timeout", timeout)
    card = choose_card(gpu)
    plan = read_plan(target, card.gpu.arch, shape or [], shapes, dtype or [])
    note_left_alone(target)
    results = []
    with WorkerPool(card, timeout, seed) as pool:
        for workload in [load_workload(pool, job) for job in plan.jobs]:
            note(f"Checking {workload.description.name} on {card.gpu.name}")
            checked, trials = check_workload(pool, workload, exhaustive, warn)
            results += checked
            if exhaustive:
                note_rejections(trials)
    print_results(results, as_json)
    if exhaustive and not as_json:
        for result in results:
            for rejection in result.rejected:
                where = f"{text_of(rejection.config)} at {text_of(result.task.shape)}"
                say(f"{rejection.status}: {where}: {rejection.reason}")
    raise typer.Exit(0 if all(result.status == "ok" for result in results) else 1)
