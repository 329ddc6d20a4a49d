"""`tuner show`: the winners in MLflow."""

from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.render.console import note
from tuner.cli.render.progress import Progress

GpuFilter = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="Only this GPU, such as h100 or cpu. Default: all.")
]


def show(
    kernel: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="A name, file.py:name or module:name. Default: all.")
    ] = None,
    gpu: GpuFilter = None,
    why: Annotated[
        bool, typer.Option("--why", help="Set each winner beside the default and its rivals, and the card's limit.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the winners that searches have recorded."""
    from tuner.api.records import latest_results, store_name
    from tuner.cli.render.table import Row, print_rows
    from tuner.cli.render.why import print_why

    found = latest_results(kernel, gpu, Progress())
    rows = [Row(*pair) for latest in found for pair in latest.results()]
    if why and not as_json:
        print_why(rows)
    else:
        print_rows(rows, as_json, [run.result for latest in found for run in latest.ranges])
    for latest in found:
        for shapes in latest.left_out():
            note(f"{latest.template.kernel} on {latest.gpu}: not showing {shapes}")
    if not found:
        note(f"No results in {store_name()} yet. To make some: tuner search {kernel or 'KERNEL'}")
