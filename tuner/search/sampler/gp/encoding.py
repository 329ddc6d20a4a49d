"""Configs as columns of numbers, in which configs that should run alike are close."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import Problem
from tuner.core.domain import Domain, Rows
from tuner.core.gpu import multiprocessors_of
from tuner.core.task import Config, Task, Value
from tuner.search.sampler.gp.launch_grid import Grids, Sizes, grid_features, size_table, sizes_of
from tuner.search.sampler.pool import as_number

Columns = NDArray[np.float32]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_MAX_STEPS = 8
_MAX_LABELS = 32
_FEATURE_SAMPLE = 2048

# How much each kind of column counts before anything is learned.
_TREND, _STEP, _LABEL, _ALIGNMENT, _FEATURE = 1.0, 0.25, 0.2, 0.15, 1.0
_GRID = (6.0, 2.0, 4.0)  # in the order of `grid_features`


def _alignment(number: float) -> float:
    """How often 2 divides it."""
    whole = int(number)
    return math.log2(whole & -whole) if whole and whole == number else 0.0


@dataclass(frozen=True)
class Column:
    source: int  # the parameter or feature that it comes from
    kind: str
    weight: float  # of its squared difference, before anything is learned


class _Parameter:
    """Numbers get a trend, a ramp for each step and their alignment; anything else gets a label."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._numbers = numbers = sorted(n for n in map(as_number, values) if n is not None)
        others = [value for value in values if as_number(value) is None] if len(values) > 1 else []
        self._labels = {value: i % _MAX_LABELS for i, value in enumerate(others)}
        self.kinds = [("label", _LABEL)] * min(len(others), _MAX_LABELS)
        if len(numbers) < 2:
            return
        self._places = np.linspace(0, 1, len(numbers))
        if numbers[0] > 0:
            logs = np.log(numbers)
            self._places = (self._places + (logs - logs[0]) / (logs[-1] - logs[0] or 1)) / 2
        steps = min(len(numbers) - 1, _MAX_STEPS)
        self._knots = self._places[np.linspace(0, len(numbers) - 1, steps + 1).round().astype(int)]
        span = min(steps, 4) / 4  # few values seldom reach as far as many
        self.kinds += [("trend", _TREND * span), *[("step", _STEP * span / steps)] * steps]
        # Alignment says something new only where it does not simply grow with the value, as in 32, 40, 48, 56, 64.
        twos = [_alignment(number) for number in numbers]
        self._alignment_range = max(twos) - min(twos) if any(a > b for a, b in pairwise(twos)) else 0
        self.kinds += [("alignment", _ALIGNMENT)] * bool(self._alignment_range)

    def encode(self, value: Value) -> Columns:
        """Also for a value that is not listed, as stored trials may hold."""
        columns, number = np.zeros(len(self.kinds), np.float32), as_number(value)
        if number is None and value in self._labels:
            columns[self._labels[value]] = 1
        elif number is not None and len(self._numbers) > 1:
            place = np.interp(number, self._numbers, self._places)
            numeric = [place, *np.clip((place - self._knots[:-1]) / np.diff(self._knots), 0, 1)]
            if self._alignment_range:
                numeric.append(_alignment(number) / self._alignment_range)
            columns[-len(numeric) :] = numeric
        return columns


