"""`tuner.pin()`, and the report of which pins a program used."""

import atexit
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tuner.capture import boot
from tuner.capture.event_log import read_events
from tuner.capture.pin.files import pin_files, pin_folders
from tuner.capture.session import Session, ignoring_broken_stderr
from tuner.core.errors import TunerError
from tuner.core.goal import Goal

_MAX_LISTED = 8
_own_sessions: dict[str, dict[str, Any]] = {}  # the settings of the one that `pin` started, by its folder


def pin(folder: str | os.PathLike[str] | None = None) -> None:
    """Launch other people's kernels with the winners of `tuner search NAME.capture`, here and in child processes.

    It also applies those of `tuner.tune` on a plain function. A second call reads the same folders again. Under
    `tuner run` or `tuner capture` it does nothing.

    Args:
        folder: what `tuner export -o` wrote, if not `$TUNER_CONFIG_DIR` and the store.

    Example:
        >>> import tuner
        >>> tuner.pin("pins")  # after: tuner export train.capture -o pins
        >>> train()
    """
    folders = pin_folders() if folder is None else [Path(folder).expanduser().resolve()]
    if (active := boot.active_session()) is not None:
        if active in _own_sessions and "triton" in sys.modules:
            import_module("tuner.capture.hooks").watch_functions(active, _own_sessions[active])
        return
    if folder is not None and not folders[0].is_dir():
        raise TunerError(f"there is no folder {folders[0]}; to make it: tuner export NAME.capture -o {folder}")
    settings = {"pins": {"folders": [*map(str, folders)]}}
    session, owner = Session(**settings), os.getpid()
    _own_sessions[str(session.folder)] = settings
    os.environ["PYTHONPATH"] = session.python_path
    boot.join(str(session.folder))

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            with session:
                PinReport.of(session, folders).print()


@dataclass(frozen=True)
class PinReport:
    pins_hit: int
    launches_pinned: int
    misses: Counter[tuple[str, str]]  # launches, by kernel and reason
    unused: list[str]  # the kernel of each pin for this card that was never hit
    folders: Sequence[Path]  # where pins were looked for
    goals: Sequence[Goal] = ()  # of the pins that were hit

    @classmethod
    def of(cls, session: Session, folders: Sequence[Path]) -> "PinReport":
        events = read_events(session.folder)
        hit = {(event["source"], event["gpu"], event["hit"]) for event, count in events if "hit" in event and count}
        misses: Counter[tuple[str, str]] = Counter()
        for event, count in events:
            if "miss" in event:
                misses[event["kernel"], event["miss"]] += count
        with warnings.catch_warnings(action="ignore"):  # the program has warned of any damaged file that it needed
            stored = {
                (file.source, gpu, str(entry.shape.get("id"))): file
                for gpu in {event["gpu"] for event, _ in events}
                for file in reversed(pin_files(folders, gpu))
                for entry in file.entries
            }
        unused = [file.kernel for key, file in reversed(stored.items()) if key not in hit]
        goals = sorted({file.goal for key, file in stored.items() if key in hit})
        return cls(len(hit), sum(count for _, count in events) - misses.total(), misses, unused, folders, goals)

    def print(self) -> None:
        """To stderr, as plain text: a pinned program need not have Rich."""
        if sys.stderr is not None:  # if it is closed, `print` would take the program's stdout
            with ignoring_broken_stderr():
                print("\n".join(self._lines()), file=sys.stderr, flush=True)

    def _lines(self) -> Iterator[str]:
        if not self.pins_hit and not self.misses:
            yield "tuner: 0 pins hit: the program launched no Triton kernel."
            return
        pinned, missed = _counted(self.launches_pinned, "launch"), _counted(self.misses.total(), "launch")
        yield f"tuner: {_counted(self.pins_hit, 'pin')} hit, by {pinned}; {missed} missed."
        if self.goals[1:]:
            yield f"  These pins were tuned for different goals: {'; '.join(map(str, self.goals))}"
        for (kernel, why), count in self.misses.most_common(_MAX_LISTED):
            yield f"  missed: {kernel}, {_counted(count, 'launch')}: {why}"
        if len(self.misses) > _MAX_LISTED:
            yield f"  missed: {len(self.misses) - _MAX_LISTED} more kernels"
        if names := list(dict.fromkeys(self.unused)):
            more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
            yield f"  never used: {_counted(len(self.unused), 'pin')} of {', '.join(names[:_MAX_LISTED])}{more}"
        elif not self.pins_hit:
            places = " or ".join(map(str, self.folders))
            yield f"  There are no pins for this card in {places}. To make some: tuner capture, then tuner search"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"
