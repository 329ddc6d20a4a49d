"""`tuner report`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.commands.show import GpuFilter
from tuner.cli.options import Json
from tuner.core.errors import TunerError

_NAME = "report.html"


def report(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[KERNEL|FILE]", help="A kernel in the store, or a landscape. Default: all the store."),
    ] = None,
    gpu: GpuFilter = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Or a folder.")] = Path(_NAME),
    example: Annotated[bool, typer.Option("--example", help="Report a search that was recorded on an H100.")] = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page of charts, which works offline."""
    from tuner.analysis.report import landscape_sections, store_sections
    from tuner.cli.render.console import note, print_json, say, warn
    from tuner.core import settings
    from tuner.core.files import write_atomically
    from tuner.core.result import FORMAT
    from tuner.export.configs import output_path
    from tuner.formats.landscape import read_landscape
    from tuner.tracking.address import Address
    from tuner.tracking.reader import read_runs
    from tuner.tracking.selection import matching_gpus, standings
    from tuner.workload.kernel_target import user_path

    path = output_path(output)
    if output.is_dir() or not (output.suffix or output.exists()):
        path = output_path(output / _NAME)
    elif output.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise TunerError(f"{output} exists and is no web page; name an .html file with -o")
    try:
        page = import_module("tuner.dashboards.report")
    except ModuleNotFoundError as error:
        raise TunerError(f"the report needs {error.name}; install it, or copy the store to another machine") from None
    if example:
        if source or gpu:
            raise TunerError("--example takes no kernel, file or --gpu")
        sections = import_module("tuner.dashboards.example").sections()
    elif source and source.lower().endswith((".csv", ".tsv", ".gz")):
        trials = read_landscape(user_path(source, Path()))
        gpus = matching_gpus(gpu, {trial.task.gpu for trial in trials})
        sections = landscape_sections(trial for trial in trials if trial.task.gpu in gpus)
    else:
        store = settings.store_dir()
        if not (found := standings(read_runs(store, warn), source, gpu)):
            raise TunerError(
                f"there are no results in {Address.of(store)}; first run: tuner search {source or 'KERNEL'}"
            )
        sections = store_sections(found, store, warn)
    write_atomically(path, page.render(sections).encode(errors="replace"))
    notes = list(dict.fromkeys(f"{section.name}: {text}" for section in sections for text in section.notes))
    for text in notes:
        note(text)
    shapes = sum(len(section.results) for section in sections)
    if as_json:
        print_json({"format": FORMAT, "path": str(path), "sections": len(sections), "shapes": shapes, "notes": notes})
    else:
        say(f"Wrote a report of {shapes:,} shape{'s' * (shapes != 1)} to {path}")
