"""What a search needs from whatever measures for it: a local card, the interpreter or a recording."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from tuner.core.domain import Domain
from tuner.core.errors import TunerError
from tuner.core.explanation import Launch
from tuner.core.goal import USUAL_GOAL, Goal
from tuner.core.measurement import Measurement, Trial
from tuner.core.ranges import overlaps
from tuner.core.space import Facts, Space
from tuner.core.task import Config, Key, Shape, Task, Value


@dataclass(frozen=True)
class Problem:
    """A task, with the configs that it may try."""

    task: Task
    domain: Domain
    default: Config | None = None  # always tried and raced; it need not be in the domain
    first: Sequence[Config] = ()  # earlier winners, tried before any proposal
    flops: float | None = None
    backward: Sequence[str] = ()  # as in `Result`
    weight: float | None = None
    in_use: Sequence[Config] = ()  # what a call gets today; it is tried after the default, however late that is


@dataclass(frozen=True)
class RangeProblem:
    """A task whose shape holds ranges, with the shapes that stand for them."""

    task: Task  # without the dimensions that follow from the ranged ones
    space: Space
    facts: Facts  # of the card and the dtype
    shapes: list[Shape]
    draws: list[int]  # how many times each shape counts
    derived: dict[str, list[Value]]  # as in `Choice`
    weight: float | None = None
    in_use: Sequence[Config] = ()  # what calls in the range get today: exported or shipped configs, or the default

    def holds(self, task: Task) -> bool:
        """Whether the task's shape is in the range, drawn or not."""
        return task.key[:3] == self.task.key[:3] and overlaps(self.task.shape, task.shape)


@dataclass(frozen=True)
class Capacity:
    """How many more trials would keep a bench busy without queueing for long."""

    trials: int
    new_configs: int  # at most this many of them should need a compile


@dataclass(frozen=True)
class Race:
    """Interleaved timings in microseconds: the same number for each entrant that finished."""

    samples: list[list[float]]  # in the order of the configs; empty for those in `failures`
    failures: dict[int, Measurement] = field(default_factory=dict)  # by position
    baseline: list[float] = field(default_factory=list)
    traffic_bytes: int | None = None
    warning: str | None = None  # the card was slowed or shared while these were taken
    ceilings: dict[str, float] = field(default_factory=dict)  # as in `Result`
    card: str = ""  # where a bench has several; samples from two cards must not be mixed
    baseline_error: str | None = None  # why the baseline has no timings, although it was asked for
    baseline_name: str | None = None
    probes: dict[str, list[float]] = field(default_factory=dict)  # timings of fixed calls; they run with the baseline
    launches: dict[Key, list[Launch]] = field(default_factory=dict)  # by config
    # Joules for each call, beside `samples` and `baseline`. They are empty where energy is not measured.
    joules: dict[Key, list[float]] = field(default_factory=dict)
    baseline_joules: list[float] = field(default_factory=list)


class Unmeasurable(Exception):
    """No config can be judged on this task: it is too large for the card, or its reference fails."""

    def __init__(self, reason: str, mistake: bool = False) -> None:
        super().__init__(reason)
        self.mistake = mistake  # the template's own code failed


class BrokenTemplate(Unmeasurable):
    """The host function has a mistake that shows only when it runs, and that is no fault of a config."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, mistake=True)


def raise_if_all_mistaken(errors: Mapping[Task, Unmeasurable], tasks: int) -> None:
    """A template that fails at every shape is bad input, not a result."""
    if errors and len(errors) == tasks and all(error.mistake for error in errors.values()):
        raise TunerError("{}: {}".format(*next(iter(errors.items()))))


class Bench(ABC):
    """Calls return at once. A config's failure is a result; a future raises only `Unmeasurable` or `TunerError`."""

    timing: str  # the regime: cold | warm | sustained | interpreter | replay
    goal: Goal = USUAL_GOAL
    rounds: int  # timings of each entrant in the first race of the finals; 0 where another timing says nothing new

    def trusts(self, trial: Trial) -> bool:
        """Whether a stored trial may stand in for a new one."""
        return not trial.measurement.doubtful

    @abstractmethod
    def capacity(self) -> Capacity:
        """What to submit now, given what is in flight."""

    @abstractmethod
    def trial(self, task: Task, config: Config) -> Future[Measurement]:
        """Compile, pass the quick gate, and time. Cancelling the future drops work that has not started."""

    @abstractmethod
    def race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Future[Race]:
        """Time configs that passed their trials against each other, and against the baseline if asked."""

    @abstractmethod
    def check(self, task: Task, config: Config) -> Future[Measurement]:
        """The full gate, on this shape and on the neighbours that the config would serve."""

    def check_seconds(self) -> float:
        """About how long one full gate of every task will take, as far as slow references are the cause."""
        return 0.0

    def anticipate(self, task: Task, config: Config) -> None:  # noqa: B027
        """This config may well be checked soon, so what that needs can be compiled now."""
