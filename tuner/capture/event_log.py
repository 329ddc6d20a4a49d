"""What a hooked process reports to its session.

Children often end by `os._exit` or a signal, so nothing waits for the exit: a note is written at once, and its count
lives in a mapped file.
"""

import json
import mmap
import os
import threading
import uuid
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_SLOTS = 2**17


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._notes = folder / f"{uuid.uuid4().hex}.notes"
        self._used, self._lock = 0, threading.Lock()
        try:
            with self._notes.with_suffix(".counts").open("w+b") as file:
                os.posix_fallocate(file.fileno(), 0, 8 * _SLOTS)  # or a full disk would end the program
                memory = mmap.mmap(file.fileno(), 0)
        except OSError:  # there is no room, or this process has outlived its session
            memory, self._used = mmap.mmap(-1, 8 * _SLOTS), _SLOTS - 1
        self.counts = memoryview(memory).cast("q")

    def note(self, **facts: Any) -> int:
        """The index in `counts` that goes with these facts."""
        with self._lock, suppress(OSError):
            if self._used + 1 == _SLOTS:
                return 0  # which no note has
            self._used += 1
            with self._notes.open("a") as file:
                file.write(json.dumps([self._used, facts]) + "\n")
            return self._used
        return 0


def read_notes(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Every process's notes, each with its count."""
    for path in sorted(folder.glob("*.notes")):
        lines = path.read_text().split("\n")[:-1]  # a killed process may leave half a line
        counts = array("q", path.with_suffix(".counts").read_bytes())
        for line in lines:
            with suppress(ValueError):  # or a full disk
                slot, facts = json.loads(line)
                yield facts, counts[slot]
