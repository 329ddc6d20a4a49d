"""How an operation tells its caller what it is doing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from tuner.core.measurement import Trial

if TYPE_CHECKING:  # it would load NumPy before the workers have been started
    from tuner.search.task_state import TaskState


class Observer:
    """Receives events, possibly from several threads. This base class ignores them all."""

    def note(self, text: str) -> None:
        """A step has begun."""

    def warn(self, text: str) -> None:
        """Something went wrong, and the operation goes on."""

    def searching(self) -> AbstractContextManager[object]:
        """Encloses the search of an operation that has other stages too."""
        return nullcontext()

    def progress(self, states: Sequence["TaskState"], trials: int) -> None:
        """Called often, with the state of every shape whose search has begun. `trials` includes those across ranges."""

    def tried(self, trials: Sequence[Trial]) -> None:
        """Every verdict on one kernel's configs, once that kernel is done."""
