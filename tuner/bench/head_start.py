"""Starts torch's import, which a search waits longest for, before the card is known."""

from typing import Self

from tuner.bench.cards import expects_card
from tuner.bench.workers import Nursery


class HeadStart:
    """Finding the card takes up to a second, so this guesses whether there will be one."""

    def __init__(self, wanted: str) -> None:
        self._interpret = not expects_card(wanted)
        self._nursery: Nursery | None = Nursery(self._interpret)

    def take(self, interpret: bool) -> Nursery | None:
        """The nursery, if the guess was right. The caller closes it."""
        if interpret != self._interpret:
            self.__exit__()
        nursery, self._nursery = self._nursery, None
        return nursery

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._nursery:
            self._nursery.close()
            self._nursery = None
