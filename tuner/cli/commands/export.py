"""`tuner export`: winners to config files or a Python module, or trials to a landscape."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.commands.show import GpuFilter
from tuner.cli.options import Json, check_positive
from tuner.cli.render.console import note, print_json, say, warn
from tuner.core import settings
from tuner.core.errors import TunerError


class Format(StrEnum):
    tuner = "tuner"
    python = "python"
    vllm = "vllm"
    sglang = "sglang"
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
            help="Default: $TUNER_CONFIG_DIR, else configs/ beside your template, else ./configs. "
            "For vllm and sglang: ./moe-configs.",
        ),
    ] = None,
    form: Annotated[
        Format,
        typer.Option(
            "--format",
            help="Config files; a lookup module with no dependencies; vLLM's or SGLang's files for a mixture of "
            "experts; or every trial as CSV.",
        ),
    ] = Format.tuner,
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
    elif form in (Format.vllm, Format.sglang):
        if max_configs:
            raise TunerError(f"--max-configs does not apply to --format {form}")
        _moe(kernel, gpu, form.value, output or Path("moe-configs"), replace, allow_unwell, as_json)
    else:
        from tuner.api.export import Options, publish

        publish(kernel, gpu, Options(output, form is Format.python, max_configs, replace, allow_unwell, as_json))


def _moe(
    kernel: str, gpu: str | None, engine: str, output: Path, replace: bool, allow_unwell: bool, as_json: bool
) -> None:
    from tuner.core.gpu import INTERPRETER
    from tuner.core.result import FORMAT
    from tuner.export.configs import output_path
    from tuner.export.moe import FOLDER_VARIABLES, export_moe
    from tuner.tracking.address import Address
    from tuner.tracking.reader import read_runs
    from tuner.tracking.selection import standings

    store, folder = settings.store_dir(), output_path(output)
    if not (found := standings(read_runs(store, warn), kernel, gpu)):
        raise TunerError(f"{kernel} has no results in {Address.of(store)}; first run: tuner search {kernel}")
    files, warnings = [], []
    for standing in found:
        written, problems = export_moe(standing, engine, folder, replace=replace, allow_unwell=allow_unwell)
        files += written
        warnings += problems
        for problem in problems:
            warn(problem)
        for file in () if as_json else written:
            kept = f" ({file.entries - file.exported} kept from the file)" if file.entries > file.exported else ""
            whose = "vLLM's own kernel" if file.backend == "vllm" else f"{kernel}'s own kernel, not on {engine}'s"
            say(f"Wrote {file.entries} {'entry' if file.entries == 1 else 'entries'}{kept} to {file.path}")
            say(f"Measured on {whose}.")
        if written and standing.gpu == INTERPRETER.name:
            note("Those were tuned on the interpreter, so no GPU will use them.")
    if as_json:
        listed = [vars(file) | {"path": str(file.path), "backup": file.backup and str(file.backup)} for file in files]
        print_json({"format": FORMAT, "kernel": found[0].owner.kernel, "files": listed, "warnings": warnings})
    if not files:
        note(f"Nothing was exported: {kernel} has no winner to publish.")
        raise typer.Exit(1)
    note(f"For {engine} to use them: export {FOLDER_VARIABLES[engine]}={shlex.quote(str(folder))}")


def _landscape(kernel: str, gpu: str | None, output: Path | None, as_json: bool) -> None:
    from tuner.core.result import FORMAT
    from tuner.export.configs import FALLBACK, folders_read, output_path
    from tuner.export.landscape import landscape_path, latest_trials
    from tuner.formats.landscape import write_landscape
    from tuner.search.journal import Journal
    from tuner.tracking.reader import deliver_waiting

    store = settings.store_dir()
    deliver_waiting(store, warn)
    owner, trials = latest_trials(Journal(store).read() if store.is_dir() else [], kernel, gpu)
    if owner is None:
        raise TunerError(f"{kernel} has no trials in {store}; first run: tuner search {kernel}")
    path = output_path(landscape_path(output or next(iter(folders_read(owner, kernel)), FALLBACK), owner.kernel))
    write_landscape(path, trials)
    if as_json:
        files = [{"path": str(path), "trials": len(trials)}]
        print_json({"format": FORMAT, "kernel": owner.kernel, "files": files, "warnings": []})
    else:
        say(f"Wrote {len(trials)} {'trial' if len(trials) == 1 else 'trials'} to {path}")
