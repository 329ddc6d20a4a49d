"""Assembles the commands. Each imports what it needs when it runs, so that `--help` is quick."""

import gc
import io
import sys
from typing import Annotated

import typer

import tuner
from tuner.cli.commands.capture import PASS_THROUGH, capture, run
from tuner.cli.commands.check import check
from tuner.cli.commands.compare import compare
from tuner.cli.commands.doctor import doctor
from tuner.cli.commands.export import export
from tuner.cli.commands.kernels import kernels
from tuner.cli.commands.optimize import optimize
from tuner.cli.commands.replay import replay
from tuner.cli.commands.report import report
from tuner.cli.commands.search import search
from tuner.cli.commands.show import show
from tuner.cli.commands.ui import ui
from tuner.cli.commands.verify import verify
from tuner.cli.render.console import error
from tuner.core.errors import TunerError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (search, check, replay, show, export, verify, compare, report, ui, kernels, doctor):
    app.command()(command)
for runs_program in (optimize, capture, run):
    app.command(context_settings=PASS_THROUGH)(runs_program)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(tuner.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the fastest correct config of a GPU kernel, record it, and export it as JSON."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    try:
        app(prog_name="tuner")
    except TunerError as problem:
        error(str(problem))
        sys.exit(2)
    finally:
        gc.freeze()  # a last sweep over thousands of trials would delay the exit
