"""Winners as the files that vLLM and SGLang read for their mixture-of-experts kernels."""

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
from tuner.formats.config_file import MAX_BYTES
from tuner.tracking.run import DAMAGE, Run
from tuner.tracking.selection import LatestRuns

PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
FOLDER_VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
_DTYPE_SUFFIXES = {"bfloat16": "", "float16": "", "float32": ",dtype=float32"}


def export_moe(latest: LatestRuns, engine: str, directory: Path, options: Options) -> list[WrittenFile]:
    """One file for each number of experts and intermediate size."""
    won: dict[Path, list[Run]] = {}
    if latest.ranges:
        options.warn(
            f"{engine}'s files cannot hold a learned choice, so a range gives only the shapes searched in full"
        )
    for run in winners(replace(latest, ranges=[]), options):
        _check(run, engine)
        folder = "" if engine == "vllm" else f"configs/triton_{re.sub(r'[./]', '_', run.origin.triton)}"
        won.setdefault(directory / folder / _file_name(run, engine), []).append(run)
    lost: dict[Path, list[Run]] = {}
    for run in filter(_is_moe, [*latest.failed, *latest.old_source, *latest.old_reference]):
        # SGLang falls back on the files of other Triton versions, so the shape leaves those too.
        for folder_path in [directory] if engine == "vllm" else directory.glob("configs/triton_*"):
            if (path := folder_path / _file_name(run, engine)).is_file():
                lost.setdefault(path, []).append(run)
    paths = sorted(won.keys() | lost.keys())
    return [file for path in paths for file in _write(path, latest, won.get(path, []), lost.get(path, []), options)]


def _write(path: Path, latest: LatestRuns, won: list[Run], lost: list[Run], options: Options) -> list[WrittenFile]:
    # A name holds less than a shape does. The newest layer gets the file, unless vLLM's own kernel measured another.
    layer = _layer(max(won or lost, key=lambda run: (run.result.task.shape.get("backend") == "vllm", run.id)))
    for other in dict.fromkeys(text_of(_layer(run)) for run in won if _layer(run) != layer):
        options.warn(f"{path.name} holds {text_of(layer)}; left out {other}, which has the same file name")
    new = {_tokens(run): _values(run) for run in won if _layer(run) == layer}
    with locked(path.parent):
        existing, problem = read_existing(path, lambda: _read_own(path, latest.origin.goal), options)
        old = existing or {}
        # The file does not say what it was tuned for, so an outdated winner is known by its config.
        stale = {
            _tokens(run) for run in lost if run.result.status != "ok" or run.result.config == old.get(_tokens(run))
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
    backend = str(layer["backend"]) if "backend" in layer else None  # whose kernel was measured
    return [WrittenFile(path, latest.gpu, len(entries), len(new), backup, {"backend": backend})]


def _is_moe(run: Run) -> bool:
    task = run.result.task
    return task.dtype in _DTYPE_SUFFIXES and all(type(task.shape.get(name)) is int for name in ("M", "E", "N"))


def _check(run: Run, engine: str) -> None:
    task, config = run.result.task, run.result.config or {}
    if task.dtype not in _DTYPE_SUFFIXES and config.keys() == set(PARAMETERS):
        raise TunerError(f"--format {engine} takes {', '.join(_DTYPE_SUFFIXES)}, not {task.dtype}")
    if config.keys() != set(PARAMETERS) or not _is_moe(run):
        needs = f"the dimensions M, E and N and the parameters {', '.join(PARAMETERS)}"
        raise TunerError(f"--format {engine} is for a mixture of experts with {needs}, and {task.kernel} is not one")


def _tokens(run: Run) -> int:
    return int(run.result.task.shape["M"])


def _layer(run: Run) -> Shape:
    task = run.result.task
    return {**{name: value for name, value in task.shape.items() if name != "M"}, "dtype": task.dtype}


def _values(run: Run) -> dict[str, Any]:
    return {name: (run.result.config or {})[name] for name in PARAMETERS}


def _file_name(run: Run, engine: str) -> str:
    task = run.result.task
    device = re.sub(r"[\s/]+", "_", task.gpu)
    if engine == "vllm" and "H200" in device.split("_"):  # it has one name for all of that family
        device = "NVIDIA_H200"
    return f"E={task.shape['E']},N={task.shape['N']},device_name={device}{_DTYPE_SUFFIXES[task.dtype]}.json"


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
        raise TunerError(f"{path} is not a mixture-of-experts config file: {error}") from None
    return {int(key): value for key, value in data.items()}
