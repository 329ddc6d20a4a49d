"""`tuner.pin()` and `tuner.pin_report()`, and the session that they share with `tuner run`."""

import atexit
import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from tuner.capture import boot
from tuner.capture.pin.files import pin_folders
from tuner.capture.pin.misses import MissCapture
from tuner.capture.pin.report import PinReport
from tuner.capture.session import Session
from tuner.core.errors import TunerError

_own_sessions: dict[str, dict[str, Any]] = {}  # the settings of the one that `pin` started, by its folder


class PinSession(ExitStack):
    """Removes its temporary folders on exit."""

    def __init__(self, folders: Sequence[Path], exact: bool, misses: Path | None) -> None:
        super().__init__()
        self._folders, self._misses = folders, self.enter_context(MissCapture(misses)) if misses else None
        self.scratch = [self._misses.scratch] if self._misses else []
        pins = {"folders": [*map(str, folders)], "exact": exact, "misses": self._misses and self._misses.settings}
        self.settings = {"pins": pins}
        self.session = self.enter_context(Session(**self.settings))

    def finish(self) -> PinReport:
        report = PinReport.of(self.session.folder, self._folders)
        return replace(report, recorded=self._misses.write()) if self._misses else report


def pin(
    folder: str | os.PathLike[str] | None = None, *, exact: bool = False, misses: str | os.PathLike[str] | None = None
) -> None:
    """Launch other people's kernels with the winners of `tuner search NAME.capture`, here and in child processes.

    It also applies those of `tuner.tune` on a plain function. A second call reads the same folders again, and keeps
    the first one's options. Under `tuner run` or `tuner capture` it does nothing.

    Args:
        folder: what `tuner export -o` wrote, if not `$TUNER_CONFIG_DIR` and the store.
        exact: keep to the tuned shapes. Otherwise another takes a config from the nearest, where that is safe.
        misses: `NAME.capture`, to which the launches that had no pin of their own are written at exit.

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
    pinned, owner = PinSession(folders, bool(exact), None if misses is None else Path(misses).expanduser()), os.getpid()
    _own_sessions[str(pinned.session.folder)] = pinned.settings
    os.environ["PYTHONPATH"] = pinned.session.python_path
    boot.join(str(pinned.session.folder))

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            with pinned:
                pinned.finish().print()


def pin_report() -> PinReport | None:
    """The counts so far of all the program's processes, under `tuner run` or after `tuner.pin()`. Otherwise None.

    Example:
        >>> report = tuner.pin_report()
        >>> report.pins_hit, report.launches_pinned, report.launches_missed
        >>> [(miss.kernel, miss.shape, miss.served, count) for miss, count in report.misses.items()]
    """
    if (active := boot.active_session()) is None:
        return None
    try:
        pins = json.loads(Path(active, boot.SETTINGS).read_text()).get("pins")
        return PinReport.of(Path(active), [*map(Path, pins["folders"])]) if pins else None
    except FileNotFoundError:  # this process has outlived its session
        return None
