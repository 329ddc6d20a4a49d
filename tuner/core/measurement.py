"""What trying one config gives."""

from dataclasses import dataclass
from typing import Literal

from tuner.core.task import Config, Shape, Task

Status = Literal["ok", "wrong", "out_of_bounds", "flaky", "compile_error", "out_of_resources", "crashed", "timeout"]
NOT_RUN = ("compile_error", "out_of_resources", "timeout")  # these say nothing of a config's results

# Raise this whenever the gate, or the way that workers run a config, comes to accept something that it used to reject.
# Searches then try stored rejections again. A stricter gate needs no new version, since winners are always gated anew.
GATE_VERSION = 3


@dataclass(frozen=True)
class Measurement:
    """A config's verdict on one task. Only an `ok` one has a latency, and the gate alone gives none."""

    status: Status
    reason: str | None = None
    latency_us: float | None = None
    samples: int = 0  # how many timings the latency is the median of
    binary: str | None = None  # equal for trials that ran the same compiled code
    compile_s: float | None = None  # what that code took to compile, whichever trial paid for it
    shared_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None
    doubtful: bool = False  # not to be reused: the card was slowed, shared or full, or a backward pass may be wrong
    neighbour: Shape | None = None  # where it failed, if not at the task's own shape
    limit_s: float | None = None  # the deadline that a `timeout` missed
    gate_version: int = 1  # of the gate that gave this verdict; the first stored none

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def is_wrong(self) -> bool:
        """Whether it ran, and failed the gate."""
        return not self.ok and self.status not in NOT_RUN


@dataclass(frozen=True)
class Trial:
    task: Task
    config: Config
    measurement: Measurement
