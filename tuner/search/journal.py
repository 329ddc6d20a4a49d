"""Trials in the store: an Optuna journal, with one study for each task, source, Triton version and goal.

Optuna opens the file as it is. It is read and written here because Optuna's storage replays every line, which for
thousands of studies takes minutes; its lock outlives a killed process; and it gives up at a torn line.
"""

import fcntl
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, get_args

from tuner.core.errors import TunerError
from tuner.core.files import check_format
from tuner.core.measurement import Measurement, Status, Trial
from tuner.core.result import USUAL_COMPILER_OPTIONS, Origin
from tuner.core.task import Key, Task, Value, key_of

FORMAT = 1
FILE_NAME = "journal.log"

_MAX_HISTORY = 4000  # stored trials of other tasks that the sampler learns from
# Optuna's codes, which its stored journals fix.
_CREATE_STUDY, _DELETE_STUDY, _SET_STUDY_USER_ATTR, _CREATE_TRIAL = 0, 1, 2, 4
_MINIMIZE, _COMPLETE, _FAIL = 1, 1, 3
_TRIAL_LINE = re.compile(rb'\{"op_code":4,"worker_id":"[^"]*","study_id":(\d+),')
_COMPLETE_STATE = re.compile(rb'"state": ?(1),')
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

T = TypeVar("T", Origin, Task, Measurement)
_Line = tuple[int, int]  # its number, and where it starts


def comparable(origin: Origin) -> tuple[str, ...]:
    """What two trials of a task must share for one to stand in for the other."""
    options = () if origin.compiler_options == USUAL_COMPILER_OPTIONS else (origin.compiler_options,)
    rest = [word for word in origin.goal.words if word != origin.timing]
    return origin.template, origin.source, origin.harness, origin.triton, origin.timing, *options, *rest


def stands_in(stored: Origin, current: Origin) -> bool:
    """Whether stored trials count for the current template. The first release stored shorter hashes."""
    if not stored.reference and {stored.source, stored.harness} <= set(current.older_hashes):
        stored = replace(stored, source=current.source, harness=current.harness)
    return comparable(stored) == comparable(current)


def attributes_of(measurement: Measurement) -> dict[str, Any]:
    """A trial's user attributes: all that was measured but the latency, which is its value."""
    return {name: value for name, value in vars(measurement).items() if value is not None and name != "latency_us"}


@dataclass
class _Study:
    number: int
    about: tuple[Origin, Task] | None = None  # None for someone else's study, or one whose creator was killed
    lines: list[_Line] = field(default_factory=list)  # of its trials
    passed: dict[Key, int] = field(default_factory=dict)  # where a config's line starts, if this process has met it


