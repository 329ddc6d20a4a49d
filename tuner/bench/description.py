"""What a worker that has loaded a template tells the searching process about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.result import Origin
from tuner.core.space import Space
from tuner.core.task import Config, Shape, Task
from tuner.formats.capture import CAPTURED


@dataclass(frozen=True)
class Description:
    """What the searching process knows of a template, whose code only workers load."""

    target: str
    name: str
    origin: Origin
    space: Space  # for this card's architecture
    shapes: tuple[Shape, ...] | Path
    dtypes: tuple[str, ...]
    exact: tuple[str, ...]
    settable: frozenset[str] | None  # as in `Template`
    first_are_authors: bool = False  # as in `Template`
    has_backward: bool = False  # one that a search takes along

    @property
    def captured(self) -> bool:
        return self.origin.template.startswith(CAPTURED)


@dataclass(frozen=True)
class BackwardCall:
    """A call of a template in another template's backward pass."""

    template: str  # `module:name`
    target: str | None  # None if no worker could load it by name
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Resolved:
    """A requested shape, completed by the template."""

    task: Task
    default: Config
    flops: float | None
    input_bytes: int
    first: Sequence[Config] = ()  # to try before any proposal
    allowed: Sequence[Config] | None = None  # where code decides that, and not the rules alone
