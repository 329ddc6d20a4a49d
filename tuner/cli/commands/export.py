"""`tuner export`: winners to config files or a Python module, or trials to a landscape."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli.commands.show import GpuFilter
from tuner.cli.options import Bitwise, Json, Objective, Timing
from tuner.cli.render.console import error, note, print_json, say
from tuner.cli.render.progress import Progress
from tuner.core.errors import TunerError
from tuner.core.goal import Goal
from tuner.core.gpu import INTERPRETER

if TYPE_CHECKING:
    from tuner.api.export import Export, WrittenFile


class Format(StrEnum):
    tuner = "tuner"
    python = "python"
    vllm = "vllm"
    sglang = "sglang"
    landscape = "landscape"


def export(
    kernel: Annotated[
        str | None,
        typer.Argument(
            metavar="[KERNEL]", help="A name, file.py:name or module:name. Default: all that the last search tuned."
        ),
    ] = None,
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
        Format | None,
        typer.Option(
            "--format",
            help="Config files; a lookup module with no dependencies; vLLM's or SGLang's files; or every "
            "trial as CSV. Default: tuner, or the engine's after a search with --engine.",
        ),
    ] = None,
    max_configs: Annotated[
        int | None,
        typer.Option("--max-configs", metavar="N", help="Share at most N configs among the shapes. Needs the card."),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an existing file; do not merge.")] = False,
    allow_unwell: Annotated[bool, typer.Option("--allow-unwell", help="Include winners from an unwell card.")] = False,
    timing: Timing = None,
    objective: Objective = None,
    bitwise: Bitwise = None,
    as_json: Json = False,
) -> None:
    """Write a kernel's winners to the JSON files that it reads when it is called.

    One export holds the winners of one goal: the one that the flags name, or else that of the kernel's last search.
    """
    from tuner.api.export import export_each, export_kernel
    from tuner.api.records import called_by_backward, last_searched

    flags = {"timing": timing, "objective": objective, "bitwise": bitwise}
    goal = None if set(flags.values()) == {None} else Goal.named_in(flags)

    def export_one(name: str, goal: Goal | None) -> "Export":
        return export_kernel(
            name,
            gpu,
            output=output,
            format=form and form.value,
            max_configs=max_configs,
            replace=replace,
            allow_unwell=allow_unwell,
            goal=goal,
            observer=Progress(),
            on_file=lambda file: None if as_json else _print_file(file, name, form),
        )

    names = last_searched(gpu) if kernel is None else [kernel]
    if kernel is None:
        note(f"The last search tuned {', '.join(names)}.")
    is_one_file = output and output.name.lower().endswith((".py", ".csv", ".csv.gz"))
    if kernel and form in (None, Format.tuner, Format.python) and not is_one_file:
        names += called_by_backward(kernel, gpu)
    if names[1:] and is_one_file:
        raise TunerError(f"{output} can hold only one kernel; name the kernel, or give -o a folder")
    exports = export_each(names, export_one, goal, error, forward=kernel)
    if any(file.gpu == INTERPRETER.name for done in exports for file in done.files):
        note("Those were tuned on the interpreter, so no GPU will use them.")
    if as_json:
        print_json(_joined([done.to_json() for done in exports]))
    for done in exports:
        if not done.files:
            note(f"Nothing was exported: {done.kernel} has no winner to publish.")
    lines = [line for done in exports if done.files and done.hint for line in done.hint.splitlines()]
    for line in reversed(dict.fromkeys(reversed(lines))):  # a line that several share comes once, at its last place
        note(line)
    if len(exports) < len(names) or not all(done.files for done in exports):
        raise typer.Exit(2 if len(exports) < len(names) else 1)


def _joined(exports: list[dict[str, Any]]) -> dict[str, Any]:
    files = [file | {"kernel": done["kernel"]} for done in exports for file in done["files"]]
    warnings = [text for done in exports for text in done["warnings"]]
    return exports[0] | {"kernel": None, "files": files, "warnings": warnings} if exports[1:] else exports[0]


def _print_file(file: "WrittenFile", kernel: str, form: Format | None) -> None:
    from tuner.cli.render.ranges import range_lines

    if form is Format.landscape:
        say(f"Wrote {file.entries} {'trial' if file.entries == 1 else 'trials'} to {file.path}")
        return
    if "configs" in file.details:
        from tuner.cli.render.shares import print_shares

        print_shares(file.gpu, file.details)
    kept = f" ({file.entries - file.exported} kept from the file)" if file.entries > file.exported else ""
    whose = f" for {file.gpu}" if form is Format.python else ""
    say(f"Wrote {file.entries} {'entry' if file.entries == 1 else 'entries'}{whose}{kept} to {file.path}")
    for line in range_lines(file.details.get("ranges", ())):
        say(f"  {line}")
    if "backend" in file.details and file.exported:
        owner = {"vllm": "vLLM", "sglang": "SGLang"}.get(file.details["backend"])
        say(f"Measured on {owner}'s own kernel." if owner else f"Measured on {kernel}'s own kernel, not on {form}'s.")
