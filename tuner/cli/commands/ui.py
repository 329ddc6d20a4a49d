"""`tuner ui`."""

import shlex
import signal
from contextlib import suppress
from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.render.console import note, print_json, say
from tuner.cli.render.progress import Progress

_TITLES = {"runs": "All runs:", "compare": "Side by side:", "curves": "Best so far:"}


def ui(
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", help="On 127.0.0.1. Default: 5000, or else any free one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Open the store in MLflow's UI, until Ctrl-C."""
    from tuner.api.records import open_ui
    from tuner.core.result import FORMAT

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), open_ui(port, Progress()) as (links, journal, server):
        if as_json:
            print_json({"format": FORMAT, "links": links})
        else:
            for name, link in links.items():
                say(f"{_TITLES[name]:<14}{link}")
        note("Filter the runs with, for example: tags.kernel = 'matmul' and tags.`shape.M` = '16'")
        if journal.exists():
            note(f"For every trial: pip install optuna-dashboard && optuna-dashboard {shlex.quote(str(journal))}")
        if server:
            note("Ctrl-C stops it.")
            server.serve()
