"""What one command should tune, before any template is loaded."""

from dataclasses import dataclass, field

from tuner.core.task import Config, Shape


@dataclass(frozen=True)
class Request:
    """One shape, perhaps with dimensions left out."""

    shape: Shape
    dtype: str | None = None  # None: the command's or the template's
    first: Config | None = None  # an earlier winner


@dataclass(frozen=True)
class Job:
    target: str  # a built-in kernel, `/absolute/file.py:name` or `module:name`
    requests: list[Request] = field(default_factory=list)  # none: the template's own shapes
    dtypes: list[str] = field(default_factory=list)  # for requests that name none


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    trials: int | None = None
    seconds: float | None = None
