"""How the search loop talks to a sampler: for all of a kernel's tasks at once, and in batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from tuner.bench.interface import Capacity
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task


class Strategy(ABC):
    """Proposes configs. It never proposes one twice for a task, nor one that it was told of."""

    @abstractmethod
    def expect(self, task: Task, config: Config) -> None:
        """The loop has started a config of its own choice, such as the default. It may lie outside the domain."""

    @abstractmethod
    def tell(self, trial: Trial) -> None:
        """A finished trial: proposed, expected or read from the store. Its task may be none of this search's."""

    @abstractmethod
    def ask(self, quota: Mapping[Task, int | None], room: Capacity) -> list[tuple[Task, Config]]:
        """The next trials, most wanted first. `quota` has the open tasks, and how many more each may try.

        It may return nothing while it waits for trials in flight. With none in flight, nothing means that these
        tasks have no config left.
        """

    @abstractmethod
    def settled(self, task: Task) -> bool:
        """Whether more trials have stopped paying. A search with no budget of its own then closes the task."""

    def settling(self, task: Task) -> bool:
        """Whether the task is in its last few trials."""
        return False
