"""The configs that one task may try, as rows of numbers for a sampler.

A row holds, for each parameter in order, the position of its value in that parameter's list.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.core.space import Facts, Space
from tuner.core.task import Config, Value

Rows = NDArray[np.int32]

# The most partial configs held at once while walking a space, which bounds time and memory for any size.
_FRONTIER = 400_000


class Domain(ABC):
    sms: int | None = None  # the card's multiprocessors, where they are known

    def __init__(self, values: Mapping[str, tuple[Value, ...]]) -> None:
        self.values = values
        self._positions = [{value: i for i, value in enumerate(listed)} for listed in values.values()]

    def decode(self, row: Rows) -> Config:
        return {name: listed[i] for (name, listed), i in zip(self.values.items(), row.tolist(), strict=True)}

    def encode(self, config: Config) -> Rows | None:
        """The config's row, or None if it has other parameters or values."""
        if config.keys() != self.values.keys():
            return None
        row = [positions.get(config[name]) for name, positions in zip(self.values, self._positions, strict=True)]
        return None if None in row else np.array(row, np.int32)

    @abstractmethod
    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        """Which of these rows may be tried."""

    @abstractmethod
    def candidates(self, limit: int, rng: np.random.Generator) -> tuple[Rows, bool]:
        """Up to `limit` distinct allowed rows, at random if there are more, and whether they are all there is."""

    def would_allow(self, config: Config) -> bool:
        """Whether this config could be tried if the space listed its values. A table of configs cannot say."""
        return False

    def features(self, rows: Rows) -> NDArray[np.float64]:
        """The template's derived features, one column each."""
        return np.empty((len(rows), 0))


class RuleDomain(Domain):
    """A space, under its rules for one shape, dtype and card."""

    def __init__(self, space: Space, facts: Facts) -> None:
        super().__init__(space.values)
        self._space = space
        self._facts = facts
        self.sms = sms if isinstance(sms := facts.get("sms"), int) else None
        self._columns = {name: _column(listed) for name, listed in space.values.items()}

    def _named(self, rows: Rows) -> dict[str, Any]:
        """Facts and parameter columns by name. Rows may lack their last parameters."""
        bound = zip(self._columns.items(), rows.T, strict=False)
        return {**self._facts, **{name: column[positions] for (name, column), positions in bound}}

    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        named, allowed = self._named(rows), np.ones(len(rows), bool)
        for rule in self._space.rules:
            allowed &= rule.holds(named)
        return allowed

    def would_allow(self, config: Config) -> bool:
        return self._space.broken_rule(config, self._facts) is None

    def candidates(self, limit: int, rng: np.random.Generator) -> tuple[Rows, bool]:
        rows, complete = self._walk(min(_FRONTIER, 4 * limit + 1000), rng)
        if not complete and len(rows) <= limit:
            rows, complete = self._walk(_FRONTIER, rng)
        if len(rows) > limit:
            return rows[rng.choice(len(rows), limit, replace=False)], False
        return rows, complete

    def _walk(self, frontier: int, rng: np.random.Generator) -> tuple[Rows, bool]:
        # Adds one parameter at a time and applies each rule as soon as it can, so that tight rules in a huge space
        # still leave rows, where drawing whole configs and rejecting them would leave none.
        rows, complete = np.zeros((1, 0), np.int32), True
        waiting, unbound = list(self._space.rules), set(self.values)
        for name, listed in self.values.items():
            count = len(rows) * len(listed)
            picks = np.arange(count) if count <= frontier else rng.choice(count, frontier, replace=False)
            complete &= len(picks) == count
            rows = np.column_stack([rows[picks // len(listed)], (picks % len(listed)).astype(np.int32)])
            unbound.remove(name)
            for rule in [rule for rule in waiting if not rule.names & unbound]:
                waiting.remove(rule)
                rows = rows[np.broadcast_to(rule.holds(self._named(rows)), len(rows))]
        return rows, complete

    def features(self, rows: Rows) -> NDArray[np.float64]:
        named, table = self._named(rows), np.empty((len(rows), len(self._space.features)))
        for i, feature in enumerate(self._space.features.values()):
            table[:, i] = feature.evaluate(named)
        return np.nan_to_num(table, nan=0.0, posinf=0.0, neginf=0.0)


def _column(values: tuple[Value, ...]) -> NDArray[Any]:
    if all(isinstance(value, int | float) for value in values):
        return np.array(values, np.float64)
    return np.array(values, None if all(isinstance(value, str) for value in values) else object)
