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
_NEW, _COMPILING, _COMPILED = range(3)


class Compiles:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.keys = names, BinaryKeys(names)
        self._started: dict[Values, Config] = {}
        self._passed: dict[Values, bool] = {}  # of the finished configs: whether one ever ran
        self._numbers: dict[BinaryKey, int] = {}
        self._states = np.zeros(64, np.int8)  # by number
        self.working: list[Config] = []
        # By binary, stored trials included: the first trial, and the first that passed.
        self.first: dict[str, Trial] = {}
        self.first_passed: dict[str, Trial] = {}
        self.median_s = 0.0

    def values(self, config: Config) -> Values:
        return tuple(map(config.get, self._names))

    def start(self, config: Config) -> None:
        self._started[self.values(config)] = config
        self._advance(self.values(config), _COMPILING)

    def abandon(self, config: Config) -> None:
        """Its trial may never finish, so another task must be free to compile it."""
        if (values := self.values(config)) not in self._passed:
            self._started.pop(values, None)
        (number,) = self.numbers([values])
        if self._states[number] == _COMPILING:
            self._states[number] = _NEW

    def _advance(self, values: Values, state: int) -> None:
        (number,) = self.numbers([values])
        self._states[number] = max(self._states[number], state)

    def finish(self, trial: Trial) -> bool:
        """A trial of this search. Returns whether it was the first with its config."""
        values = self.values(trial.config)
        passed = self._passed.get(values)
        if trial.measurement.ok and not passed:
            self.working.append(trial.config)
        self._passed[values] = trial.measurement.ok or bool(passed)
        self._advance(values, _COMPILED)
        return passed is None

    def learn(self, trial: Trial) -> bool:
        """Any trial, also a stored one, whose binary may be gone from the cache. Returns whether `numbers` changed."""
        if (binary := trial.measurement.binary) is None:
            return False
        if self.first.setdefault(binary, trial) is trial:
            self.median_s = median(each.measurement.compile_s or 0 for each in self.first.values())
        if trial.measurement.ok:
            self.first_passed.setdefault(binary, trial)
        if changed := self.keys.learn(trial.task, trial.config, binary):
            self._numbers, self._states = {}, 0 * self._states
            for values in self._started:
                self._advance(values, _COMPILED if values in self._passed else _COMPILING)
        return changed

    def binary_of(self, task: Task, config: Config) -> BinaryKey:
        """The config's key, with the task's dtype and its dimensions that are not sizes, which also decide a binary."""
        return task.dtype, *(value for value in task.shape.values() if type(value) is not int), *self.keys.key(config)

    def numbers(self, configs: Sequence[Values]) -> NDArray[np.intp]:
        """A small number for each config, equal for those that are expected to share a binary."""
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in map(self.keys.of_values, configs)]
        if len(self._numbers) > len(self._states):
            self._states = np.pad(self._states, (0, len(self._numbers)))
        return np.array(numbers, np.intp)

    def compiled(self, numbers: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.asarray(self._states[numbers] == _COMPILED)

    def started(self, numbers: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Which binaries are compiled or being compiled."""
        return np.asarray(self._states[numbers] != _NEW)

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