class Journal:
    """Notes where each study's lines are, and parses only those that are asked for."""

    def __init__(self, store: Path) -> None:
        self._path, self._worker = store / FILE_NAME, str(uuid.uuid4())
        self._start_over()
        with suppress(FileNotFoundError), self._opened():
            pass

    def _start_over(self) -> None:
        self._studies: list[_Study] = []
        self._by_name: dict[str, _Study] = {}  # those not deleted
        self._lines = self._end = 0

    def read(
        self, template: str | None = None, is_wanted: Callable[[Task], bool] = lambda task: True
    ) -> list[tuple[Origin, Trial]]:
        """The last verdict on each config of each wanted study, oldest first; only of this template, if given."""
        with suppress(FileNotFoundError), self._opened() as file:
            own = [(s, task) for s, origin, task in self._ours() if template in (None, origin.template)]
            return self._trials(file, [study for study, task in own if is_wanted(task)])
        return []

    def recall(self, origin: Origin, tasks: Collection[Task]) -> list[Trial]:
        """What a search starts from: its tasks' comparable trials, and the template's latest trials of other tasks."""
        with suppress(FileNotFoundError), self._opened() as file:
            related = [found for found in self._ours() if _related(found[1], origin)]
            same = [s for s, other, task in related if task in tasks and stands_in(other, origin)]
            others = [study for study, _, task in related if task not in tasks]
            found = self._trials(file, same) + self._trials(file, others, _MAX_HISTORY)
            return list({(trial.task, key_of(trial.config)): trial for _, trial in found}.values())
        return []

    def add(self, origin: Origin, trial: Trial, values: Mapping[str, tuple[Value, ...]]) -> None:
        """Only finished trials are written, each as one line, so a killed search leaves none running.

        Each carries its own choices, so a study stays whole when its space is widened or reordered.
        """
        found, task, key = trial.measurement, trial.task, key_of(trial.config)
        choices = {name: tuple(dict.fromkeys([*values.get(name, ()), value])) for name, value in trial.config.items()}
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        name = _study_name(origin, task)
        with self._opened(write=True) as file:
            if name not in self._by_name:
                self._append(file, _CREATE_STUDY, study_name=name, directions=[_MINIMIZE])
            study = self._by_name[name]
            if study.about != (origin, task):
                about = {"format": FORMAT, "origin": asdict(origin), "task": asdict(task)}
                self._append(file, _SET_STUDY_USER_ATTR, study_id=study.number, user_attr={"tuner": about})
            start = self._end
            self._append(
                file,
                _CREATE_TRIAL,
                study_id=study.number,
                datetime_start=now,
                state=_COMPLETE if found.ok else _FAIL,
                value=found.latency_us,
                datetime_complete=now,
                distributions={name: _distribution(*listed) for name, listed in choices.items()},
                params={name: choices[name].index(value) for name, value in trial.config.items()},
                user_attrs=attributes_of(found),
            )
            if found.ok:
                study.passed[key] = start
            elif key in study.passed:
                _mark_failed(file, study.passed.pop(key))

    def _ours(self) -> list[tuple[_Study, Origin, Task]]:
        return [(study, *study.about) for study in self._by_name.values() if study.about]

    @contextmanager
    def _opened(self, write: bool = False) -> Iterator[BinaryIO]:
        """The file, locked and indexed to its last whole line. A lock on the file itself holds across NFS clients."""
        try:
            if write and not self._path.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT if write else os.O_RDONLY, 0o666)
            # No fsync: it would cost more than a trial, and only a power cut loses what was written.
            with os.fdopen(descriptor, "r+b") if write else os.fdopen(descriptor, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX if write else fcntl.LOCK_SH)
                if os.fstat(descriptor).st_size < self._end:  # it was moved away
                    self._start_over()
                file.seek(self._end)
                for line in file:
                    if line.endswith(b"\n"):
                        self._index(line)
                    elif write:  # its writer was killed
                        file.truncate(self._end)
                yield file
        except OSError as error:
            if write:
                kept = "Finished trials are kept, and the same command resumes"
                raise TunerError(f"cannot write {self._path}: {error.strerror}. {kept}") from None
            if isinstance(error, FileNotFoundError):
                raise
            raise TunerError(f"cannot read {self._path}: {error.strerror}") from None

    def _append(self, file: BinaryIO, operation: int, **log: object) -> None:
        line = json.dumps({"op_code": operation, "worker_id": self._worker, **log}, separators=(",", ":")) + "\n"
        file.seek(self._end)
        file.write(line.encode())
        file.flush()
        self._index(line.encode())

    def _index(self, line: bytes) -> None:
        """Follows Optuna's numbering of studies, in which creating a name that exists does nothing."""
        try:
            head = _TRIAL_LINE.match(line)
            log: Any = {"op_code": _CREATE_TRIAL, "study_id": int(head[1])} if head else json.loads(line)
            if log["op_code"] == _CREATE_TRIAL:
                self._studies[log["study_id"]].lines.append((self._lines + 1, self._end))
            elif log["op_code"] == _CREATE_STUDY and log["study_name"] not in self._by_name:
                self._studies.append(self._by_name.setdefault(log["study_name"], _Study(len(self._studies))))
            elif log["op_code"] == _DELETE_STUDY:
                self._by_name = {name: s for name, s in self._by_name.items() if s.number != log["study_id"]}
            elif log["op_code"] == _SET_STUDY_USER_ATTR and (about := log["user_attr"].get("tuner")):
                check_format(self._path, about.get("format"), FORMAT)
                origin, task = _parse_origin(about["origin"]), _revive(Task, about["task"])
                texts = [*comparable(origin), origin.file, origin.reference, *origin.older_hashes, *task.key[:3]]
                hash((origin, task, "".join(texts)))  # raises for a field's wrong type
                self._studies[log["study_id"]].about = origin, task
        except _DAMAGE:
            raise self._damaged(self._lines + 1) from None
        self._lines, self._end = self._lines + 1, self._end + len(line)

    def _trials(self, file: BinaryIO, studies: Iterable[_Study], most: int = 0) -> list[tuple[Origin, Trial]]:
        """From the last `most` lines of these studies, or from all."""
        lines = sorted(((line, study) for study in studies for line in study.lines), key=lambda item: item[0])
        latest: dict[tuple[int, Key], tuple[Origin, Trial]] = {}
        for (number, start), study in lines[-most:]:
            assert study.about is not None
            file.seek(start)
            try:
                if trial := _parse_trial(study.about[1], json.loads(file.readline())):
                    key = key_of(trial.config)
                    latest.pop((study.number, key), None)
                    latest[study.number, key] = study.about[0], trial
                    if trial.measurement.ok:
                        study.passed[key] = start
            except _DAMAGE:
                raise self._damaged(number) from None
        return list(latest.values())

    def _damaged(self, line: int) -> TunerError:
        return TunerError(f"{self._path} is damaged at line {line}; move it away to start afresh")


