"""`tuner export`: winners to config files or a Python module, or trials to a landscape."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli.commands.show import GpuFilter
from tuner.cli.options import Json
from tuner.cli.render.console import note, print_json, say
from tuner.cli.render.progress import Progress
from tuner.core.gpu import INTERPRETER

if TYPE_CHECKING:
    from tuner.api.export import WrittenFile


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
    from tuner.api.export import export_kernel

    done = export_kernel(
        kernel,
        gpu,
        output=output,
        format=form.value,
        max_configs=max_configs,
        replace=replace,
        allow_unwell=allow_unwell,
        observer=Progress(),
        on_file=lambda file: None if as_json else _print_file(file, kernel, form),
    )
    if any(file.gpu == INTERPRETER.name for file in done.files):
        note("Those were tuned on the interpreter, so no GPU will use them.")
    if as_json:
        print_json(done.to_json())
    if not done.files:
        note(f"Nothing was exported: {kernel} has no winner to publish.")
        raise typer.Exit(1)
    if done.hint:
        note(done.hint)


def _print_file(file: "WrittenFile", kernel: str, form: Format) -> None:
    if form is Format.landscape:
        say(f"Wrote {file.entries} {'trial' if file.entries == 1 else 'trials'} to {file.path}")
        return
    if "configs" in file.details:
        from tuner.cli.render.shares import print_shares

        print_shares(file.gpu, file.details)
    kept = f" ({file.entries - file.exported} kept from the file)" if file.entries > file.exported else ""
    whose = f" for {file.gpu}" if form is Format.python else ""
    say(f"Wrote {file.entries} {'entry' if file.entries == 1 else 'entries'}{whose}{kept} to {file.path}")
    if "backend" in file.details and file.exported:
        own = file.details["backend"] == "vllm"
        say("Measured on vLLM's own kernel." if own else f"Measured on {kernel}'s own kernel, not on {form}'s.")
