"""What a search optimises for. Results of different goals are never merged, ranked or compared with each other."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tuner.core.errors import TunerError, choices

TIMINGS = ("cold", "warm", "sustained")
OBJECTIVES = ("time", "energy")


@dataclass(frozen=True, order=True)
class Goal:
    timing: str = "cold"
    objective: str = "time"
    bitwise: bool = False  # only configs whose results equal the default's bit for bit

    def __post_init__(self) -> None:
        for name, known in ("timing", TIMINGS), ("objective", OBJECTIVES):
            if not isinstance(value := getattr(self, name), str) or value not in known:
                raise TunerError(f"unknown {name} {value!r:.60}; {choices(str(value), known)}")
        if self.objective == "energy" and self.timing != "sustained":
            raise TunerError(f"--objective energy needs --timing sustained, not {self.timing}")
        if not isinstance(self.bitwise, bool):
            raise TunerError(f"bitwise must be true or false, not {self.bitwise!r:.60}")

    @classmethod
    def named_in(cls, keys: Mapping[str, Any]) -> "Goal":
        """The goal that a file's keys name. A key that is missing has its usual value."""
        return cls().changed(keys)

    @classmethod
    def recorded(cls, timing: str | None, objective: str, bitwise: bool) -> "Goal":
        """The interpreter and a replay have one regime each, and their GPU's name keeps them apart from a card's."""
        return cls(timing if timing in TIMINGS else "cold", objective, bitwise)

    def changed(self, keys: Mapping[str, Any]) -> "Goal":
        """With the values of those keys that are fields and are not None. Energy goes only with `sustained`."""
        given = {field.name: keys[field.name] for field in fields(self) if keys.get(field.name) is not None}
        if given.get("objective") == "energy":
            given.setdefault("timing", "sustained")
        elif given.get("timing", "sustained") != "sustained":
            given.setdefault("objective", "time")
        return Goal(**vars(self) | given)

    def check_on_interpreter(self) -> None:
        if self.objective == "energy":
            raise TunerError("--objective energy needs a card; Triton's interpreter has no energy to count")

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
        keys = {"timing": self.timing} | self.keys
        return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in keys.items())


USUAL_GOAL = Goal()
