"""How a hooked process reports to the command that started it: events in a file, each with a counter.

Children often end by `os._exit` or a signal, so nothing waits for the exit: an event is written at once, and the
counters are a memory-mapped file.
"""

import json
import mmap
import os
import threading
import uuid
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

Events = list[tuple[dict[str, Any], int]]  # each with its count
_COUNTERS = 2**17
_WRITE_FAILED = "write-failed"


class EventLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{uuid.uuid4().hex}.events"
        self._used, self._lock = 0, threading.Lock()
        try:
            with self._path.with_suffix(".counts").open("w+b") as file:
                os.posix_fallocate(file.fileno(), 0, 8 * _COUNTERS)  # or a full disk would end the program
                memory = mmap.mmap(file.fileno(), 0)
        except OSError:  # the disk is full, or this process has outlived its session
            memory, self._used = mmap.mmap(-1, 8 * _COUNTERS), _COUNTERS - 1
            self.mark_write_failed()
        self.counts = memoryview(memory).cast("q")

    def add(self, **event: Any) -> int:
        """Writes an event, and returns the index of its counter. That is 0, which no event has, if it fails."""
        with self._lock:
            if self._used + 1 == _COUNTERS:
                return 0
            self._used += 1
            try:
                with self._path.open("a") as file:
                    file.write(json.dumps([self._used, event]) + "\n")
            except OSError:
                self.mark_write_failed()
                return 0
            return self._used

    def mark_write_failed(self) -> None:
        with suppress(OSError):
            self._path.with_name(_WRITE_FAILED).touch()  # an empty file fits on a full disk


def write_failed(folder: Path) -> bool:
    return (folder / _WRITE_FAILED).exists()


def read_events(folder: Path) -> Events:
    """Those of every process."""
    events = []
    for path in sorted(folder.glob("*.events")):
        lines = path.read_text().split("\n")[:-1]  # a killed process may leave half a line
        counts = array("q", path.with_suffix(".counts").read_bytes())
        for line in lines:
            with suppress(ValueError):  # and so may a full disk
                counter, event = json.loads(line)
                events.append((event, counts[counter]))
    return events
