"""The configs that a task has left to try."""

import numpy as np

from tuner.core.domain import Domain, Rows
from tuner.core.task import Config


class Pool:
    """All of a small domain. Of a large one, a sample that is drawn again when it runs out."""

    def __init__(self, domain: Domain, limit: int, rng: np.random.Generator) -> None:
        self.domain = domain
        self._limit, self._rng = limit, rng
        self._taken: set[bytes] = set()
        self._draw()

    def _draw(self) -> None:
        # Asking for more than were taken leaves an untried row, if the domain has one.
        self.rows, self.complete = self.domain.candidates(self._limit + len(self._taken), self._rng)
        self._places = {row.tobytes(): i for i, row in enumerate(self.rows)}
        self._free = np.array([key not in self._taken for key in self._places], bool)

    def take(self, config: Config) -> None:
        if (row := self.domain.encode(config)) is not None:
            self._taken.add(row.tobytes())
            if (place := self._places.get(row.tobytes())) is not None:
                self._free[place] = False

    def offers(self, row: Rows) -> bool:
        return row.tobytes() not in self._taken and bool(self.domain.allows(row[None])[0])

    def left(self) -> Rows:
        if not self.complete and not self._free.any():
            self._draw()
        return self.rows[self._free]
