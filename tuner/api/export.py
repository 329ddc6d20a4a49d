"""Wires one export of winners together: the store, the files and the terminal."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tuner.cli.render.console import note, print_json, say, warn
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.gpu import INTERPRETER
from tuner.core.result import FORMAT
from tuner.export.configs import FALLBACK, Export, export_configs, folders_read, output_path
from tuner.export.template import template_target
from tuner.tracking.address import Address
from tuner.tracking.reader import read_runs
from tuner.tracking.selection import namesake_sources, standings

if TYPE_CHECKING:
    from tuner.cli.render.shares import Limiter


@dataclass(frozen=True)
class Options:
    output: Path | None
    as_python: bool
    max_configs: int | None
    replace: bool
    allow_unwell: bool
    as_json: bool


def publish(kernel: str, gpu: str | None, options: Options) -> None:
    store = settings.store_dir()
    runs = read_runs(store, warn)
    if not (found := standings(runs, kernel, gpu)):
        raise TunerError(f"{kernel} has no results in {Address.of(store)}; first run: tuner search {kernel}")
    owner, limiter = found[0].owner, None
    read = folders_read(owner, kernel)
    place = output_path(options.output or next(iter(read), FALLBACK))
    if options.max_configs:
        from tuner.cli.render.shares import Limiter  # Optuna and SciPy take a second that a plain export need not

        limiter = Limiter(options.max_configs, template_target(owner, kernel), store, options.allow_unwell)
    how: dict[str, Any] = {"replace": options.replace, "allow_unwell": options.allow_unwell, "limit": limiter}
    if options.as_python:
        from tuner.export.python_module import export_python, module_path

        done = export_python(found, module_path(place, owner.kernel), template_target(owner, kernel), **how)
        files = [_tell(export, limiter, options.as_json) for export in done]
    else:
        foreign, done, files = namesake_sources(runs, owner), [], []
        for standing in found:
            done.append(export_configs(standing, place, foreign_sources=foreign, **how))
            files.append(_tell(done[-1], limiter, options.as_json))
    if options.as_json:
        warnings = [warning for export in done for warning in export.warnings]
        print_json({"format": FORMAT, "kernel": owner.kernel, "files": [*filter(None, files)], "warnings": warnings})
    if not any(files):
        note(f"Nothing was exported: {kernel} has no winner to publish.")
        raise typer.Exit(1)
    if place not in read and not options.as_python:
        note(f"For {owner.kernel} to use them: export TUNER_CONFIG_DIR={shlex.quote(str(place))}")


def _tell(done: Export, limiter: "Limiter | None", as_json: bool) -> dict[str, Any] | None:
    """Says what was written for one GPU, and returns that for the JSON."""
    if limiter and done.path:
        done.warnings += limiter.warnings(done.gpu)
    for warning in done.warnings:
        warn(warning)
    if done.path is None:
        return None
    if not as_json:
        if limiter:
            limiter.print(done.gpu)
        kept = f" ({done.entries - done.exported} kept from the file)" if done.entries > done.exported else ""
        whose = f" for {done.gpu}" if done.path.suffix == ".py" else ""
        say(f"Wrote {done.entries} {'entry' if done.entries == 1 else 'entries'}{whose}{kept} to {done.path}")
    if done.gpu == INTERPRETER.name:
        note("Those were tuned on the interpreter, so no GPU will use them.")
    file = {"path": str(done.path), "gpu": done.gpu, "entries": done.entries, "exported": done.exported}
    return file | {"backup": done.backup and str(done.backup)} | (limiter.to_json(done.gpu) if limiter else {})
