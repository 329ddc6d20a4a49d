"""Cases that are kept, so that the next config is checked without running the reference again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from tuner.core.errors import TunerError
from tuner.gate.case import Case


class CaseCache:
    """The cases of full gates, up to `limit` bytes. The least recently used goes first."""

    def __init__(self, limit: float = 0) -> None:
        self._limit = limit
        self._cases: OrderedDict[Hashable, Case] = OrderedDict()
        self._refusals: dict[Hashable, str] = {}

    def get(self, key: Hashable, build: Callable[[], Case]) -> Case:
        """The kept case, or a new one. Inputs that `build` has refused once are refused without a second try."""
        if key in self._refusals:
            raise TunerError(self._refusals[key])
        try:
            case = self._cases[key] = self._cases.pop(key) if key in self._cases else build()
        except TunerError as error:
            self._refusals[key] = str(error)
            raise
        self.resize(self._limit)
        return case

    def resize(self, limit: float) -> None:
        self._limit = limit
        while self._cases and sum(case.nbytes for case in self._cases.values()) > limit:
            self._cases.popitem(last=False)
