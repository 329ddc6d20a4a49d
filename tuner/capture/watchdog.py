"""Cleans up after a session whose command is killed: it ends the program's processes and removes the folders.

It is run as a script, with the session's folder and any others as arguments, and needs only the standard library.
Its stdin is a pipe from the command, which writes the program's process id, and `ended` when the program has. The
pipe closes when the command ends, however that happens.
"""

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ENDED = "ended"


def members(session: str, known: set[int]) -> Iterator[int]:
    """The children of known processes, and those with the session on their `PYTHONPATH`, which finds orphans too."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            if parent in known or os.fsencode(session) in _python_path(process):
                yield int(process.name)


def _python_path(process: Path) -> list[bytes]:
    variables = dict(entry.partition(b"=")[::2] for entry in (process / "environ").read_bytes().split(b"\0"))
    return variables.get(b"PYTHONPATH", b"").split(b":")


def send(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def main(session: str, *others: str) -> None:
    messages = sys.stdin.read().split()
    if ENDED not in messages:
        stopped: set[int] = set()
        found = {*map(int, messages), *members(session, set())}
        while found:  # a stopped process starts no child, and keeps those that it has
            send(found, signal.SIGSTOP)
            stopped |= found
            found = set(members(session, stopped)) - stopped
        send(stopped, signal.SIGKILL)
    for folder in (*others, session):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
