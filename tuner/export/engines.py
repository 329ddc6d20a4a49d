"""Winners as the files that vLLM and SGLang read for their kernels."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.files import locked, read_text, write_atomically
from tuner.core.goal import Goal
from tuner.core.task import Shape, text_of
from tuner.export.configs import Options, WrittenFile, back_up, check_goal, read_existing, winners
from tuner.export.engine_layout import DTYPE_SUFFIXES, ENGINES, PARAMETERS, Place, entry_of, place_of
from tuner.formats.config_file import MAX_BYTES
from tuner.tracking.run import DAMAGE, Run
from tuner.tracking.selection import LatestRuns

Placed = tuple[Place, Run]


def export_engine(latest: LatestRuns, engine: str, directory: Path, options: Options) -> list[WrittenFile]:
    """One file for each size of layer."""
    won: dict[Path, list[Placed]] = {}
    if latest.ranges:
        options.warn(
            f"{engine}'s files cannot hold a learned choice, so a range gives only the shapes searched in full"
        )
    for run in winners(replace(latest, ranges=[]), options):
        place = _checked_place(run, engine)
        folder = place.folder.format(triton=re.sub(r"[./]", "_", run.origin.triton))
        won.setdefault(directory / folder / place.name, []).append((place, run))
    lost: dict[Path, list[Placed]] = {}
    for run in [*latest.failed, *latest.old_source, *latest.old_reference]:
        if (old := place_of(run.result.task, engine)) is None:
            continue
        # SGLang falls back on the files of other Triton versions, so the shape leaves those too.
        for folder_path in directory.glob(old.folder.format(triton="*")) if old.folder else [directory]:
            if (path := folder_path / old.name).is_file():
                lost.setdefault(path, []).append((old, run))
    paths = sorted(won.keys() | lost.keys())
    return [file for path in paths for file in _write(path, latest, won.get(path, []), lost.get(path, []), options)]


def own_engine(latest: LatestRuns) -> str | None:
    """The engine whose own kernel this template runs."""
    runs = [*latest.runs, *latest.ranges, *latest.old_source, *latest.old_reference]
    named = str(runs[0].result.task.shape.get("engine")) if runs else ""
    return named if named in ENGINES and latest.template.identity.startswith("tuner.kernels.") else None


def _write(
    path: Path, latest: LatestRuns, won: list[Placed], lost: list[Placed], options: Options
) -> list[WrittenFile]:
    # A name holds less than a shape does. The newest layer gets the file, unless vLLM's own kernel measured another.
    first, newest = max(won or lost, key=lambda p: (p[1].result.task.shape.get("backend") == "vllm", p[1].id))
    layer = _layer(newest)
    for other in dict.fromkeys(text_of(_layer(run)) for _, run in won if _layer(run) != layer):
        options.warn(f"{path.name} holds {text_of(layer)}; left out {other}, which has the same file name")
    new = {place.key: entry_of(run.result.config or {}) for place, run in won if _layer(run) == layer}
    with locked(path.parent):
        existing, problem = read_existing(path, lambda: _read_own(path, latest.origin.goal), options)
        old = existing or {}
        # The file does not say what it was tuned for, so an outdated winner is known by its config.
        stale = {
            place.key
            for place, run in lost
            if run.result.status != "ok" or entry_of(run.result.config or {}) == old.get(place.key)
        }
        if dropped := (stale & old.keys()) - new.keys():
            problem = f"dropped {len(dropped)} of the entries of {path}, whose shapes have failed since or are outdated"
        elif not new:
            return []
        kept = {} if options.replace and new else {tokens: old[tokens] for tokens in old.keys() - dropped}
        entries, backup = dict(sorted((kept | new).items())), back_up(path, problem, options)
        # SGLang takes every key for a token count, so the file can carry no version or note.
        write_atomically(path, (json.dumps(entries, indent=4) + "\n").encode())
        _write_goal(path, latest.origin.goal)
    backend = own_engine(latest) or layer.get("backend")  # whose kernel was measured
    return [WrittenFile(path, latest.gpu, len(entries), len(new), backup, {"backend": backend, "kind": first.kind})]


def _checked_place(run: Run, engine: str) -> Place:
    task, config = run.result.task, run.result.config or {}
    place, measured = place_of(task, engine), task.shape.get("engine")
    if place and (measured == engine or config.keys() == set(PARAMETERS)):
        return place
    if task.dtype not in DTYPE_SUFFIXES and config.keys() == set(PARAMETERS):
        raise TunerError(f"--format {engine} takes {', '.join(DTYPE_SUFFIXES)}, not {task.dtype}")
    needs = f"the dimensions M, E and N and the parameters {', '.join(PARAMETERS)}"
    raise TunerError(f"--format {engine} is for a mixture of experts with {needs}, and {task.kernel} is not one")


def _layer(run: Run) -> Shape:
    task = run.result.task
    return {**{name: value for name, value in task.shape.items() if name != "M"}, "dtype": task.dtype}


def _goal_path(path: Path) -> Path:
    return path.with_suffix(".goal")


def _write_goal(path: Path, goal: Goal) -> None:
    """Beside the file, which cannot name it. The usual goal needs no name."""
    if goal.keys:
        write_atomically(_goal_path(path), (json.dumps(goal.keys) + "\n").encode())
    else:
        _goal_path(path).unlink(missing_ok=True)


def _read_own(path: Path, goal: Goal) -> dict[int, Any]:
    beside = _goal_path(path)
    try:
        held = Goal.named_in(json.loads(read_text(beside, MAX_BYTES)) if beside.exists() else {})
    except DAMAGE:
        raise TunerError(f"{beside} does not say what {path.name} was tuned for") from None
    check_goal(path, held, goal)
    return _read(path)


def _read(path: Path) -> dict[int, Any]:
    try:
        data = json.loads(read_text(path, MAX_BYTES))
        if not isinstance(data, dict):
            raise ValueError("it must hold one JSON object")
        data.pop("triton_version", None)  # vLLM's own tuner adds this, and its loader drops it
        for key, value in data.items():
            if not key.isdecimal() or not isinstance(value, dict):
                raise ValueError(f"the entry {key!r:.60} is not a token count with a config")
    except (ValueError, RecursionError) as error:
        raise TunerError(f"{path} is not an engine's config file: {error}") from None
    return {int(key): value for key, value in data.items()}
