"""A length of time as people type it."""

import re

from tuner.core.errors import TunerError

MAX_SECONDS = 30 * 86400
_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_NUMBER = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = rf"{_NUMBER} *({'|'.join(_UNITS)})(?![a-z]) *"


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
