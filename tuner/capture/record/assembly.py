"""Makes a capture of the events that a program's processes logged, and puts it in place."""

import fcntl
import glob
import os
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.capture.event_log import Events
from tuner.capture.spaces import in_order
from tuner.core.errors import TunerError
from tuner.core.files import locked
from tuner.core.task import key_of
from tuner.formats.capture import (
    DATA,
    INDEX,
    INDUCTOR,
    SUFFIX,
    Call,
    Capture,
    CapturedKernel,
    Launch,
    Recording,
    View,
    write_capture,
)

_UNSEEN = "its launch failed, or it ran only inside CUDA graphs"
_IN_USE = "in-use"


def check_destination(folder: Path, option: str) -> None:
    if not folder.name.endswith(SUFFIX):
        raise TunerError(f"a capture's name must end in {SUFFIX}, as in {option} {folder.name or 'train'}{SUFFIX}")
    if folder.exists() and not (folder.is_dir() and ((folder / INDEX).is_file() or not any(folder.iterdir()))):
        raise TunerError(f"{folder} exists and is not a capture; it was left alone")


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder beside a capture, for its new data. Those that killed commands left are removed first."""
    prefix = f".{folder.name[:40]}."
    for marker in folder.parent.glob(f"{glob.escape(prefix)}*.partial/{_IN_USE}"):
        with suppress(OSError), marker.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while its command runs
            shutil.rmtree(marker.parent)
    scratch = folder.with_name(f"{prefix}{uuid.uuid4().hex[:12]}.partial")
    try:
        (scratch / DATA).mkdir(parents=True)
        with (scratch / "new").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            (scratch / "new").rename(scratch / _IN_USE)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def put_in_place(capture: Capture, scratch: Path, folder: Path) -> None:
    """The old capture is whole until the new index replaces its own. Users' own files in the folder stay."""
    recordings = [launch.recording for kernel in capture.units for launch in kernel.launches if launch.recording]
    used = {name for recording in recordings for name in recording.files}
    write_capture(scratch, capture)  # first, since the moves below need no space on the disk
    with locked(folder):
        if not (folder / INDEX).exists():  # so that a folder which a crash leaves half full can be captured to again
            write_capture(folder, capture)
        (folder / DATA).mkdir(exist_ok=True)
        for name in used:
            shutil.move(scratch / DATA / name, folder / DATA / name)
        shutil.move(scratch / INDEX, folder / INDEX)
        for file in os.scandir(folder / DATA):
            if file.name not in used and file.is_file():
                Path(file).unlink()


def assembled(events: Events) -> Capture:
    processes = [event for event, _ in events if "python" in event]
    by_source: dict[str, Events] = defaultdict(list)
    for event, count in events:
        if "source" in event:
            by_source[event["source"]].append((event, count))
    kernels = [*map(_kernel, by_source.values())]
    uses = Counter(kernel.name for kernel in kernels)
    # Inductor gives one name to many kernels, so a later program is likely to have another of the same name.
    kernels = [
        replace(k, name=f"{k.name}-{k.source[:6]}") if uses[k.name] > 1 or k.module == INDUCTOR else k for k in kernels
    ]
    hosts = {event["source"] for event, _ in events if event.get("function")}
    times = {f"{k.source}-{launch.shape.get('id')}": launch.time_us or 0.0 for k in kernels for launch in k.launches}
    functions = [_timed(function, times) for function in kernels if function.source in hosts]
    kernels = [kernel for kernel in kernels if kernel.source not in hosts]
    for each in (kernels, functions):
        each.sort(key=lambda kernel: (-sum(launch.total_us for launch in kernel.launches), kernel.name))
    path = list(dict.fromkeys(entry for process in processes for entry in process["path"]))
    autotuned = all(process.get("autotuned", True) for process in processes)
    return Capture(processes[0]["python"] if processes else "", path, kernels, functions, autotuned)


def _timed(function: CapturedKernel, times: dict[str, float]) -> CapturedKernel:
    """A call's time is that of its launches."""
    calls = [
        replace(each, time_us=round(sum(times.get(id, 0.0) * n for id, n in each.call.launches.items()), 3))
        if each.call
        else each
        for each in function.launches
    ]
    return replace(function, launches=sorted(calls, key=lambda call: (-call.total_us, str(call.shape))))


def _kernel(events: Events) -> CapturedKernel:
    by_shape: dict[object, Events] = defaultdict(list)
    for event, count in events:
        by_shape[key_of(event["shape"])].append((event, count))
    found = _launches([*by_shape.values()])
    launches = [launch for launch in found if launch.shape or launch.count] or found
    launches.sort(key=lambda launch: (-launch.total_us, str(launch.shape)))
    proposals = [event for event, _ in events if "values" in event]
    names = proposals[0]["values"] if proposals else ()
    values = {name: in_order(v for each in proposals for v in each["values"].get(name, ())) for name in names}
    name, module, source = (_first(events, key) for key in ("name", "module", "source"))
    return CapturedKernel(name, module, source, launches, values, _first(events, "rules") or [])


def _launches(shapes: list[Events]) -> list[Launch]:
    """A shape that a hotter one displaced keeps its recording if a chosen shape could not be recorded."""
    launches: list[Launch] = []
    displaced: list[tuple[Launch, str]] = []
    for events in shapes:
        if (reason := _first(events, "displaced")) and sum(event.get("chosen", 0) for event, _ in events) <= 0:
            displaced.append((_launch(events), reason))
        else:
            launches.append(_launch(events))
    room = sum(bool(launch.shape) and not launch.recording for launch in launches)
    displaced.sort(key=lambda item: (not item[0].recording, -item[0].total_us))
    launches += [launch for launch, _ in displaced[:room]]
    return launches + [replace(launch, recording=None, reason=reason) for launch, reason in displaced[room:]]


def _launch(events: Events) -> Launch:
    times = [round(event["time_us"], 3) for event, _ in events if event.get("time_us") is not None]
    count = sum(count for _, count in events)
    launch = Launch(_first(events, "shape"), _first(events, "dtype"), count, min(times, default=None))
    launch = replace(launch, family=_first(events, "family"), sizes=_first(events, "sizes") or [])
    launch = replace(launch, seeded_id=_first(events, "seeded_id"))
    if recording := _first(events, "recording"):
        views = {label: View(**view) for label, view in recording["views"].items()}
        call = recording.get("call") and Call(**recording["call"])
        return replace(launch, recording=Recording(**recording | {"views": views, "call": call}))
    return replace(launch, reason=_first(events, "reason") or _UNSEEN)


def _first(events: Events, key: str) -> Any:
    return next((event[key] for event, _ in events if key in event), None)
