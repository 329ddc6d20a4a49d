"""`tuner verify`."""

from collections import Counter
from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.render.console import note
from tuner.cli.render.progress import Progress


def verify(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE|TARGET]",
            help="A config file, a folder of them, or a kernel. Default: $TUNER_CONFIG_DIR, else ./configs.",
        ),
    ] = None,
    gpu: options.Gpu = "auto",
    seed: options.Seed = 0,
    timeout: options.Timeout = None,
    jobs: options.Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Gate and time exported configs again, on this card and Triton.

    Exits 1 if an entry is wrong, was tuned for other source code, or loses to the default. Nothing is stored.
    """
    from tuner.api.verify import verify_configs
    from tuner.cli.render.table import Row, print_rows

    found = verify_configs(target, gpu, seed=seed, timeout=timeout, jobs=jobs, observer=Progress())
    rows = [Row(each.result, {"verdict": each.verdict, "file": str(path)}) for path, each in found]
    print_rows(rows, as_json)
    faults = Counter(row.extra["verdict"] for row in rows if row.result.status == "failed")
    if not faults:
        note(f"{len(rows)} of {len(rows)} entries hold.", "green")
        return
    causes = ", ".join(f"{count} {verdict}" for verdict, count in faults.most_common())
    note(f"{faults.total()} of {len(rows)} entries fail: {causes}. To tune them again: tuner search FILE", "red")
    raise typer.Exit(1)
