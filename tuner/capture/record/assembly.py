"""Making a capture of what a program's processes noted, and putting it in place."""

import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.capture.event_log import read_notes
from tuner.capture.session import Session
from tuner.capture.spaces import in_order
from tuner.core.errors import TunerError
from tuner.core.task import key_of
from tuner.formats.capture import (
    DATA,
    INDEX,
    INDUCTOR,
    SUFFIX,
    Capture,
    CapturedKernel,
    Launch,
    recording_from,
    write_capture,
)

Notes = list[tuple[dict[str, Any], int]]
_UNSEEN = "its launch failed, or it ran only inside CUDA graphs"


def capture_program(command: Sequence[str], folder: Path, max_bytes: int, max_shapes: int) -> tuple[int, Capture]:
    """The program's exit code, and its capture. If that has no kernel, an older one at `folder` stays."""
    if not folder.name.endswith(SUFFIX):
        raise TunerError(f"a capture's name must end in {SUFFIX}, as in -o {folder.name or 'train'}{SUFFIX}")
    if folder.exists() and not (folder.is_dir() and ((folder / INDEX).is_file() or not any(folder.iterdir()))):
        raise TunerError(f"{folder} exists and is not a capture; it was left alone")
    scratch = folder.with_name(f".{uuid.uuid4().hex[:12]}{SUFFIX}")
    try:
        (scratch / DATA).mkdir(parents=True)
        settings = {"data": str(scratch / DATA), "max_bytes": max_bytes, "max_shapes": max_shapes}
        with Session(capture=settings) as session:
            code = session.run(command)
            capture = assembled(list(read_notes(session.folder)))
        if capture.kernels:
            _put_in_place(capture, scratch, folder)
    except OSError as error:
        raise TunerError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return code, capture


def _put_in_place(capture: Capture, scratch: Path, folder: Path) -> None:
    """The old index holds until the new one replaces it. Users' own files in the folder stay."""
    recordings = [launch.recording for kernel in capture.kernels for launch in kernel.launches if launch.recording]
    used = {name for each in recordings for name in (each.recipe, *(file for file, _ in each.storages))}
    (folder / DATA).mkdir(parents=True, exist_ok=True)
    for name in used:
        shutil.move(scratch / DATA / name, folder / DATA / name)
    write_capture(folder, capture)
    for file in (folder / DATA).iterdir():
        if file.name not in used and file.is_file():
            file.unlink()


def assembled(notes: Notes) -> Capture:
    processes = [facts for facts, _ in notes if "python" in facts]
    by_source: dict[str, Notes] = defaultdict(list)
    for facts, count in notes:
        if "source" in facts:
            by_source[facts["source"]].append((facts, count))
    kernels = [*map(_kernel, by_source.values())]
    uses = Counter(kernel.name for kernel in kernels)
    # Inductor gives one name to many kernels, so a later program is likely to have a namesake.
    kernels = [
        replace(k, name=f"{k.name}-{k.source[:6]}") if uses[k.name] > 1 or k.module == INDUCTOR else k for k in kernels
    ]
    kernels.sort(key=lambda kernel: (-sum(launch.total_us for launch in kernel.launches), kernel.name))
    path = list(dict.fromkeys(entry for process in processes for entry in process["path"]))
    return Capture(processes[0]["python"] if processes else "", path, kernels)


def _kernel(notes: Notes) -> CapturedKernel:
    by_shape: dict[object, Notes] = defaultdict(list)
    for facts, count in notes:
        by_shape[key_of(facts["shape"])].append((facts, count))
    launches = sorted(map(_launch, by_shape.values()), key=lambda launch: (-launch.total_us, str(launch.shape)))
    proposals = [facts for facts, _ in notes if "values" in facts]
    names = proposals[0]["values"] if proposals else ()
    values = {name: in_order(v for each in proposals for v in each["values"].get(name, ())) for name in names}
    first = notes[0][0]
    rules = _first((facts for facts, _ in notes), "rules") or []
    return CapturedKernel(first["name"], first["module"], first["source"], launches, values, rules)


def _launch(notes: Notes) -> Launch:
    every = [facts for facts, _ in notes]
    times = [round(facts["time_us"], 3) for facts in every if facts.get("time_us") is not None]
    launch = Launch(every[0]["shape"], every[0]["dtype"], sum(count for _, count in notes), min(times, default=None))
    if recording := _first(every, "recording"):
        return replace(launch, recording=recording_from(recording))
    return replace(launch, reason=_first(every, "reason") or _UNSEEN)


def _first(notes: Iterable[dict[str, Any]], key: str) -> Any:
    return next((facts[key] for facts in notes if key in facts), None)
