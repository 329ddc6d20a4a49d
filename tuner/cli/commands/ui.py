"""`tuner ui`."""

import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.render.console import note, print_json, say, warn
from tuner.core import settings
from tuner.core.errors import TunerError

_TITLES = {"runs": "All runs:", "compare": "Side by side:", "curves": "Best so far:"}


def ui(
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", help="On 127.0.0.1. Default: 5000, or else any free one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Open the store in MLflow's UI, until Ctrl-C."""
    from tuner.tracking.address import Address
    from tuner.tracking.links import links
    from tuner.tracking.reader import read_runs, share_view
    from tuner.tracking.server import Server

    store = settings.store_dir()
    address, runs = Address.of(store), read_runs(store, warn)
    if not runs:
        raise TunerError(f"there are no results in {address} yet; first run: tuner search KERNEL")
    if address.uri.startswith(("http://", "https://")):
        note("MLFLOW_TRACKING_URI names a server, which has its own UI.")
        _print_links(links(str(address).rstrip("/"), share_view(store), runs), store, as_json)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Server(address, port) as server:
        note(f"Starting MLflow on {address}")
        experiment = share_view(store)
        server.wait_until_ready()
        _print_links(links(server.url, experiment, runs), store, as_json)
        note("Ctrl-C stops it.")
        server.serve()


def _print_links(found: dict[str, str], store: Path, as_json: bool) -> None:
    from tuner.core.result import FORMAT
    from tuner.search.journal import FILE_NAME

    if as_json:
        print_json({"format": FORMAT, "links": found})
    else:
        for name, link in found.items():
            say(f"{_TITLES[name]:<14}{link}")
    sys.stdout.flush()
    note("Filter the runs with, for example: tags.kernel = 'matmul' and tags.`shape.M` = '16'")
    if (store / FILE_NAME).exists():
        note(f"For every trial: pip install optuna-dashboard && optuna-dashboard {shlex.quote(str(store / FILE_NAME))}")
