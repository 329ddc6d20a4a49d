"""Where one command's trials and results go: the journal, MLflow and the progress display."""

import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tuner.bench.description import Description
from tuner.capture.pin.files import save_pin
from tuner.cli.render.console import warn
from tuner.cli.render.progress import Progress
from tuner.core import settings
from tuner.core.gpu import Gpu
from tuner.core.measurement import Trial
from tuner.core.result import Origin, Result
from tuner.search.journal import Journal, comparable
from tuner.search.loop import Listener
from tuner.search.task_state import TaskState
from tuner.tracking.recorder import Recorder


class Ledger:
    """Searches that run side by side share it, each from its own thread."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex[:12]
        self._recorder = Recorder(settings.store_dir())
        self._lock = threading.Lock()
        self._stopped = False
        self.first_trial_at: float | None = None
        self.new_trials = 0

    def __enter__(self) -> Self:
        try:
            self._journal = Journal(settings.store_dir())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if undelivered := self._recorder.close():
            warn(undelivered)

    def stored(self, origin: Origin) -> tuple[list[Trial], list[Trial]]:
        """The arguments of `Search.recall`."""
        with self._lock:
            stored = [(comparable(o) == comparable(origin), o, t) for o, t in self._journal.read(origin.template)]
        others = [trial for same, other, trial in stored if not same and other.timing == origin.timing]
        return [trial for same, _, trial in stored if same], others

    def listener(self, description: Description, gpu: Gpu, progress: Progress) -> Listener:
        return _Entries(self, description, gpu, progress)

    def stop(self) -> None:
        """Passes Ctrl-C on to searches in other threads."""
        self._stopped = True

    def add(self, description: Description, trial: Trial) -> None:
        with self._lock:
            self.first_trial_at = self.first_trial_at or time.monotonic()
            self.new_trials += 1
            self._journal.add(description.origin, trial, description.space.values)

    def record(self, origin: Origin, result: Result) -> None:
        with self._lock:
            self._recorder.record(origin, result, self._id)

    def show(self, search: tuple[Gpu, str], states: Sequence[TaskState], progress: Progress) -> None:
        if self._stopped:
            raise KeyboardInterrupt
        with self._lock:
            progress.show(search, states)


@dataclass
class _Entries(Listener):
    ledger: Ledger
    description: Description
    gpu: Gpu
    progress: Progress

    def trial(self, trial: Trial) -> None:
        self.ledger.add(self.description, trial)

    def result(self, result: Result) -> None:
        self.ledger.record(self.description.origin, result)
        if self.description.captured:
            save_pin(self.description.origin, result)

    def tick(self, states: Sequence[TaskState]) -> None:
        self.ledger.show((self.gpu, self.description.target), states, self.progress)
