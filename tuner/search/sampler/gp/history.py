"""Every result so far, by task, and how the tasks differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import Problem
from tuner.core.domain import Domain
from tuner.core.task import Config, Key, Task, Value, key_of
from tuner.search.sampler.gp.encoding import Columns, Encoding, Floats, Indices
from tuner.search.sampler.pool import as_number

_MAX_EXCESS = 20  # in units of the loss scale; how much worse a config is says nothing about the good ones


@dataclass(frozen=True)
class Table:
    """A task's results, as the model takes them."""

    x: Columns
    y: Floats  # 0 for the best; grows ever more slowly with the loss
    ok: NDArray[np.bool_]
    best_first: Indices
    rank: Floats  # which to keep when not all fit: the best, alternating with a random sample of the rest


class Record:
    def __init__(self, index: int, task: Task, domain: Domain, encoding: Encoding, scale: float | None) -> None:
        self.index, self.task = index, task
        self.configs: list[Config] = []
        self._domain, self._encoding, self._scale = domain, encoding, scale
        self._losses: list[float] = []
        self._priorities: list[float] = []  # random
        self._positions: dict[Key, int] = {}
        self._x = np.empty((0, len(encoding.columns)), np.float32)
        self._table: Table | None = None

    def add(self, config: Config, loss: float, priority: float) -> None:
        """A later result of a config replaces the earlier one."""
        position = self._positions.setdefault(key_of(config), len(self.configs))
        if position == len(self.configs):
            self.configs.append(config)
            self._losses.append(loss)
            self._priorities.append(priority)
        self._losses[position], self._table = loss, None

    def encode_again(self) -> None:
        """For when the encoding has changed."""
        self._x, self._table = self._x[:0], None

    def table(self) -> Table:
        """Needs one result or more."""
        if self._table is None:
            if new := self.configs[len(self._x) :]:
                self._x = np.concatenate([self._x, self._encoding.of_configs(self.task, self._domain, new)])
            losses = np.array(self._losses)
            ok, y = np.isfinite(losses), np.zeros(len(losses))
            if ok.any():
                excess = losses[ok] - losses.min()
                scale = self._scale or float(np.median(excess) or excess.max() or 1) / 2
                y[ok] = np.log1p(np.minimum(excess / scale, _MAX_EXCESS))
            best_first = np.argsort(losses, kind="stable")
            rank = np.minimum(np.argsort(best_first), 2 * np.argsort(np.argsort(self._priorities)) + 0.5) + 1
            self._table = Table(self._x, y, ok, best_first, rank)
        return self._table


class History:
    """y is log(1 + excess over the best loss / `scale`). A `scale` of None is taken from the results."""

    def __init__(self, problems: Sequence[Problem], encoding: Encoding, scale: float | None) -> None:
        self._problems, self._encoding, self._scale = problems, encoding, scale
        self._dimensions = encoding.dimensions
        self._label_numbers: dict[Value, int] = {}
        self._sizes = np.empty((0, len(self._dimensions)))
        self._labels = np.empty((0, len(self._dimensions) + 2), int)
        self.gap_count = 3 * len(self._dimensions) + 4
        self.records: list[Record] = []
        self._by_task: dict[Task, Record] = {}
        for problem in problems:
            self._add(problem.task, problem.domain)

    def record(self, task: Task) -> Record:
        return self._by_task.get(task) or self._add(task, None)

    def _add(self, task: Task, domain: Domain | None) -> Record:
        values = [task.shape.get(name) for name in self._dimensions]
        sizes = [math.log2(max(abs(as_number(value) or 0), 1)) for value in values]
        labels = [task.gpu, task.dtype, *(value if as_number(value) is None else "" for value in values)]
        numbers = [self._label_numbers.setdefault(label, len(self._label_numbers)) for label in labels]
        self._sizes, self._labels = np.vstack([self._sizes, sizes]), np.vstack([self._labels, numbers])
        if domain is None:  # a stored task uses the features of the nearest one in this search
            gaps = self.gaps(np.array([len(self.records)]), np.arange(len(self._problems)))
            domain = self._problems[gaps[0].sum(axis=1).argmin()].domain
        self._by_task[task] = Record(len(self.records), task, domain, self._encoding, self._scale)
        self.records.append(self._by_task[task])
        return self.records[-1]

    def gaps(self, these: Indices, those: Indices) -> Floats:
        """For each pair: the log ratio of each size and of their product, their squares, and which labels differ."""
        ratios = self._sizes[these, None] - self._sizes[those]
        ratios = np.abs(np.concatenate([ratios, ratios.sum(axis=2, keepdims=True)], axis=2)) / 4
        return np.concatenate([ratios / 2, ratios**2 / 2, self._labels[these, None] != self._labels[those]], axis=2)
