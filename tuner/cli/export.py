"""`tuner export`: winners to config files, or trials to a landscape."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.console import note, print_json, say, warn
from tuner.cli.options import Json, check_positive
from tuner.cli.show import GpuFilter
from tuner.core import settings
from tuner.core.errors import TunerError

FORMAT = 1
_FALLBACK = Path("configs")


class Format(StrEnum):
    tuner = "tuner"
    landscape = "landscape"


def export(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="A name, file.py:name or module:name.")],
    gpu: GpuFilter = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Default: $TUNER_CONFIG_DIR, else configs/ beside your template, else ./configs.",
        ),
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="Config files, or every trial as CSV.")] = Format.tuner,
    max_configs: Annotated[
        int | None,
        typer.Option("--max-configs", metavar="N", help="Share at most N configs among the shapes. Needs the card."),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an existing file; do not merge.")] = False,
    allow_unwell: Annotated[bool, typer.Option("--allow-unwell", help="Include winners from an unwell card.")] = False,
    as_json: Json = False,
) -> None:
    """Write a kernel's winners to the JSON files that it reads when it is called."""
    check_positive("--max-configs", max_configs)
    if form is Format.landscape:
        if max_configs:
            raise TunerError("a landscape holds every trial, so --max-configs does not apply")
        _landscape(kernel, gpu, output, as_json)
    else:
        _configs(kernel, gpu, output, max_configs, replace, allow_unwell, as_json)


def _configs(
    kernel: str, gpu: str | None, output: Path | None, most: int | None, replace: bool, unwell: bool, as_json: bool
) -> None:
    from tuner.core.gpu import INTERPRETER
    from tuner.export.configs import export_configs
    from tuner.export.destination import folders_read
    from tuner.tracking.address import Address
    from tuner.tracking.reader import read_runs
    from tuner.tracking.selection import namesake_sources, standings

    store = settings.store_dir()
    runs = read_runs(store, warn)
    if not (found := standings(runs, kernel, gpu)):
        raise TunerError(f"{kernel} has no results in {Address.of(store)}; first run: tuner search {kernel}")
    owner = found[0].owner
    read, foreign = folders_read(owner, kernel), namesake_sources(runs, owner)
    directory = (output or next(iter(read), _FALLBACK)).resolve()
    files, warnings, limiter = [], [], None
    if most:
        from tuner.cli.shares import Limiter
        from tuner.export.template import template_target

        limiter = Limiter(most, template_target(owner, kernel), store, unwell)
    for standing in found:
        done = export_configs(
            standing, directory, replace=replace, allow_unwell=unwell, foreign_sources=foreign, limit=limiter
        )
        if limiter and done.path:
            done.warnings += limiter.warnings(done.gpu)
        for warning in done.warnings:
            warn(warning)
        warnings += done.warnings
        if done.path is None:
            continue
        counts = {"entries": done.entries, "exported": done.exported}
        counts |= limiter.to_json(done.gpu) if limiter else {}
        files.append({"path": str(done.path), "gpu": done.gpu, **counts, "backup": done.backup and str(done.backup)})
        if not as_json:
            if limiter:
                limiter.print(done.gpu)
            kept = f" ({done.entries - done.exported} kept from the file)" if done.entries > done.exported else ""
            say(f"Wrote {done.entries} {'entry' if done.entries == 1 else 'entries'}{kept} to {done.path}")
        if done.gpu == INTERPRETER.name:
            note("Those were tuned on the interpreter, so no GPU will use them.")
    if as_json:
        print_json({"format": FORMAT, "kernel": owner.kernel, "files": files, "warnings": warnings})
    if not files:
        note(f"Nothing was exported: {kernel} has no winner to publish.")
        raise typer.Exit(1)
    if directory not in read:
        note(f"For {owner.kernel} to use them: export TUNER_CONFIG_DIR={shlex.quote(str(directory))}")


def _landscape(kernel: str, gpu: str | None, output: Path | None, as_json: bool) -> None:
    from tuner.core.landscape import write_landscape
    from tuner.export.destination import folders_read
    from tuner.export.landscape import landscape_path, latest_trials
    from tuner.search.journal import Journal
    from tuner.tracking.reader import deliver_waiting

    store = settings.store_dir()
    deliver_waiting(store, warn)
    owner, trials = latest_trials(Journal(store).read() if store.is_dir() else [], kernel, gpu)
    if owner is None:
        raise TunerError(f"{kernel} has no trials in {store}; first run: tuner search {kernel}")
    path = landscape_path(output or next(iter(folders_read(owner, kernel)), _FALLBACK), owner.kernel).resolve()
    write_landscape(path, trials)
    if as_json:
        files = [{"path": str(path), "trials": len(trials)}]
        print_json({"format": FORMAT, "kernel": owner.kernel, "files": files, "warnings": []})
    else:
        say(f"Wrote {len(trials)} {'trial' if len(trials) == 1 else 'trials'} to {path}")
