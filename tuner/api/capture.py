"""Runs a program with its kernels' launches recorded, or with their winners pinned."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.api.options import check_positive
from tuner.capture.event_log import read_events, write_failed
from tuner.capture.pin.files import pin_folders
from tuner.capture.pin.pinning import PinSession
from tuner.capture.pin.report import PinReport
from tuner.capture.record.assembly import assembled, check_destination, put_in_place, scratch_folder
from tuner.capture.session import Session
from tuner.core.errors import TunerError
from tuner.core.files import write_atomically
from tuner.core.result import Result
from tuner.export.changes import changes_table
from tuner.formats.capture import CHANGES, DATA, INDEX, Capture, CapturedKernel, read_capture, split_target
from tuner.formats.space import read_changes
from tuner.workload.kernel_target import user_path


@dataclass(frozen=True)
class CaptureResult:
    exit_code: int  # the program's
    capture: Capture
    written: bool  # not if it has no kernel, nor if it has no recording and would replace an older capture
    stopped_by: int | None = None  # the signal by which the user ended it


def capture_program(
    command: Sequence[str],
    folder: Path,
    max_bytes: int,
    max_shapes: int,
    launches_only: bool = False,
    seconds: float | None = None,
    variables: Mapping[str, str] | None = None,
    autotune: bool = True,
) -> CaptureResult:
    """Runs a program, and records its launches, and the calls of the host functions that make them, in `folder`.

    `seconds` and `variables` are as for a `Session`, and `autotune` as for the `Recorder`.

    Raises `TunerError`, and keeps an older capture, if a full disk left the new one incomplete.

    Example:
        >>> result = capture_program(["python", "train.py"], Path("train.capture"), 2**33, 16)
        >>> [kernel.name for kernel in result.capture.kernels]
    """
    check_positive("--max-shapes", max_shapes, whole=True)
    folder = folder.resolve()
    try:
        check_destination(folder, "-o")
        with scratch_folder(folder) as scratch:
            settings = {"data": str(scratch / DATA), "max_bytes": max_bytes, "max_shapes": max_shapes}
            settings["autotune"] = autotune
            with Session(seconds, variables, capture=settings, launches_only=launches_only) as session:
                code = session.run(command, [scratch])
                capture = assembled(read_events(session.folder))
                written = _should_write(capture, folder, write_failed(session.folder))
                if written:
                    put_in_place(capture, scratch, folder)
    except OSError as error:
        raise TunerError(f"cannot write {folder}: {error.strerror}") from None
    return CaptureResult(code, capture, written, session.stopped_by)


def _should_write(capture: Capture, folder: Path, incomplete: bool) -> bool:
    replaces = (folder / INDEX).exists()
    if incomplete and (replaces or not capture.kernels):
        outcome = f"the older capture {folder} was kept" if replaces else "nothing was written"
        raise TunerError(
            f"the disk has no room for all of the capture, so {outcome}. "
            f"Free some space in {folder.parent} and {tempfile.gettempdir()}, or lower --max-size"
        )
    return any(kernel.recorded or not replaces for kernel in capture.kernels)


def left_alone(target: str, launches_only: bool = False) -> list[str]:
    """If the target is a capture, a line for each reason why some of its launches will not be tuned."""
    if not (parts := split_target(target)):
        return []
    capture = read_capture(user_path(parts[0], Path()))
    kernels, functions = (
        [k for k in each if parts[1] in (None, k.name)] for each in (capture.kernels, capture.functions)
    )
    return [*reasons_of(kernels), *(() if launches_only else notes_on(functions, user_path(parts[0], Path())))]


def notes_on(functions: Iterable[CapturedKernel], folder: Path | None = None) -> Iterator[str]:
    """Why a host function is not tuned as a whole, or why a tile of it stays, unless a file in `folder` lists it."""
    for function in functions:
        for reason in dict.fromkeys(call.reason for call in function.launches if call.reason):
            yield f"launches only: {function.name}: {reason}"
        listed = _listed_in(folder, function) if folder else ()
        for name, reason in _kept(function).items():
            if name not in listed:
                yield f"kept as written: {name} of {function.name}: {reason}"


def varied_despite_meaning(target: str, space: Iterable[str] = ()) -> Iterator[str]:
    """A warning for each constant that would have stayed, had a `space` or the function's own file not listed it."""
    if parts := split_target(target):
        folder = user_path(parts[0], Path())
        for function in (each for each in read_capture(folder).functions if parts[1] in (None, each.name)):
            listed = {*space, *_listed_in(folder, function)}
            for name, reason in _kept(function).items():
                if any(name == each or name == each.rpartition(".")[2] for each in listed):
                    yield f"varying {name} of {function.name} as listed, which may be wrong on other data: {reason}"


def _kept(function: CapturedKernel) -> dict[str, str]:
    return {name: reason for each in function.launches if each.call for name, reason in each.call.kept.items()}


def _listed_in(folder: Path, function: CapturedKernel) -> Collection[str]:
    path = folder / f"{function.name}.toml"
    known = {name for each in function.launches if each.recording for name in each.recording.constants}
    return read_changes(path, known)[0].values.keys() if path.exists() else ()


def write_changes(target: str, results: Sequence[Result]) -> tuple[str, Path | None]:
    """If the target is a capture, what its host functions' winners change, as Markdown, and the file with that."""
    if not (parts := split_target(target)):
        return "", None
    folder = user_path(parts[0], Path())
    table = changes_table(read_capture(folder), results)
    with suppress(TunerError, OSError):  # the capture may be read-only
        if table:
            write_atomically(folder / CHANGES, table.encode())
            return table, folder / CHANGES
    return table, None


def reasons_of(kernels: Iterable[CapturedKernel]) -> Iterator[str]:
    for kernel in kernels:
        for reason in dict.fromkeys(launch.reason for launch in kernel.launches if launch.reason):
            count = sum(launch.count for launch in kernel.launches if launch.reason == reason)
            part = f" ({count:,} of its {sum(each.count for each in kernel.launches):,} launches)"
            yield f"left alone: {kernel.name}{part if kernel.recorded else ''}: {reason}"


def run_pinned(command: Sequence[str], exact: bool = False, misses: Path | None = None) -> tuple[int, PinReport]:
    """Runs a program with the pins of `$TUNER_CONFIG_DIR` and the store. Returns its exit code, and the pins' use.

    `exact` and `misses` are as in `tuner.pin`.

    Example:
        >>> exit_code, report = run_pinned(["python", "train.py"])
        >>> report.pins_hit
    """
    with PinSession(pin_folders(), exact, misses) as pinned:
        return pinned.session.run(command, pinned.scratch), pinned.finish()
