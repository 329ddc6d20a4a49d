"""Which parameters change the binary, as learned from the binaries that trials report."""

from collections import Counter
from collections.abc import Iterable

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
        self._binaries: dict[tuple[Task, str, BinaryKey], str] = {}  # by all parameters but one
        self._same: Counter[str] = Counter()
        self._different: Counter[str] = Counter()

    def key(self, config: Config) -> BinaryKey:
        """Equal for configs that are expected to share a binary."""
        return tuple(map(config.get, self.compile_time))

    def learn(self, task: Task, config: Config, binary: str) -> bool:
        """Returns whether `compile_time` changed, which makes earlier keys out of date."""
        values = tuple(map(config.get, self._names))
        for i, name in enumerate(self._names):
            others = task, name, values[:i] + values[i + 1 :]
            if (earlier := self._binaries.get(others)) is not None:
                (self._same if earlier == binary else self._different)[name] += 1
            self._binaries[others] = binary
        before = self.compile_time
        self.compile_time = [name for name in self._names if self._same[name] <= _ODDS * self._different[name]]
        return self.compile_time != before
