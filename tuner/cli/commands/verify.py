"""`tuner verify`."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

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
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Also exit 1 if an entry has lost ground since it was tuned.")
    ] = False,
    tolerance: Annotated[
        str | None, typer.Option("--tolerance", metavar="PERCENT", help="How much slower it may be. Default: 10.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Gate and time exported configs again, on this card and Triton.

    Exits 1 if an entry is wrong, was tuned for other source code, or loses to the default. Nothing is stored.
    """
    from tuner.api.verify import verify_configs
    from tuner.cli.render.table import Row, print_rows
    from tuner.formats.capture import split_target

    found = verify_configs(
        target,
        gpu,
        seed=seed,
        timeout=timeout,
        jobs=jobs,
        fail_on_regression=fail_on_regression,
        tolerance=tolerance,
        observer=Progress(),
    )
    rows = [Row(each.result, each.to_json() | {"file": str(path)}) for path, each in found]
    print_rows(rows, as_json)
    entries = [row.extra for row in rows if not row.extra["range"]]
    again = f"tuner search {shlex.quote(target) if target and split_target(target) else 'FILE'}"
    _note_trends([entry for entry in entries if entry["verdict"] == "ok"], len(entries), again)
    counted = "entries" if len(entries) == len(rows) else "entries and shapes drawn from ranges"
    faults = Counter(row.extra["verdict"] for row in rows if row.result.status == "failed")
    if not faults:
        note(f"{len(rows)} of {len(rows)} {counted} hold.", "green")
        return
    causes = ", ".join(f"{count} {verdict}" for verdict, count in faults.most_common())
    note(f"{faults.total()} of {len(rows)} {counted} fail: {causes}. To tune them again: {again}", "red")
    raise typer.Exit(1)


def _note_trends(passed: Sequence[Mapping[str, Any]], total: int, again: str) -> None:
    if unknown := sum(entry["slowdown"] is None for entry in passed):
        note(
            f"Whether {unknown} of {total} entries have lost ground is unknown: their file has no probe's time for "
            f"them. To record one: {again}, then tuner export",
            "yellow",
        )
    if lost := [entry["slowdown"] for entry in passed if entry["regressed"]]:
        note(
            f"{len(lost)} of {total} entries have lost ground, and take up to {max(lost) - 1:.0%} longer than when "
            "they were tuned. To exit 1 on that, add --fail-on-regression.",
            "yellow",
        )
