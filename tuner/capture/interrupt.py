"""Ends a program some time after its first launch, as Ctrl-C would."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from tuner.capture import watchdog

_LAUNCHED, _INTERRUPTED = "launched", "interrupted"  # files in the session's folder
_RAISED = "raised-{}"  # one for each process whose main thread has ended in an exception
_POLL_S = 0.05
_GRACE_S = {signal.SIGINT: 15.0, signal.SIGTERM: 10.0, signal.SIGKILL: 5.0}
_noted: set[Path] = set()


def note_launch(session: Path) -> None:
    """Called in the program. It starts the clock, notes a crash, and keeps the interrupt from printing a traceback."""
    if session in _noted:
        return
    _noted.add(session)
    with suppress(OSError):
        (session / _LAUNCHED).touch()
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if error is getattr(sys, "last_value", None):  # not where the program calls the hook to log an error
            with suppress(OSError):
                (session / _RAISED.format(os.getpid())).touch()
        if kind is not KeyboardInterrupt or not (session / _INTERRUPTED).exists():
            previous(kind, error, traceback)

    sys.excepthook = excepthook


class Interrupter(threading.Thread):
    """Once it has fired, it runs until every process of the program has ended, so that none keeps the card."""

    def __init__(self, session: Path, program: int, seconds: float) -> None:
        super().__init__(daemon=True)
        self._session, self._program, self._seconds = session, program, seconds
        self._ended = threading.Event()
        self.fired = False
        self.found_crash = False  # when it fired, a process that had raised was still waiting for its other threads

    def finish(self) -> None:
        """The program's first process has ended."""
        self._ended.set()
        self.join()

    def run(self) -> None:
        while not (self._session / _LAUNCHED).exists():
            if self._ended.wait(_POLL_S):
                return
        if self._ended.wait(self._seconds):
            return
        self.fired = True
        raised = (pid for pid in self._members() if (self._session / _RAISED.format(pid)).exists())
        self.found_crash = any(_status(pid, b"State")[:1] not in (b"", b"Z") for pid in raised)  # Z has exited
        with suppress(OSError):
            (self._session / _INTERRUPTED).touch()
        for number, grace_s in _GRACE_S.items():
            if self._ends_by(number, grace_s):
                return

    def _ends_by(self, number: int, grace_s: float) -> bool:
        if _ignores(self._program, number):  # as a script's background job does Ctrl-C
            return False
        members = self._members()
        # A terminal reaches only one process group. A launcher that gives its workers others passes the signal on.
        watchdog.send({pid for pid in members if number != signal.SIGINT or self._takes_ctrl_c(pid)}, number)
        for _ in range(int(grace_s / _POLL_S)):
            if not self._members():
                return True
            time.sleep(_POLL_S)
        return False

    def _takes_ctrl_c(self, pid: int) -> bool:
        with suppress(OSError):
            return pid == self._program or os.getpgid(pid) == os.getpgrp()
        return False

    def _members(self) -> set[int]:
        first = set() if self._ended.is_set() else {self._program}
        return first | set(watchdog.members(str(self._session), first))


def _ignores(pid: int, number: int) -> bool:
    return bool(int(_status(pid, b"SigIgn") or b"0", 16) >> (number - 1) & 1)


def _status(pid: int, field: bytes) -> bytes:
    """Empty if the process is gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/status").read_bytes().partition(b"\n%s:" % field)[2].partition(b"\n")[0].strip()
    return b""
