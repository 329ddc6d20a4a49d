"""Exporting a template's recorded winners, or its trials, in any of the formats."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tuner.api.observer import Observer
from tuner.api.options import check_positive
from tuner.api.records import SILENT, store_name
from tuner.core import settings
from tuner.core.errors import TunerError, choices
from tuner.core.goal import Goal
from tuner.core.result import FORMAT, Origin
from tuner.export.configs import Options, export_configs, folders_read, output_path
from tuner.export.configs import WrittenFile as WrittenFile
from tuner.export.engine_layout import ENGINES, instructions
from tuner.export.engines import export_engine, own_engine
from tuner.export.landscape import export_landscape
from tuner.tracking.reader import read_runs
from tuner.tracking.selection import Selection, one_goal

FORMATS = ("tuner", "python", "vllm", "sglang", "landscape")


@dataclass
class Export:
    kernel: str
    format: str
    files: list[WrittenFile] = field(default_factory=list)  # empty if there was no winner
    warnings: list[str] = field(default_factory=list)
    goal: Goal | None = None  # of the winners
    hint: str | None = None  # lines that say what to do, if the files are not read where they are

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(file.path for file in self.files))

    def to_json(self) -> dict[str, Any]:
        files = [file.to_json() for file in self.files]
        if self.format == "landscape":
            files = [{"path": str(file.path), "trials": file.entries} for file in self.files]
        return {"format": FORMAT, "kernel": self.kernel, "files": files, "warnings": self.warnings}


def export_kernel(
    kernel: str,
    gpu: str | None = None,
    *,
    output: str | Path | None = None,
    format: str | None = None,
    max_configs: int | None = None,
    replace: bool = False,
    allow_unwell: bool = False,
    goal: Goal | None = None,
    origin: Origin | None = None,
    store: Path | None = None,
    observer: Observer = SILENT,
    on_file: Callable[[WrittenFile], None] = lambda file: None,
) -> Export:
    """Does what `tuner export` does, as in `export_kernel("softmax.py:softmax", output="configs").paths`.

    An `origin` says exactly which template is meant. `kernel` is then only what workers load, if they need to.
    With no `goal`, that of the template's last search is meant. With no `format`, an engine's own kernel gets that
    engine's, and any other `tuner`.
    """
    _check(format, max_configs)
    store, done = store or settings.store_dir(), Export(kernel, format or "tuner")
    typed = None if output is None else Path(output)

    def warn(text: str) -> None:
        done.warnings.append(text)
        observer.warn(text)

    def add(files: Iterable[WrittenFile]) -> None:
        for file in files:
            done.files.append(file)
            on_file(file)

    if format == "landscape":
        done.kernel, file = export_landscape(store, origin or kernel, gpu, goal, typed, warn)
        add([file])
        return done
    if not (found := Selection(read_runs(store, warn), origin or kernel, warn).latest(gpu)):
        raise TunerError(f"{kernel} has no results in {store_name(store)}; first run: tuner search {kernel}")
    in_order = sorted(found, key=lambda latest: max((run.id for run in latest.runs), default=""))
    done.goal = goal = one_goal([latest.origin.goal for latest in in_order], goal, found[0].template.kernel, warn)
    found = [latest for latest in found if latest.origin.goal == goal]
    template, options = found[0].template, Options(replace, allow_unwell, warn)
    done.kernel, read = template.kernel, folders_read(template)
    done.format = format = _format_for(template.kernel, own_engine(found[0]), format)
    _check(format, max_configs)
    if format in ENGINES:
        place = output_path(typed or Path("moe-configs"))
        add(file for latest in found for file in export_engine(latest, format, place, options))
        done.hint = "\n".join(instructions(format, {file.details["kind"] for file in done.files}, place))
        return done
    place = output_path(typed or next(iter(read), Path("configs")))
    target = "" if format == "tuner" and not max_configs else kernel if origin else template.loadable(kernel)
    if max_configs:
        from tuner.export.max_configs import limit_configs  # SciPy takes a second that a plain export need not

        limit = partial(limit_configs, max_configs, target, store, options, observer.note)
        options = Options(replace, allow_unwell, warn, limit)
    if format == "python":
        from tuner.export.python_module import export_python, module_path

        add(export_python(found, module_path(place, template.kernel), target, options))
    else:
        add(file for latest in found for file in export_configs(latest, place, options))
        if place not in read:
            done.hint = f"For {template.kernel} to use them: export TUNER_CONFIG_DIR={shlex.quote(str(place))}"
    return done


def export_each(
    names: Sequence[str],
    export_one: Callable[[str, Goal | None], Export],
    goal: Goal | None,
    on_error: Callable[[str], None],
    forward: str | None,
) -> list[Export]:
    """A kernel that cannot be exported does not stop the others.

    If `forward` is given, the names after it are the templates of its backward pass, and they take its goal.
    """
    exports: list[Export] = []
    for name in names:
        try:
            exports.append(export_one(name, goal))
        except TunerError as problem:
            if not exports and name == names[-1]:
                raise
            on_error(str(problem))
            continue
        if name == forward:
            goal = exports[-1].goal
    return exports


def _format_for(kernel: str, engine: str | None, asked: str | None) -> str:
    if engine and asked in ENGINES and asked != engine:
        raise TunerError(f"{kernel} was measured on {engine}'s kernel; for {asked}, search with --engine {asked}")
    return asked or engine or "tuner"


def _check(format: str | None, max_configs: int | None) -> None:
    if format is not None and format not in FORMATS:
        raise TunerError(f"unknown format {format!r:.60}; {choices(str(format), FORMATS)}")
    check_positive("--max-configs", max_configs, whole=True)
    if max_configs and format == "landscape":
        raise TunerError("a landscape holds every trial, so --max-configs does not apply")
    if max_configs and format in ENGINES:
        raise TunerError(f"--max-configs does not apply to --format {format}")
