"""`tuner capture` and `tuner run`. Standard output is the program's, so both write only to stderr."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.core.errors import TunerError

Command = Annotated[list[str], typer.Argument(metavar="COMMAND", help="The program as you would run it, after --.")]
# Whatever follows the program's name is the program's, even with no `--` before it.
PASS_THROUGH = {"allow_interspersed_args": False}
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


def capture(
    command: Command,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NAME.capture", help="The folder to write.")],
    max_size: Annotated[str, typer.Option("--max-size", metavar="SIZE", help="The most data to record.")] = "8GB",
    max_shapes: Annotated[int, typer.Option("--max-shapes", metavar="N", help="Of each kernel, to record.")] = 16,
    launches_only: options.LaunchesOnly = False,
) -> None:
    """Run a program, and record the Triton kernels that it launches and the host functions that launch them.

    Its output and exit code pass through. The capture is a TARGET for search and check.
    """
    from tuner.api.capture import capture_program
    from tuner.cli.render.launches import note_capture
    from tuner.workload.kernel_target import user_path

    folder = user_path(str(output), Path()).resolve()
    result = capture_program(command, folder, _parse_size(max_size), max_shapes, launches_only)
    note_capture(result, folder, output)
    raise typer.Exit(result.exit_code)


def run(
    command: Command,
    exact: Annotated[
        bool, typer.Option("--exact", help="Keep to the tuned shapes; others run as without pins.")
    ] = False,
    misses: Annotated[
        Path | None, typer.Option("--misses", metavar="NAME.capture", help="Record the launches that had no pin.")
    ] = None,
) -> None:
    """Run a program with the winners of its capture pinned.

    Its output and exit code pass through. Pins come from $TUNER_CONFIG_DIR, then from the store. A shape that was
    not tuned takes a config from the nearest one that was, where that is safe.
    """
    from tuner.api.capture import run_pinned
    from tuner.workload.kernel_target import user_path

    exit_code, report = run_pinned(command, exact, misses and user_path(str(misses), Path()))
    report.print()
    raise typer.Exit(exit_code)


def _parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])i?)?b?", text.strip().lower())
    if size is None or not float(size[1]):
        raise TunerError(f"--max-size must be a size such as 500MB or 8GB, not {text!r:.40}")
    return int(float(size[1]) * 2 ** _UNITS[size[2] or ""])
