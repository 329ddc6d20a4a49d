"""What this search has compiled, and so which configs are nearly free to try."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.core.domain import Domain, Rows
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task, Value

_Values = tuple[Value, ...]


class Compiles:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._shaping = list(names)  # the parameters that change the binary, as far as is known
        self._started: dict[_Values, Config] = {}
        self._finished: dict[_Values, bool] = {}  # whether it ever ran
        self._states: dict[_Values, bool] = {}  # by the shaping parameters: whether the compile is over
        self._binaries: dict[tuple[Task, str, _Values], str] = {}  # by all parameters but one
        self._same_binary: Counter[str] = Counter()
        self._other_binary: Counter[str] = Counter()
        self.working: list[Config] = []

    def start(self, config: Config) -> None:
        self._started[_values(config, self._names)] = config
        self._states.setdefault(_values(config, self._shaping), False)

    def abandon(self, config: Config) -> None:
        """Its trial may never finish, so another task must be free to compile it."""
        if (key := _values(config, self._names)) not in self._finished:
            self._started.pop(key, None)
        if self._states.get(shaping := _values(config, self._shaping)) is False:
            del self._states[shaping]

    def finish(self, trial: Trial) -> bool:
        """Returns whether this trial was the first with its config."""
        config, key = trial.config, _values(trial.config, self._names)
        first = key not in self._finished
        if trial.measurement.ok and not self._finished.get(key):
            self.working.append(config)
        self._finished[key] = trial.measurement.ok or self._finished.get(key, False)
        self._states[_values(config, self._shaping)] = True
        if trial.measurement.binary is not None:
            self._compare(trial.task, key, trial.measurement.binary)
        return first

    def _compare(self, task: Task, key: _Values, binary: str) -> None:
        """A parameter is a run-time one if changing it alone nearly always leaves the binary the same."""
        for i, name in enumerate(self._names):
            if (earlier := self._binaries.get(rest := (task, name, key[:i] + key[i + 1 :]))) is not None:
                (self._same_binary if earlier == binary else self._other_binary)[name] += 1
            self._binaries[rest] = binary
        shaping = [name for name in self._names if self._same_binary[name] <= 4 * self._other_binary[name]]
        if shaping != self._shaping:
            self._shaping, self._states = shaping, {}
            for values, config in self._started.items():
                own = _values(config, shaping)
                self._states[own] = self._states.get(own, False) or values in self._finished

    def states(self, configs: Sequence[Config]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which configs are compiled, and which are being compiled."""
        found = [self._states.get(_values(config, self._shaping)) for config in configs]
        return np.array([state is True for state in found], bool), np.array([state is False for state in found], bool)

    def never_ran(self, configs: Sequence[Config]) -> NDArray[np.bool_]:
        """Which configs have failed on every task that tried them."""
        return np.array([self._finished.get(_values(config, self._names)) is False for config in configs], bool)

    def vary(self, domain: Domain, rows: Rows, rng: np.random.Generator) -> Rows:
        """The same rows with their run-time parameters drawn afresh."""
        varied = rows.copy()
        for i, (name, listed) in enumerate(domain.values.items()):
            if name not in self._shaping:
                varied[:, i] = rng.integers(len(listed), size=len(rows))
        return varied


def _values(config: Config, names: Sequence[str]) -> _Values:
    return tuple(map(config.get, names))
