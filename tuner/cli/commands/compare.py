"""`tuner compare`."""

from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.render.console import print_json
from tuner.cli.render.progress import Progress
from tuner.core.errors import TunerError

_SIDE = "A config file, a GPU such as h100, a search's id, or the search that is latest or previous."


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, typer.Argument(metavar="B", help="Likewise.")],
    kernel: Annotated[
        str | None, typer.Option("--kernel", metavar="NAME", help="Only this kernel of a GPU or a search.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: Json = False,
) -> None:
    """Show what changed from A to B, and whether it is beyond noise."""
    from tuner.api.records import compare_results
    from tuner.cli.render.changes import print_changes

    if markdown and as_json:
        raise TunerError("give only one of --markdown and --json")
    comparison = compare_results(a, b, kernel, Progress())
    if as_json:
        print_json(comparison.to_json())
    else:
        print_changes(*comparison, markdown)
