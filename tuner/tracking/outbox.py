"""Results on their way to MLflow: one file each, removed once it has arrived."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import locked, write_atomically
from tuner.tracking.run import DAMAGE, ProgramRun, Run

_PROGRAM = "program-"  # starts a verdict's name, so that the first release passes over it


class Outbox:
    def __init__(self, store: Path) -> None:
        self.folder = store / "outbox"

    def put(self, run: Run | ProgramRun) -> None:
        write_atomically(
            self.folder / f"{_PROGRAM * isinstance(run, ProgramRun)}{run.id}.json", json.dumps(run.to_json()).encode()
        )

    def waiting(self) -> list[Path]:
        """Oldest first, and verdicts last."""
        return [path for start in ("", _PROGRAM) for path in sorted(self.folder.glob(f"{start}[0-9]*.json"))]

    def turn(self) -> AbstractContextManager[None]:
        """Held while delivering, so that two commands never send the same result."""
        return locked(self.folder)

    @staticmethod
    def read(path: Path) -> Run | ProgramRun:
        try:
            return (ProgramRun if path.name.startswith(_PROGRAM) else Run).from_json(json.loads(path.read_bytes()))
        except TunerError as error:
            raise TunerError(f"cannot read {path}: {error}") from None
        except DAMAGE:
            raise TunerError(f"{path} is damaged; delete it, and run its search again") from None
