"""One kernel object of a running program, as the recorder and the pinner see it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tuner.capture.hooks import Route, Run
from tuner.capture.launcher import Recipe
from tuner.capture.spaces import Proposal, Traits
from tuner.core.task import Config, Shape

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
ID = "id"  # the dimension that stands for everything that a launch is told apart by
MAX_SHOWN = 4  # other dimensions, which are there for people


class Untunable(Exception):
    """Why a kernel or a launch is left alone."""


@dataclass(frozen=True)
class Seen:
    """What a launch that has run shows of its kernel."""

    recipe: Recipe
    default: Config
    authors: list[Config]
    constants: Config
    propose: Callable[[Traits], Proposal]


class Site(ABC):
    name: str
    module: str
    arg_names: list[str]
    interpreted: bool

    def __init__(self, kernel: Any, run: Run) -> None:
        self.kernel = kernel
        self.run = run  # launches as the author would

    @property
    @abstractmethod
    def source(self) -> str:
        """A hash that any edit changes."""

    @abstractmethod
    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Equal for launches of one shape. Every launch pays for this."""

    @abstractmethod
    def shape(self, args: Args, kwargs: Kwargs) -> Shape:
        """The same in every process."""

    @abstractmethod
    def prepare(self, args: Args, kwargs: Kwargs) -> None:
        """Called before a launch is recorded. Raises `Untunable`."""

    @abstractmethod
    def seen(self, args: Args, kwargs: Kwargs) -> Seen:
        """Called after it."""

    @abstractmethod
    def pinned(self, config: Config, args: Args, kwargs: Kwargs) -> Route:
        """Launches of this shape with that config. Raises if the kernel does not compile or load with it."""

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        names = [*self.arg_names, *(f"arg{index}" for index in range(len(self.arg_names), len(args)))]
        return dict(zip(names, args, strict=False)) | kwargs


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]
