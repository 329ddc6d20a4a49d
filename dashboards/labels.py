"""Short names for shapes."""

from collections.abc import Sequence

from tuner.core.task import Task, text_of
from tuner.core.text import common_values


class Labels:
    """Names each shape by the dimensions that set it apart."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._common = common_values([task.shape for task in tasks]) if tasks[1:] else {}
        self.common = text_of(self._common, " ")

    def of(self, task: Task) -> str:
        own = {name: value for name, value in task.shape.items() if name not in self._common}
        return text_of(own, " ") or self.common or task.kernel
