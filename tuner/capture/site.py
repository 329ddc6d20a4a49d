"""A launch site: one kernel object of a running program, as the recorder and the pinner see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tuner.backends.launch_hooks import Args, Kwargs, Route, Run
from tuner.capture.arguments import first_tensor
from tuner.capture.launch_key import Sizes
from tuner.capture.launcher import Recipe
from tuner.capture.spaces import Proposal, Traits
from tuner.core.errors import summary
from tuner.core.task import Config, Shape

ID = "id"  # the dimension that hashes everything by which launches are told apart
MAX_SHOWN = 4  # other dimensions, which are there only for people to read
ANY_SEED = "any"  # the value that a shape shows for a seed
NOT_TUNED = "shapes that were not tuned"


class Untunable(Exception):
    """Says why a kernel or a launch is left alone."""


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, Untunable) else f"it cannot be recorded: {summary(error)}"


@dataclass(frozen=True)
class LaunchInfo:
    """What is known of a launch once it has run."""

    recipe: Recipe
    default: Config  # the config that ran
    authors: list[Config]  # the author's configs that are valid for this launch
    constants: Config  # the `constexpr` arguments that the host code gave
    propose: Callable[[Traits], Proposal]  # makes the space to search


class Site(ABC):
    name: str
    module: str
    arg_names: list[str]
    interpreted: bool
    repeats = False  # whether its routes may skip Triton's dispatch. Only a pinned program's do.
    tunes = False  # whether an autotuner chooses among several configs

    def __init__(self, kernel: Any, run: Run) -> None:
        self.kernel = kernel
        self.run = run  # launches as the author would

    @property
    @abstractmethod
    def source(self) -> str:
        """A hash that any edit of the kernel changes."""

    @abstractmethod
    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Differs between launches of different shapes. It is computed at every launch, so it must be quick."""

    @abstractmethod
    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        """The launch's dimensions and its `id`, which is the same in every process."""

    def seedless_key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Like `key`, but equal for launches of one shape whose seeds differ."""
        return self.key(args, kwargs)

    def seeded_id(self, args: Args, kwargs: Kwargs) -> str | None:
        """If the shape stands for any seed, the `id` of an older pin of this launch, which holds its seeds."""
        return None

    @abstractmethod
    def sizes(self, args: Args, kwargs: Kwargs) -> Sizes:
        """By these a launch with no pin finds the nearest that has one."""

    def adopt(self, sources: Mapping[str | None, str], args: Args, kwargs: Kwargs) -> None:  # noqa: B027
        """May take the `source` of another kernel with the same code. Those that have pins are given by family."""

    def never_tune(self) -> None:  # noqa: B027 (most kernels have no autotuner)
        """From now on `run` times no config."""

    @abstractmethod
    def prepare(self, args: Args) -> None:
        """Called before a launch is recorded. Raises `Untunable` if this kind of kernel is left alone."""

    def run_recorded(self, args: Args, kwargs: Kwargs, save: Callable[[], None]) -> Callable[[], Any]:
        """A function that launches as the author would. By its end, `save` has been called on the launch's inputs."""
        save()
        return lambda: self.run(*args, **kwargs)

    @abstractmethod
    def info(self, args: Args, kwargs: Kwargs) -> LaunchInfo:
        """Called after a recorded launch. Raises `Untunable`."""

    def find_pin(self, pins: Mapping[str, Config], id: str, args: Args, kwargs: Kwargs) -> str:
        """The id of this launch's own pin. Raises `Untunable` with the reason if there is none."""
        if id not in pins:
            raise Untunable(NOT_TUNED)
        return id

    @abstractmethod
    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        """Launches this shape with that config. Raises if the kernel does not compile or load with it."""

    def add_shortcut(self, counts: Any, counter: int, route: Route | None, args: Args, for_all: bool) -> None:  # noqa: B027
        """Called after a launch. Later ones of its shape, or all, may be counted and routed without the hook."""

    def allows(self, config: Config, args: Args, kwargs: Kwargs) -> bool:
        """Whether the author's pruner keeps this config for this launch."""
        return True

    def authors(self, fastest: Sequence[Config], winner: Config, args: Args, kwargs: Kwargs) -> Route:
        """Launches with no autotuning: with the `fastest` of the author's configs, or else one like the `winner`."""
        run = self.run
        return lambda args, kwargs: run(*args, **kwargs)

    def leading_tensor(self, args: Args, kwargs: Kwargs) -> Tensor:
        return first_tensor(self.named(args, kwargs))

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        names = [*self.arg_names, *(f"arg{index}" for index in range(len(self.arg_names), len(args)))]
        return dict(zip(names, args, strict=False)) | kwargs
