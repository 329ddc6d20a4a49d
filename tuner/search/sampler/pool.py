"""The configs that a task has left to try."""

import math

import numpy as np
from numpy.typing import NDArray

from tuner.core.domain import Domain, Rows
from tuner.core.task import Config, Value

_LIMIT = 20_000
_HUGE, _PLENTY = 10**7, 500
_EVERY_VALUE = 32  # a longer list of numbers is crossed in strides of 1, 2, 4, ...


def as_number(value: Value) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


class Pool:
    """All of a small domain. Of a large one, a sample that is drawn again when it runs out."""

    def __init__(self, domain: Domain, rng: np.random.Generator) -> None:
        self.domain, self._rng = domain, rng
        self._multipliers = rng.integers(2**63, size=len(domain.values))
        self._taken: set[int] = set()
        # Each parameter's positions, in rising order of value.
        self._orders = [np.argsort([as_number(v) or 0 for v in vs], kind="stable") for vs in domain.values.values()]
        self._ranks = [np.argsort(order) for order in self._orders]
        # A row for each value of each short list, with -1 for the parameters that stay.
        moves = [(i, at) for i, order in enumerate(self._orders) if len(order) <= _EVERY_VALUE for at in order]
        self._moves = np.full((len(moves), len(self._orders)), -1, np.int32)
        for move, (i, at) in zip(self._moves, moves, strict=True):
            move[i] = at
        self._draw()

    def _codes(self, rows: Rows) -> NDArray[np.int64]:
        """A hash of each row."""
        return np.asarray(rows @ self._multipliers)

    def _list(self) -> tuple[Rows, bool]:
        sizes = [len(order) for order in self._orders]
        # Walking a space of 10^9 configs takes 0.4 s, so first see whether plenty of random rows obey its rules.
        if math.prod(sizes) > _HUGE:
            rows = self._rng.integers(sizes, size=(_LIMIT, len(sizes)), dtype=np.int32)
            rows = rows[self.domain.allows(rows)]
            if len(np.unique(self._codes(rows))) > _PLENTY + len(self._taken):
                return rows, False
        # Asking for more than were taken leaves an untried row, if the domain has one.
        return self.domain.candidates(_LIMIT + len(self._taken), self._rng)

    def _draw(self) -> None:
        rows, self._complete = self._list()
        self._sorted, places = np.unique(self._codes(rows), return_index=True)
        self.rows, self._free = rows[places], ~np.isin(self._sorted, list(self._taken))

    def take(self, config: Config) -> None:
        if (row := self.domain.encode(config)) is not None:
            self._taken.add(code := int(self._codes(row[None])[0]))
            place = np.searchsorted(self._sorted, code)
            if place < len(self._sorted) and self._sorted[place] == code:
                self._free[place] = False

    def sample(self, most: int) -> Rows:
        """Untried rows at random. Empty only if there is none."""
        if not self._complete and not self._free.any():
            self._draw()
        free = np.flatnonzero(self._free)
        return self.rows.take(self._rng.choice(free, min(most, len(free)), replace=False), axis=0)

    def untried(self, rows: Rows, besides: Rows | None = None) -> Rows:
        """Those of `rows` that are allowed and untried, each once."""
        codes, places = np.unique(self._codes(rows), return_index=True)
        keep = np.ones(len(codes), bool) if besides is None else ~np.isin(codes, self._codes(besides))
        if self._complete and len(self._sorted):
            found = np.minimum(np.searchsorted(self._sorted, codes), len(self._sorted) - 1)
            return np.asarray(rows[places[keep & (self._sorted[found] == codes) & self._free[found]]])
        rows = rows[places[keep & np.array([code not in self._taken for code in codes.tolist()], bool)]]
        return np.asarray(rows[self.domain.allows(rows)])

    def beside(self, row: Rows) -> Rows:
        """As `around`, but a number moves only to the next value up or down."""
        rows = self.around(row[None])
        near = np.ones(len(rows), bool)
        for i, (listed, ranks) in enumerate(zip(self.domain.values.values(), self._ranks, strict=True)):
            if all(as_number(value) is not None for value in listed):
                near &= abs(ranks[rows[:, i]] - ranks[row[i]]) <= 1
        return np.asarray(rows[near])

    def around(self, rows: Rows) -> Rows:
        """The rows that differ from these in one parameter, whether allowed or not."""
        moved = [
            np.where(self._moves < 0, rows[:, None], self._moves).reshape(len(rows) * len(self._moves), rows.shape[1])
        ]
        for i, (order, ranks) in enumerate(zip(self._orders, self._ranks, strict=True)):
            if len(order) > _EVERY_VALUE:
                strides = 2 ** np.arange(len(order).bit_length())
                moved.append(np.repeat(rows, 2 * len(strides), axis=0))
                moved[-1][:, i] = order.take(ranks[rows[:, i], None] + np.r_[strides, -strides], mode="clip").ravel()
        return np.concatenate(moved)
