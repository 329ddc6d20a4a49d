"""Winners as the files that vLLM and SGLang read for their mixture-of-experts kernels."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.files import locked, read_text, write_atomically
from tuner.core.task import Shape, text_of
from tuner.export.configs import back_up, winners_of
from tuner.formats.config_file import MAX_BYTES
from tuner.tracking.run import Run
from tuner.tracking.selection import Standing

PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
FOLDER_VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
_DTYPE_SUFFIXES = {"bfloat16": "", "float16": "", "float32": ",dtype=float32"}


@dataclass(frozen=True)
class MoeFile:
    path: Path
    gpu: str
    entries: int  # in the file
    exported: int  # of those, from the store
    backend: str | None  # the dimension of that name: whose kernel was measured
    backup: Path | None


def export_moe(
    standing: Standing, engine: str, directory: Path, *, replace: bool, allow_unwell: bool
) -> tuple[list[MoeFile], list[str]]:
    """One file for each number of experts and intermediate size; and the warnings."""
    found = winners_of(standing, allow_unwell)
    by_path: dict[Path, list[Run]] = {}
    for run in found.runs:
        _check(run, engine)
        by_path.setdefault(directory / _place(run, engine), []).append(run)
    files, warnings = [], list(found.warnings)
    for path, runs in sorted(by_path.items()):
        # A name holds less than a shape does. The newest layer has the file, unless vLLM's own kernel measured another.
        layer = _layer(max(runs, key=lambda run: (run.result.task.shape.get("backend") == "vllm", run.id)))
        for other in dict.fromkeys(text_of(_layer(run)) for run in runs if _layer(run) != layer):
            warnings.append(f"{path.name} holds {text_of(layer)}; left out {other}, which has the same file name")
        new = {int(run.result.task.shape["M"]): _values(run) for run in runs if _layer(run) == layer}
        entries, backup = _write(path, new, replace, warnings)
        backend = layer.get("backend")
        files.append(MoeFile(path, standing.gpu, entries, len(new), None if backend is None else str(backend), backup))
    return files, warnings


def _check(run: Run, engine: str) -> None:
    task, config = run.result.task, run.result.config or {}
    if config.keys() != set(PARAMETERS) or any(type(task.shape.get(name)) is not int for name in ("M", "E", "N")):
        needs = f"the dimensions M, E and N and the parameters {', '.join(PARAMETERS)}"
        raise TunerError(f"--format {engine} is for a mixture of experts with {needs}, and {task.kernel} is not one")
    if task.dtype not in _DTYPE_SUFFIXES:
        raise TunerError(f"--format {engine} takes {', '.join(_DTYPE_SUFFIXES)}, not {task.dtype}")


def _layer(run: Run) -> Shape:
    task = run.result.task
    return {**{name: value for name, value in task.shape.items() if name != "M"}, "dtype": task.dtype}


def _values(run: Run) -> dict[str, Any]:
    return {name: (run.result.config or {})[name] for name in PARAMETERS}


def _place(run: Run, engine: str) -> Path:
    task = run.result.task
    device = re.sub(r"[\s/]+", "_", task.gpu)
    if engine == "vllm" and "H200" in device.split("_"):  # it has one name for all of that family
        device = "NVIDIA_H200"
    name = f"E={task.shape['E']},N={task.shape['N']},device_name={device}{_DTYPE_SUFFIXES[task.dtype]}.json"
    version = re.sub(r"[./]", "_", run.origin.triton)
    return Path(name) if engine == "vllm" else Path("configs", f"triton_{version}", name)


def _write(path: Path, new: dict[int, Any], replace: bool, warnings: list[str]) -> tuple[int, Path | None]:
    with locked(path.parent):
        old, backup = {}, None
        try:
            old = _read(path) if path.exists() else {}
        except TunerError as error:
            if not replace:
                raise TunerError(
                    f"{error}. It was left alone; export elsewhere with -o, or over it with --replace"
                ) from None
            backup = back_up(path)
            warnings.append(f"{error}; the old file is kept as {backup.name}")
        entries = dict(sorted((new if replace else old | new).items()))
        # SGLang takes every key for a token count, so the file can carry no version or note.
        write_atomically(path, (json.dumps(entries, indent=4) + "\n").encode())
    return len(entries), backup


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
