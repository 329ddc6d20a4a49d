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
    from tuner.api.replay import replay as replay_landscape
    from tuner.cli.render.console import note, say
    from tuner.cli.render.progress import Progress
    from tuner.cli.render.table import Row, print_rows

    with Progress() as progress:
        replayed = replay_landscape(file, trials, seed, sampler, progress)
    print_rows([Row(each.result, {"optimum_us": each.optimum_us, "share": each.share}) for each in replayed], as_json)
    if shares := [each.share for each in replayed if each.share is not None]:
        line = (
            f"Replayed, not measured. Share of the optimum: {fmean(shares):.3f} on average, {min(shares):.3f} at worst."
        )
        (note if as_json else say)(line, "bold")
    raise typer.Exit(0 if all(each.result.status == "ok" for each in replayed) else 1)
