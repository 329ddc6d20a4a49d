"""With no quota of trials, the compile slots and the card go to the configs that promise most, whatever their task."""

from collections.abc import Sequence

import numpy as np

from tuner.search.sampler.compiles import Compiles
from tuner.search.sampler.task_queue import TaskQueue

_OTHER_TASKS = 0.5  # how much a binary's gains count for the tasks besides the one that wants it most
_COST_POWER = 0.25  # of the compile time, which divides a gain; at 1.5 a simulated search builds 14% more, to no gain


class Candidates:
    """The configs of several tasks' forecasts, end to end. A place is a position among them."""

    def __init__(self, queues: Sequence[TaskQueue], compiles: Compiles) -> None:
        self._queues, self._compiles = queues, compiles
        counts = [len(queue.configs) for queue in queues]
        self._owners, self._starts = np.repeat(np.arange(len(queues)), counts), np.cumsum([0, *counts])
        self._binaries = np.concatenate([queue.binaries for queue in queues])
        self._costs = np.concatenate([queue.costs for queue in queues]) ** _COST_POWER
        self.gains = np.concatenate([queue.gains for queue in queues])

    def best_to_compile(self) -> int | None:
        """A config of the new binary that promises most over all tasks, for the time that it takes to compile."""
        gains = np.where(self._compiles.started(self._binaries), 0, self.gains)
        if not gains.any():
            return None
        binaries, rows = np.unique(self._binaries, return_inverse=True)
        by_task = np.zeros((len(self._queues), len(binaries)))
        np.maximum.at(by_task.reshape(-1), self._owners * len(binaries) + rows, gains / self._costs)
        worth = _OTHER_TASKS * by_task.sum(axis=0) + (1 - _OTHER_TASKS) * by_task.max(axis=0)
        return int(np.argmax(gains * (rows == worth.argmax())))

    def best_compiled(self, least_gain: float, compiling: bool) -> int | None:
        """With `compiling`, its binary may be under way, which keeps its task from asking for a similar one."""
        gains = self.gains * (self._compiles.started if compiling else self._compiles.compiled)(self._binaries)
        return int(gains.argmax()) if gains.max() > least_gain else None

    def locate(self, place: int) -> tuple[TaskQueue, int]:
        """The config's task, and its position in that task's forecast."""
        owner = self._owners[place]
        return self._queues[owner], place - int(self._starts[owner])

    def update(self, place: int) -> None:
        """For after the config was drawn."""
        owner = self._owners[place]
        self.gains[self._starts[owner] : self._starts[owner + 1]] = self._queues[owner].gains
