"""What compiling one kernel gave."""

from dataclasses import dataclass

from tuner.core.measurement import Status


@dataclass(frozen=True)
class Binary:
    status: Status
    reason: str | None
    seconds: float
    shared_bytes: int | None = None
    doubtful: bool = False  # the machine may be at fault, not the config
