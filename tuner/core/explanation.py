"""What a search records about why its winner wins."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tuner.core.task import Config


@dataclass(frozen=True)
class Launch:
    """What one kernel of a call takes of the card. For CUDA C++ only the compiler's three figures are known."""

    registers: int | None = None  # of each thread
    spills: int | None = None  # 4-byte words of each thread's local memory
    shared_bytes: int | None = None  # of each block
    kernel: str | None = None
    blocks: int | None = None  # in the grid
    warps: int | None = None  # of each block
    blocks_per_sm: int | None = None  # the most that a multiprocessor holds at once
    limited_by: Literal["registers", "shared memory", "warps", "blocks"] | None = None  # why it holds no more
    occupancy: float | None = None  # the warps of those blocks, as a share of all that a multiprocessor can hold
    waves: float | None = None  # the grid's blocks, over those that the card holds at once


@dataclass(frozen=True)
class Contender:
    """The winner, the default, or one of the fastest other configs."""

    role: Literal["winner", "default", "rival"]
    config: Config
    latency_us: float
    launches: list[Launch] = field(default_factory=list)  # empty on the interpreter
    ceiling_share: float | None = None  # its result sets this, from its own ceilings


@dataclass(frozen=True)
class Edge:
    """A parameter of which the winner has the smallest or the largest value in the space."""

    parameter: str
    side: Literal["smallest", "largest"]
    add: list[int | float]  # the next values on that side, which the rules allow
    gain: float | None  # the best trial with another value took this many times as long; None if none passed


class Roofline(NamedTuple):
    """The least time that a call's work takes at the rates that the card reached in its search."""

    least_us: float
    bound: Literal["compute", "memory"]


def heaviest(launches: Sequence[Launch]) -> Launch:
    """The launch that stands for a call where there is room for only one. With none, every figure is unknown."""
    return max(launches, key=lambda launch: (launch.shared_bytes or 0, launch.registers or 0), default=Launch())
