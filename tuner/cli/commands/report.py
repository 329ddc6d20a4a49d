"""`tuner report`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.commands.show import GpuFilter
from tuner.cli.options import Json
from tuner.cli.render.console import note, print_json, say
from tuner.cli.render.progress import Progress

_OUTPUT = Path("report.html")


def report(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[KERNEL|FILE]", help="A kernel in the store, or a landscape. Default: all the store."),
    ] = None,
    gpu: GpuFilter = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="An .html file, or a folder.")
    ] = _OUTPUT,
    example: Annotated[bool, typer.Option("--example", help="Report searches from an H100 and an H200.")] = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page of charts, which works offline."""
    from tuner.api.report import write_report

    done = write_report(source, gpu, output, example, Progress())
    for text in done["notes"]:
        note(text)
    if as_json:
        print_json(done)
    else:
        say(f"Wrote a report of {done['shapes']:,} shape{'s' * (done['shapes'] != 1)} to {done['path']}")
