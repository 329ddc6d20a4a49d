"""What one command should tune and for how long, before any template is loaded."""

import re
from dataclasses import dataclass, field

from tuner.core.errors import TunerError
from tuner.core.goal import USUAL_GOAL, Goal
from tuner.core.task import Config, Shape

WEIGHT = "weight"  # beside a shape's dimensions
MAX_SECONDS = 30 * 86400
_UNITS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_NUMBER = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = rf"{_NUMBER} *({'|'.join(_UNITS)})(?![a-z]) *"


@dataclass(frozen=True)
class Request:
    """One shape, perhaps with dimensions left out, and perhaps with ranges."""

    shape: Shape
    dtype: str | None = None  # None: the command's or the template's
    first: Config | None = None  # an earlier winner
    weight: float | None = None  # how much it counts where shapes share configs


@dataclass(frozen=True)
class Job:
    target: str  # a built-in kernel, `/absolute/file.py:name` or `module:name`
    requests: list[Request] = field(default_factory=list)  # none: the template's own shapes
    dtypes: list[str] = field(default_factory=list)  # for requests that name none
    with_backward: bool = False  # also find what the template's backward pass calls
    goal: Goal = USUAL_GOAL
    from_in_use: bool = False  # each shape first tries the config that a call gets today


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    trials: int | None = None
    seconds: float | None = None
    notes: list[str] = field(default_factory=list)  # for the user, on what is left out
    goal: Goal = USUAL_GOAL  # that a study or a config file names


def parse_duration(text: str) -> float:
    """The seconds in `30s`, `2.5m` or `1h30m`. A bare number is seconds."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    if not re.fullmatch(f"(?:{_PART})+", spelled):
        raise TunerError(f"cannot read the time {text!r:.60}; write it as 30s, 5m or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, spelled))
    if not 0 < seconds <= MAX_SECONDS:
        raise TunerError(f"the time {text!r:.60} must be more than 0 and at most {MAX_SECONDS // 86400} days")
    return seconds
