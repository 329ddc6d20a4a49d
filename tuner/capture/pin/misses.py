"""`--misses`: a capture of the launches that had no pin of their own."""

import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tuner.capture.event_log import read_events, write_failed
from tuner.capture.record.assembly import assembled, check_destination, put_in_place, scratch_folder
from tuner.core.errors import TunerError
from tuner.formats.capture import DATA

_MAX_BYTES, _MAX_SHAPES = 2**33, 16  # the defaults of `tuner capture`


class MissCapture:
    """Its scratch folder also takes the recorders' event logs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._stack = folder.resolve(), ExitStack()
        try:
            check_destination(self._folder, "--misses")
            self.scratch = self._stack.enter_context(scratch_folder(self._folder))
        except OSError as error:
            raise TunerError(f"cannot write {self._folder}: {error.strerror}") from None

    @property
    def settings(self) -> dict[str, Any]:
        """The recorder's arguments."""
        data = str(self.scratch / DATA)
        return {"session": str(self.scratch), "data": data, "max_bytes": _MAX_BYTES, "max_shapes": _MAX_SHAPES}

    def write(self) -> str:
        """Returns a sentence on the outcome. A failure must not change the program's exit code, so it is one too."""
        try:
            capture = replace(assembled(read_events(self.scratch)), autotuned=False, of_misses=True)
            if write_failed(self.scratch):
                return f"The disk has no room for the misses, so {self._folder} was not written."
            if not (count := sum(len(unit.recorded) for unit in capture.units) * bool(capture.kernels)):
                return f"No miss could be recorded, so {self._folder} was not written."
            put_in_place(capture, self.scratch, self._folder)
        except (OSError, TunerError) as error:
            return f"Cannot write {self._folder}: {getattr(error, 'strerror', error)}"
        return f"Recorded {count} missed shape{'s' * (count > 1)}. Next: tuner search {shlex.quote(str(self._folder))}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
