"""`tuner compare`."""

from functools import cache
from typing import Annotated

import typer

from tuner.cli.options import Json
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
    from tuner.analysis.compare import changes, read_side
    from tuner.cli.render.changes import print_changes
    from tuner.cli.render.console import print_json, warn
    from tuner.core import settings
    from tuner.core.result import FORMAT
    from tuner.tracking.reader import read_runs

    if markdown and as_json:
        raise TunerError("give only one of --markdown and --json")
    stored = cache(lambda superseded: read_runs(settings.store_dir(), warn, superseded))
    old, new = read_side(a, kernel, stored), read_side(b, kernel, stored)
    found = changes(old, new)
    if as_json:
        about = [{"kind": s.kind, "name": s.name, "gpu": s.gpu, "triton": s.triton} for s in (old, new)]
        print_json({"format": FORMAT, "a": about[0], "b": about[1], "results": [each.to_json() for each in found]})
    else:
        print_changes(old, new, found, markdown)
