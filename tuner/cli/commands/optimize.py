"""`tuner optimize`. Standard output is the program's, so it writes only to stderr."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.commands.capture import Command


def optimize(
    command: Command,
    gpu: options.Gpu = "auto",
    time: Annotated[str | None, typer.Option("--time", metavar="2m", help="For the search.  [default: 2m]")] = None,
    trials: options.Trials = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="60s", help="Interrupt each run this long after its first launch.")
    ] = None,
    summary: Annotated[Path | None, typer.Option("--summary", metavar="FILE.json", help="Write the verdict.")] = None,
    timing: options.Timing = None,
    objective: options.Objective = None,
    bitwise: options.Bitwise = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = None,
    jobs: options.Jobs = None,
    launches_only: options.LaunchesOnly = False,
) -> None:
    """Tune a whole program: capture it, search its kernels, and keep the pins that make it faster.

    It runs the program more than once. Afterwards, tuner run applies the pins.
    """
    from tuner.api import optimize as api
    from tuner.api.tune import SearchOptions
    from tuner.cli.render.progress import Progress
    from tuner.cli.render.verdict import note_verdict

    goal = {"timing": timing, "objective": objective, "bitwise": bitwise}
    limits = {"trials": trials, "time": time, "timeout": timeout, "jobs": jobs}
    given = SearchOptions(gpu=gpu, seed=seed, launches_only=launches_only, **goal, **limits)  # type: ignore[arg-type]
    verdict = api.optimize(command, given, duration, summary, Progress())
    note_verdict(verdict, command)
    raise typer.Exit(verdict.exit_code)
