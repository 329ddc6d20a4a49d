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
    jobs: options.Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Run the full gate on the config that a call would use.

    Nothing is timed or stored. Exits 1 if a config fails.
    """
    from tuner.api.check import check
    from tuner.cli.render.console import say
    from tuner.cli.render.progress import Progress
    from tuner.cli.render.table import print_results
    from tuner.core.task import text_of

    results = check(
        target, gpu, [*(shape or []), *filter(None, [shapes])], dtype, exhaustive, seed, timeout, jobs, Progress()
    )
    print_results(results, as_json)
    if exhaustive and not as_json:
        for result in results:
            for rejection in result.rejected:
                where = f"{text_of(rejection.config)} at {text_of(result.task.shape)}"
                say(f"{rejection.status}: {where}: {rejection.reason}")
    raise typer.Exit(0 if all(result.status == "ok" for result in results) else 1)
