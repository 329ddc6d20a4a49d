"""What a search has compiled, and so which configs are nearly free to try."""

from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray

from tuner.core.binaries import BinaryKey, BinaryKeys
from tuner.core.domain import Domain, Rows
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task, Value

Values = tuple[Value, ...]  # a config, in the order of the names


class Compiles:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.keys = names, BinaryKeys(names)
        self._started: dict[Values, Config] = {}
        self._passed: dict[Values, bool] = {}  # of the finished configs: whether one ever ran
        self._done: dict[BinaryKey, bool] = {}  # of the started compiles
        self.working: list[Config] = []
        # By binary, stored trials included: the first trial, and the first that passed.
        self.first: dict[str, Trial] = {}
        self.first_passed: dict[str, Trial] = {}
        self.median_s = 0.0

    def values(self, config: Config) -> Values:
        return tuple(map(config.get, self._names))

    def start(self, config: Config) -> None:
        self._started[self.values(config)] = config
        self._done.setdefault(self.keys.key(config), False)

    def abandon(self, config: Config) -> None:
        """Its trial may never finish, so another task must be free to compile it."""
        if (values := self.values(config)) not in self._passed:
            self._started.pop(values, None)
        if self._done.get(key := self.keys.key(config)) is False:
            del self._done[key]

    def finish(self, trial: Trial) -> bool:
        """A trial of this search. Returns whether it was the first with its config."""
        values = self.values(trial.config)
        passed = self._passed.get(values)
        if trial.measurement.ok and not passed:
            self.working.append(trial.config)
        self._passed[values] = trial.measurement.ok or bool(passed)
        self._done[self.keys.key(trial.config)] = True
        return passed is None

    def learn(self, trial: Trial) -> None:
        """Any trial, also a stored one, whose binary may be gone from the cache."""
        if (binary := trial.measurement.binary) is None:
            return
        if self.first.setdefault(binary, trial) is trial:
            self.median_s = median(each.measurement.compile_s or 0 for each in self.first.values())
        if trial.measurement.ok:
            self.first_passed.setdefault(binary, trial)
        if self.keys.learn(trial.task, trial.config, binary):
            self._done = {}
            for values, config in self._started.items():
                key = self.keys.key(config)
                self._done[key] = self._done.get(key, False) or values in self._passed

    def binary_of(self, task: Task, config: Config) -> BinaryKey:
        """The config's key, with the task's dtype and its dimensions that are not sizes, which also decide a binary."""
        return task.dtype, *(value for value in task.shape.values() if type(value) is not int), *self.keys.key(config)

    def states(self, configs: Sequence[Values]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which configs are compiled, and which are being compiled."""
        found = np.array([self._done.get(key, -1) for key in map(self.keys.of_values, configs)], np.int8)
        return found == 1, found == 0

    def never_ran(self, configs: Sequence[Values]) -> NDArray[np.bool_]:
        """Which configs have failed on every task that tried them."""
        return np.array([passed is False for passed in map(self._passed.get, configs)], bool)

    def vary(self, domain: Domain, rows: Rows, rng: np.random.Generator) -> Rows:
        """The same rows with their run-time parameters drawn afresh."""
        varied = rows.copy()
        for i, (name, listed) in enumerate(domain.values.items()):
            if name not in self.keys.compile_time:
                varied[:, i] = rng.integers(len(listed), size=len(rows))
        return varied
