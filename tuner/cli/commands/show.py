"""`tuner show`: the winners in MLflow."""

from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.render.console import note, warn
from tuner.core import settings

GpuFilter = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="Only this GPU, such as h100 or cpu. Default: all.")
]


def show(
    kernel: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="A name, file.py:name or module:name. Default: all.")
    ] = None,
    gpu: GpuFilter = None,
    as_json: Json = False,
) -> None:
    """Show the winners that searches have recorded."""
    from tuner.cli.render.table import Row, print_rows
    from tuner.core.text import reading_order
    from tuner.tracking.address import Address
    from tuner.tracking.reader import read_runs
    from tuner.tracking.selection import standings

    store = settings.store_dir()
    found = standings(read_runs(store, warn), kernel, gpu)
    rows = []
    for standing in found:
        for run in sorted(standing.runs, key=lambda run: reading_order(run.result.task)):
            extra = {
                "target": standing.owner.target,
                "source": run.origin.source,
                "triton": run.origin.triton,
                "run_id": run.mlflow_id,
                "search_id": run.search_id,
                "rejected_omitted": run.rejected_omitted,
            }
            rows.append(Row(run.result, extra))
    print_rows(rows, as_json)
    for standing in found:
        if standing.outdated:
            note(
                f"{standing.owner.kernel} on {standing.gpu}: not showing {standing.outdated} of the shapes, "
                "which were searched only for earlier source code"
            )
    if not found:
        note(f"No results in {Address.of(store)} yet. To make some: tuner search {kernel or 'KERNEL'}")
