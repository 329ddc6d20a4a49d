"""Pinning a program's kernels, from outside it or from inside, and saying afterwards how that went."""

import atexit
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tuner.capture import boot
from tuner.capture.event_log import read_notes
from tuner.capture.pin.files import pin_files, pin_folders
from tuner.capture.session import Session, reporting
from tuner.core.errors import TunerError

_MAX_LISTED = 8


def run_pinned(command: Sequence[str]) -> int:
    """The program's exit code."""
    folders = pin_folders()
    with Session(pins={"folders": [*map(str, folders)]}) as session:
        code = session.run(command)
        _report(session, folders)
    return code


def pin(folder: str | os.PathLike[str] | None = None) -> None:
    """Launch other people's kernels with the winners of `tuner search NAME.capture`, here and in child processes.

    Call it before the first launch. Under `tuner run` or `tuner capture`, or a second time, it does nothing.

    Args:
        folder: what `tuner export -o` wrote, if not `$TUNER_CONFIG_DIR` and the store.
    """
    folders = pin_folders() if folder is None else [Path(folder).expanduser().resolve()]
    if boot.active_session() is not None:
        return
    if folder is not None and not folders[0].is_dir():
        raise TunerError(f"there is no folder {folders[0]}; to make it: tuner export NAME.capture -o {folder}")
    session, owner = Session(pins={"folders": [*map(str, folders)]}), os.getpid()
    os.environ["PYTHONPATH"] = session.python_path
    boot.join(str(session.folder))

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            with session:
                _report(session, folders)


def _report(session: Session, folders: Sequence[Path]) -> None:
    with warnings.catch_warnings(action="ignore"):  # the program has told of any damaged file that it needed
        lines = list(_lines(session, folders))
    if sys.stderr is not None:  # if it is closed, `print` would take the program's stdout
        with reporting():
            print("\n".join(lines), file=sys.stderr, flush=True)


def _lines(session: Session, folders: Sequence[Path]) -> Iterator[str]:
    notes = list(read_notes(session.folder))
    if not notes:
        yield "tuner: 0 pins hit: the program launched no Triton kernel."
        return
    hit = {(facts["source"], facts["gpu"], facts["hit"]) for facts, _ in notes if "hit" in facts}
    misses: Counter[tuple[str, str]] = Counter()
    for facts, count in notes:
        if "miss" in facts:
            misses[facts["kernel"], facts["miss"]] += count
    pinned = sum(count for _, count in notes) - misses.total()
    missed = _some(misses.total(), "launch")
    yield f"tuner: {_some(len(hit), 'pin')} hit, by {_some(pinned, 'launch')}; {missed} missed."
    for (kernel, why), count in misses.most_common(_MAX_LISTED):
        yield f"  missed: {kernel}, {_some(count, 'launch')}: {why}"
    if len(misses) > _MAX_LISTED:
        yield f"  missed: {len(misses) - _MAX_LISTED} more kernels"
    held = {
        (file.source, gpu, str(entry.shape.get("id"))): file.kernel
        for gpu in {facts["gpu"] for facts, _ in notes}
        for file in pin_files(folders, gpu)
        for entry in file.entries
    }
    if unused := [kernel for key, kernel in held.items() if key not in hit]:
        names = list(dict.fromkeys(unused))
        more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
        yield f"  never used: {_some(len(unused), 'pin')} of {', '.join(names[:_MAX_LISTED])}{more}"
    if not held:
        places = " or ".join(map(str, folders))
        yield f"  There are no pins for this card in {places}. To make some: tuner capture, then tuner search"


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"
