"""Configs against the shapes of some ranges: where each may run, and how long it took where it was timed."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import RangeProblem
from tuner.core.ranges import ranges_in
from tuner.core.task import Config, Key, Shape, Task, key_of

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_NEIGHBOURS = 8  # the timed shapes whose trend says how long a shape should take
_LEAST_WEIGHT = 1e-6  # of the heaviest range's, so that one with a weight of 0 still gets a sensible choice


def families(problems: Sequence[RangeProblem]) -> list[list[RangeProblem]]:
    """Ranges that differ only in sizes. They share their configs, and what is learned of them."""
    groups: dict[object, list[RangeProblem]] = {}
    for problem in problems:
        groups.setdefault(_family(replace(problem.task, shape=problem.shapes[0]), problem.derived), []).append(problem)
    return list(groups.values())


def _family(task: Task, derived: Container[str]) -> tuple[str, Key]:
    return task.dtype, key_of({n: None if type(v) is int or n in derived else v for n, v in task.shape.items()})


class TimingTable:
    """A row for each shape of one family's ranges, and a column for each config."""

    def __init__(self, problems: Sequence[RangeProblem]) -> None:
        self.problems, self.space, self.facts = problems, problems[0].space, problems[0].facts
        self.shapes = [shape for problem in problems for shape in problem.shapes]
        self.owners = np.repeat(np.arange(len(problems)), [len(problem.shapes) for problem in problems])
        given = np.array([1.0 if problem.weight is None else problem.weight for problem in problems])
        shares = np.maximum(given / (given.max() or 1), _LEAST_WEIGHT)
        self.weights = np.concatenate([np.divide(p.draws, sum(p.draws)) for p in problems]) * shares[self.owners]
        self.weights /= self.weights.sum()
        self.dimensions = {name: np.array([shape[name] for shape in self.shapes]) for name in self.shapes[0]}
        self.sizes = {name: v for name, v in self.dimensions.items() if v.dtype.kind == "i" and v.min() < v.max()}
        self.volumes = sum((np.log2(np.maximum(v, 1)) for v in self.sizes.values()), np.zeros(len(self.shapes)))
        self.configs: list[Config] = []
        self.features: list[Floats] = []  # for each column, the template's features of each row
        self.allowed = np.zeros((len(self.shapes), 0), bool)  # by the rules
        self.usable = self.allowed.copy()  # and not found to fail anywhere in the row's range
        self.timings: dict[int, dict[int, float]] = {}  # microseconds, by row and column
        self.best_us: dict[int, float] = {}  # by row, where a config that has no column may have been faster
        self.held_out: set[int] = set()
        self._columns: dict[Key, int] = {}

    def rows_of(self, owner: int) -> Indices:
        return np.flatnonzero(self.owners == owner)

    def task(self, row: int) -> Task:
        return replace(self.problems[0].task, shape=self.shapes[row])

    def ranged_sizes(self, row: int) -> Shape:
        return {name: self.shapes[row][name] for name in ranges_in(self.problems[self.owners[row]].task.shape)}

    def is_like(self, task: Task) -> bool:
        """Whether it differs from the rows only in sizes."""
        return _family(task, ()) == _family(self.task(0), ())

    def find(self, config: Config) -> int | None:
        return self._columns.get(key_of(config))

    def add(self, config: Config) -> int:
        """The config's column."""
        if (column := self.find(config)) is not None:
            return column
        named, allowed = {**self.facts, **self.dimensions, **config}, np.ones(len(self.shapes), bool)
        for rule in self.space.rules:
            allowed &= rule.holds(named)
        features = np.empty((len(self.shapes), len(self.space.features)))
        for position, feature in enumerate(self.space.features.values()):
            features[:, position] = feature.evaluate(named)
        self.configs.append(config)
        self.features.append(features)
        self.allowed, self.usable = np.column_stack([self.allowed, allowed]), np.column_stack([self.usable, allowed])
        return self._columns.setdefault(key_of(config), len(self._columns))

    def ban(self, owner: int, column: int) -> None:
        self.usable[self.owners == owner, column] = False

    def rough_us(self, rows: Indices) -> Floats:
        """Interpolated between the timed rows by volume."""
        timed = sorted((self.volumes[row], self.fastest_us(row)) for row, own in self.timings.items() if own)
        return np.interp(self.volumes[rows], *zip(*timed, strict=True)) if timed else np.zeros(len(rows))

    def fastest_us(self, row: int) -> float:
        return min([*self.timings[row].values(), self.best_us.get(row, np.inf)])

    def slowest_first(self, baselines: Mapping[int, float]) -> list[int]:
        """The timed rows. Those furthest behind the baseline alternate with those furthest behind their neighbours.

        A baseline may be missing, or be weak at some sizes and strong at others.
        """
        rows = np.array([row for row, own in self.timings.items() if own], np.intp)
        times = np.log([self.fastest_us(row) for row in rows])
        sizes = np.log(np.maximum([values[rows] for values in self.sizes.values()], 1)).T
        excess = np.zeros(len(rows))
        for place in range(len(rows) if self.sizes and len(rows) > _NEIGHBOURS else 0):
            offsets = sizes - sizes[place]
            near = np.argsort(np.square(offsets).sum(1))[1 : _NEIGHBOURS + 1]
            plane = np.linalg.lstsq(np.c_[np.ones(len(near)), offsets[near]], times[near], rcond=0.01)[0]
            excess[place] = times[place] - plane[0]
        behind = sorted(baselines.keys() & {*rows.tolist()}, key=lambda row: baselines[row] / self.fastest_us(row))
        turns = zip_longest(behind, rows[np.argsort(-excess)].tolist())
        return [*dict.fromkeys(row for turn in turns for row in turn if row is not None)]
