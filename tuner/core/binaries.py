"""Which parameters change the binary, as learned from the binaries that trials report."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

from tuner.core.task import Config, Task, Value

BinaryKey = tuple[Value, ...]

# A compile-time parameter can leave some binaries unchanged, as `num_stages` does where there is no loop.
_ODDS = 4


class BinaryKeys:
    """Predicts which configs share a binary: those that differ only in run-time parameters.

    A parameter is a run-time one if changing it alone, on one task, nearly always leaves the binary the same.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self.compile_time = self._names  # as far as is known
        self._mask = [True] * len(self._names)
        self._binaries: dict[Task, dict[tuple[str, BinaryKey], str]] = {}  # by all parameters but one
        self._same: Counter[str] = Counter()
        self._different: Counter[str] = Counter()

    def key(self, config: Config) -> BinaryKey:
        """Equal for configs that are expected to share a binary."""
        return tuple(map(config.get, self.compile_time))

    def of_values(self, values: tuple[Value, ...]) -> BinaryKey:
        """The key of a config that is given as its values, in the order of the names."""
        return tuple(compress(values, self._mask))

    def learn(self, task: Task, config: Config, binary: str) -> bool:
        """Returns whether `compile_time` changed, which makes earlier keys out of date."""
        values, binaries = tuple(map(config.get, self._names)), self._binaries.setdefault(task, {})
        for i, name in enumerate(self._names):
            others = name, values[:i] + values[i + 1 :]
            if (earlier := binaries.get(others)) is not None:
                (self._same if earlier == binary else self._different)[name] += 1
            binaries[others] = binary
        before, self._mask = self._mask, [self._same[name] <= _ODDS * self._different[name] for name in self._names]
        self.compile_time = list(compress(self._names, self._mask))
        return self._mask != before
