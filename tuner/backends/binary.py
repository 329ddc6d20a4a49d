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
    registers: int | None = None  # Triton tells these only at the first launch
    spills: int | None = None


class CudaError(RuntimeError):
    """A CUDA C++ file could not be compiled or launched with these constants."""

    def __init__(self, status: Status, reason: str, doubtful: bool = False) -> None:
        super().__init__(status, reason, doubtful)
        self.status, self.doubtful = status, doubtful

    def __str__(self) -> str:
        return str(self.args[1])
