"""`tuner compare`."""

from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.render.console import note, print_json
from tuner.cli.render.progress import Progress
from tuner.core.errors import TunerError

_SIDE = "A config file, a GPU such as h100, a Triton version such as 3.6, a search's id, latest or previous."


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, typer.Argument(metavar="B", help="Likewise.")],
    kernel: Annotated[
        str | None,
        typer.Option("--kernel", metavar="NAME", help="Only this kernel of the store's results."),
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit 1 if B is slower on a shape, or has lost its winner.")
    ] = False,
    tolerance: Annotated[
        str | None, typer.Option("--tolerance", metavar="PERCENT", help="How much slower B may be. Default: noise.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what changed from A to B, and whether it is beyond noise."""
    from tuner.api.records import compare_results
    from tuner.cli.render.changes import print_changes

    if markdown and as_json:
        raise TunerError("give only one of --markdown and --json")
    comparison = compare_results(a, b, kernel, Progress(), tolerance)
    if as_json:
        print_json(comparison.to_json())
    else:
        print_changes(comparison.a, comparison.b, comparison.changes, markdown)
    if fail_on_regression and (lost := comparison.regressions):
        note(f"{len(lost)} of {len(comparison.changes)} shapes have regressed from A to B.", "red")
        raise typer.Exit(1)