class Encoding:
    """One set of columns for all the domains of a search."""

    def __init__(self, problems: Sequence[Problem], rng: np.random.Generator) -> None:
        domains = [problem.domain for problem in problems]
        self.dimensions = list(dict.fromkeys(name for problem in problems for name in problem.task.shape))
        self.grids: Grids = {}  # the last columns follow from them
        self._sms = {problem.task.gpu: problem.domain.sms for problem in problems}
        self._task_sizes: dict[Task, tuple[int, Sizes]] = {}
        self.names = list(domains[0].values)
        merged = {name: list(dict.fromkeys(v for d in domains for v in d.values[name])) for name in self.names}
        self._parameters = {name: _Parameter(values) for name, values in merged.items()}
        self._encoded: dict[tuple[str, Value], Columns] = {}
        self._tables: dict[Domain, list[Columns]] = {}
        self._size_tables: dict[Domain, list[Sizes]] = {}
        self._tabulated: dict[Domain, tuple[NDArray[np.int64], Columns]] = {}  # by a hash of each row, in order
        self._multipliers = np.random.default_rng(0).integers(2**63, size=len(self.names))
        size = _FEATURE_SAMPLE // len(domains) + 1
        counts = [[len(listed) for listed in domain.values.values()] for domain in domains]
        sample = [
            d.features(rng.integers(n, size=(size, len(n)), dtype=np.int32))
            for d, n in zip(domains, counts, strict=True)
        ]
        # Features have any scale, so each is replaced by its rank among random configs.
        self._quantiles = [np.unique(np.quantile(f, np.linspace(0, 1, 33))) for f in np.concatenate(sample).T]
        kinds = [p.kinds for p in self._parameters.values()] + [[("trend", _FEATURE)]] * len(self._quantiles)
        kinds += [[("grid", weight)] for weight in _GRID]
        self.columns = [Column(source, *kind) for source, own in enumerate(kinds) for kind in own]

    def _value(self, name: str, value: Value) -> Columns:
        if (name, value) not in self._encoded:
            self._encoded[name, value] = self._parameters[name].encode(value)
        return self._encoded[name, value]

    def tabulate(self, domain: Domain, rows: Rows) -> None:
        """Keeps the declared features of these rows, since evaluating them takes 0.4 ms however few are asked for."""
        if self._quantiles and domain not in self._tabulated:
            codes, places = np.unique(rows @ self._multipliers, return_index=True)
            self._tabulated[domain] = codes, self._features(domain, rows[places])

    def _features(self, domain: Domain, rows: Rows) -> Columns:
        if not self._quantiles:
            return np.empty((len(rows), 0), np.float32)
        if domain in self._tabulated:
            codes, features = self._tabulated[domain]
            wanted = rows @ self._multipliers
            places = np.minimum(np.searchsorted(codes, wanted), len(codes) - 1)
            if (codes[places] == wanted).all():
                return features[places]
        table = domain.features(rows)
        for i, quantiles in enumerate(self._quantiles):
            table[:, i] = np.interp(table[:, i], quantiles, np.linspace(0, 1, len(quantiles)))
        return table.astype(np.float32)

    def _sizes(self, task: Task, parameters: Sizes) -> Sizes:
        """On an unknown card every wave counts as full, which leaves the edge tiles to make the fill."""
        if task not in self._task_sizes:
            sms = self._sms.get(task.gpu) or multiprocessors_of(task.gpu) or 1
            self._task_sizes[task] = sms, sizes_of(map(task.shape.get, self.dimensions))
        return size_table(*self._task_sizes[task], parameters)

    def sizes(self, task: Task, configs: Sequence[Config]) -> Sizes:
        """What a launch grid may be made of."""
        return self._sizes(task, np.array([sizes_of(map(config.get, self.names)) for config in configs]))

    def of_rows(self, task: Task, domain: Domain, rows: Rows) -> Columns:
        if domain not in self._tables:
            self._tables[domain] = [np.array([self._value(n, v) for v in domain.values[n]]) for n in self.names]
            self._size_tables[domain] = [sizes_of(domain.values[name]) for name in self.names]
        places = dict(zip(domain.values, rows.T, strict=True))
        parts = [table[places[name]] for name, table in zip(self.names, self._tables[domain], strict=True)]
        sizes = [table[places[name]] for name, table in zip(self.names, self._size_tables[domain], strict=True)]
        of_grid = grid_features(self.grids, self._sizes(task, np.reshape(sizes, (len(self.names), len(rows))).T))
        return np.concatenate([*parts, self._features(domain, rows), of_grid], axis=1)

    def of_configs(self, task: Task, domain: Domain, configs: Sequence[Config]) -> Columns:
        """A config from outside the domain gets the median of each feature."""
        features = np.full((len(configs), len(self._quantiles)), 0.5, np.float32)
        if self._quantiles:
            inside = {i: row for i, config in enumerate(configs) if (row := domain.encode(config)) is not None}
            if inside:
                features[list(inside)] = self._features(domain, np.array(list(inside.values())))
        parts = [np.array([self._value(name, config[name]) for config in configs]) for name in self.names]
        return np.concatenate([*parts, features, grid_features(self.grids, self.sizes(task, configs))], axis=1)
