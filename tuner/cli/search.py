"""`tuner search`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.console import note
from tuner.core.errors import TunerError


def search(
    target: options.Target,
    gpu: options.Gpu = "auto",
    shape: options.Shapes = None,
    shapes: options.ShapesFile = None,
    dtype: options.Dtypes = None,
    trials: options.Trials = None,
    duration: Annotated[str | None, typer.Option("--time", metavar="30s", help="Time for the whole command.")] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every config.")] = False,
    seed: options.Seed = 0,
    sampler: options.Sampler = "surrogate",
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest correct config for each shape.

    With no budget, the search stops when more trials stop paying. Running it again resumes it.
    """
    started = time.monotonic()
    from tuner.bench.head_start import HeadStart

    if (trials is not None) + (duration is not None) + exhaustive > 1:
        raise TunerError("give only one of --trials, --time and --exhaustive")
    options.check_positive("--trials", trials)
    options.check_positive("--timeout", timeout)

    # The workers import torch while this process finds the card and imports the rest.
    with _resumable(), HeadStart(gpu) as early:
        from tuner.bench.cards import choose_card
        from tuner.bench.workshop import Workshop, default_timeout
        from tuner.workload.duration import parse_duration
        from tuner.workload.targets import read_plan

        seconds = None if duration is None else parse_duration(duration)
        card = choose_card(gpu)
        plan = read_plan(target, card.gpu.arch, shape or [], shapes, dtype or [])
        if trials is None and seconds is None and not exhaustive:
            trials, seconds = plan.trials, plan.seconds
        if timeout is None and seconds is not None:  # one hang must not use up the budget
            timeout = min(default_timeout(card), max(2.0, seconds / 4))

        with Workshop(card, timeout, seed, early) as shop:
            from tuner.cli.tuning import Tuning
            from tuner.search.loop import Budget

            budget = Budget(trials, None if seconds is None else started + seconds, exhaustive)
            tuning = Tuning(shop, "exhaustive" if exhaustive else sampler, seed, started)
            succeeded = tuning.run(plan.jobs, budget, as_json)
    raise typer.Exit(0 if succeeded else 1)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. Finished trials are kept, and the same command resumes.", "yellow")
        raise typer.Exit(130) from None
