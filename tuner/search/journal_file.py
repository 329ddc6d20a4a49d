"""An Optuna journal file that survives `kill -9`, a full disk and several searches at once.

Optuna's own lock is a file that outlives a killed process, and its reader gives up at a torn line. Here the lock is
the kernel's, and each writer first cuts off whatever the last one left unfinished. Optuna reads the result as it is.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from tuner.core.errors import TunerError


class JournalFile(BaseJournalBackend):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets = [0]  # where each line starts, and where the next will

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                file.seek(self._offsets[log_number_from])
                lines = file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return
        except OSError as error:
            raise TunerError(f"cannot read {self._path}: {error.strerror}") from None
        del self._offsets[log_number_from + 1 :]
        for line in lines:
            try:
                log = json.loads(line)
            except ValueError:
                log = None
            if not isinstance(log, dict) or "op_code" not in log:
                raise TunerError(f"{self._path} is damaged at line {len(self._offsets)}; move it away to start afresh")
            self._offsets.append(self._offsets[-1] + len(line) + 1)
            yield log

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        data = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # No fsync: it would cost more than a trial, and only a power cut loses what was written.
            with self._path.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(self._offsets[-1])
                unread = file.read()
                if unread and not unread.endswith(b"\n"):
                    os.ftruncate(file.fileno(), self._offsets[-1] + unread.rfind(b"\n") + 1)
                file.write(data)
        except OSError as error:
            raise TunerError(
                f"cannot write {self._path}: {error.strerror}. Finished trials are kept, and the same command resumes"
            ) from None