@lru_cache(1024)
def _study_name(origin: Origin, task: Task) -> str:
    digest = hashlib.sha256(json.dumps([task.key, comparable(origin)]).encode()).hexdigest()[:12]
    return f"{task} on {task.gpu} ({digest})"


def _related(one: Origin, other: Origin) -> bool:
    return (one.template, one.timing, one.goal) == (other.template, other.timing, other.goal)


def _parse_origin(stored: dict[str, Any]) -> Origin:
    origin = _revive(Origin, stored)
    try:
        comparable(origin)
    except TunerError:  # its goal is none
        raise ValueError from None
    return replace(origin, older_hashes=tuple(origin.older_hashes))


def _parse_trial(task: Task, log: dict[str, Any]) -> Trial | None:
    """None for a trial that someone else added to the study."""
    if "status" not in log.get("user_attrs", ()):
        return None
    config = {name: _choices(text)[int(log["params"][name])] for name, text in log["distributions"].items()}
    found = _revive(Measurement, log["user_attrs"] | {"latency_us": log["value"]})
    numbers = [found.latency_us if found.ok else 0, found.compile_s or 0, found.limit_s or 0, found.gate_version]
    texts = [found.reason or "", found.binary or ""]
    if (
        found.status not in get_args(Status)
        or not all(math.isfinite(number) for number in numbers)  # type: ignore[arg-type]
        or not all(isinstance(text, str) for text in texts)
        or not isinstance(found.neighbour, dict | None)
    ):
        raise ValueError
    return Trial(task, config, found)


def _mark_failed(file: BinaryIO, start: int) -> None:
    """Changes one digit of a line, so that Optuna does not take a config that was later rejected for the best."""
    file.seek(start)
    if state := _COMPLETE_STATE.search(file.readline()):
        file.seek(start + state.start(1))
        file.write(b"%d" % _FAIL)


@lru_cache(1024, typed=True)
def _distribution(*choices: Value) -> str:
    return json.dumps({"name": "CategoricalDistribution", "attributes": {"choices": choices}})


@lru_cache(1024)
def _choices(distribution: str) -> list[Value]:
    return list(json.loads(distribution)["attributes"]["choices"])


def _revive(kind: type[T], stored: dict[str, Any]) -> T:
    return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})
