"""What a search optimises for. Results of different goals are never merged, ranked or compared with each other."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tuner.core.errors import TunerError


@dataclass(frozen=True, order=True)
class Goal:
    bitwise: bool = False  # only configs whose results equal the default's bit for bit

    def __post_init__(self) -> None:
        if not isinstance(self.bitwise, bool):
            raise TunerError(f"bitwise must be true or false, not {self.bitwise!r:.60}")

    @classmethod
    def named_in(cls, keys: Mapping[str, Any]) -> "Goal":
        """The goal that a file's keys name. A key that is missing has its usual value."""
        return cls().changed(keys)

    def changed(self, keys: Mapping[str, Any]) -> "Goal":
        """With the values of those keys that are fields and are not None."""
        given = {field.name: keys[field.name] for field in fields(self) if keys.get(field.name) is not None}
        return Goal(**vars(self) | given)

    @property
    def keys(self) -> dict[str, Any]:
        """The fields that do not have their usual values, as a file names them."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}

    @property
    def words(self) -> list[str]:
        """The same for a title or a name. The usual goal has none."""
        return [name if value is True else value for name, value in self.keys.items()]

    def __str__(self) -> str:
        """As flags."""
        return "--bitwise" if self.bitwise else "--no-bitwise"


USUAL_GOAL = Goal()
