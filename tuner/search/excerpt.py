"""A few studies of a journal. Optuna replays every line of one, which for thousands of studies takes minutes."""

import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.measurement import Trial
from tuner.core.result import Origin
from tuner.core.task import Task
from tuner.search.journal import FILE_NAME, Journal
from tuner.tracking.run import DAMAGE

_CREATE_STUDY, _SET_STUDY_USER_ATTR = 0, 2  # Optuna's operation codes, which its stored journals fix
_HEAD = re.compile(rb'\{"op_code": ?(\d+), ?"worker_id": ?"[^"]*"(?:, ?"study_id": ?(\d+))?')


def read_trials(store: Path, tasks: Collection[Task]) -> list[tuple[Origin, Trial]]:
    """As `Journal.read` gives them, for these tasks only."""
    path, wanted = store / FILE_NAME, set[bytes]()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with path.open("rb") as journal, Path(scratch, FILE_NAME).open("wb") as excerpt:
                for line in journal:
                    if not line.endswith(b"\n"):
                        break  # a search is writing it
                    if not (head := _HEAD.match(line)):
                        raise ValueError
                    operation, study = int(head[1]), head[2]
                    if operation == _SET_STUDY_USER_ATTR and _task(line) in tasks:
                        wanted.add(study)
                    # Studies are numbered as they are created, so every creation stays.
                    if operation == _CREATE_STUDY or study in wanted:
                        excerpt.write(line)
        except OSError as error:
            raise TunerError(f"cannot read {path}: {error.strerror}") from None
        except DAMAGE:
            raise TunerError(f"{path} is damaged") from None
        try:
            return Journal(Path(scratch)).read()
        except TunerError as error:
            raise TunerError(str(error).replace(scratch, str(store))) from None


def _task(line: bytes) -> Task | None:
    about = json.loads(line)["user_attr"].get("tuner")
    return about and Task(*(about["task"][key] for key in ("kernel", "gpu", "dtype", "shape")))
