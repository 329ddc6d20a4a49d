"""The binaries that a search has, which configs share one, and what they took to compile."""

from statistics import median

from tuner.core.measurement import Trial
from tuner.core.task import Config, Task

# What decides a binary: the dtype, the dimensions that are not sizes, and the parameters that are not run-time ones.
Build = tuple[object, ...]


class Stock:
    def __init__(self) -> None:
        self.run_time: set[str] = set()  # parameters that have differed between two trials of one binary
        self.working: dict[str, Trial] = {}  # a trial that passed, by binary
        self._first: dict[str, Trial] = {}
        self.usual_s = 0.0

    def __len__(self) -> int:
        return len(self._first)

    def add(self, trial: Trial) -> bool:
        """Returns whether that was news."""
        binary, before = trial.measurement.binary, (len(self), len(self.working), len(self.run_time))
        if binary is None:
            return False
        if (first := self._first.setdefault(binary, trial)) is trial:
            self.usual_s = median(each.measurement.compile_s or 0 for each in self._first.values())
        self.run_time |= {name for name, value in trial.config.items() if first.config.get(name, value) != value}
        if trial.measurement.ok:
            self.working.setdefault(binary, trial)
        return before != (len(self), len(self.working), len(self.run_time))

    def build_of(self, task: Task, config: Config) -> Build:
        kinds = (item for item in task.shape.items() if type(item[1]) is not int)
        return task.dtype, *kinds, *sorted(item for item in config.items() if item[0] not in self.run_time)

    def builds(self) -> set[Build]:
        return {self.build_of(trial.task, trial.config) for trial in self._first.values()}
