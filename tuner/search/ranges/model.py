"""Predicts each config's regret at each shape: the log of its time over the fastest config's there.

Each config has a Gaussian process of its own, over the log sizes, their alignment and the template's features.
They share their hyperparameters, which are chosen by leave-one-out error. Each timed shape also has an offset that all
configs share, since the fastest time jumps from shape to shape and was not always found. Predictions leave it out.
"""

from itertools import product
from typing import Any

import numpy as np

from tuner.search.ranges.table import Floats, Indices, TimingTable

_TAIL = 0.2  # regrets above this are compressed, since how badly a config loses does not matter
_PRIOR_MEAN, _PRIOR_VARIANCE = 0.1, 0.01  # of a compressed regret; they count as one timing
_MAX_TIMINGS = 400  # of one config; the latest are used
_JUDGES = 10  # the configs, those with the most timings, by which the hyperparameters are chosen
# The length scale in standard deviations of each input, the variance of the noise, and the scale of the alignment.
_HYPERPARAMETERS = list(product((1.5, 4.0, 10.0), (0.0003, 0.003, 0.03), (0.0, 2.0)))


class RegretModel:
    def __init__(self, table: TimingTable) -> None:
        self._table = table
        sizes = np.array(list(table.sizes.values()), float).reshape(-1, len(table.shapes)).T
        logs = np.log2(np.maximum(sizes, 1))
        self._sizes, self._aligned = logs / np.maximum(logs.std(0), 0.5), (sizes % 16 == 0).astype(float)
        pairs = [features[table.allowed[:, column]] for column, features in enumerate(table.features)]
        spread = _finite(np.concatenate(pairs)).std(0)
        self._spread = np.where(spread > 1e-9, spread, np.inf)  # a constant feature says nothing
        self._known: list[tuple[Indices, Floats]] = []
        fitted = {row: table.fastest_us(row) for row, own in table.timings.items() if own and row not in table.held_out}
        for column in range(len(table.configs)):
            rows = [row for row in fitted if column in table.timings[row]][-_MAX_TIMINGS:]
            regrets = np.log([table.timings[row][column] / fitted[row] for row in rows])
            self._known.append((np.array(rows, np.intp), _TAIL * np.log1p(regrets / _TAIL)))
        judges = sorted(range(len(self._known)), key=lambda column: -len(self._known[column][0]))[:_JUDGES]
        self._chosen = min(_HYPERPARAMETERS, key=lambda tried: sum(self._error(c, *tried) for c in judges))
        self._remove_offsets()

    def _remove_offsets(self) -> None:
        """Finds the most probable offsets, if each has the same prior variance as a regret."""
        timed = np.unique(np.concatenate([rows for rows, _ in self._known]))
        places = [np.searchsorted(timed, rows) for rows, _ in self._known]
        precision, weighted = np.eye(len(timed)), np.zeros(len(timed))
        for column, own in enumerate(places):
            _, inverse, _, residuals = self._fit(column, *self._chosen)
            precision[np.ix_(own, own)] += inverse
            weighted[own] += inverse @ residuals
        offsets = np.linalg.solve(precision, weighted)
        self._known = [(rows, y - offsets[own]) for (rows, y), own in zip(self._known, places, strict=True)]

    def predict(self, rows: Indices) -> tuple[Floats, Floats]:
        """The mean and the standard deviation, by row and column. The mean is infinite where a config is unusable."""
        usable, (length, noise, alignment) = self._table.usable[rows], self._chosen
        mean, deviation = np.full(usable.shape, np.inf), np.zeros(usable.shape)
        for column in np.flatnonzero(usable.any(0)).tolist():
            known, inverse, level, residuals = self._fit(column, length, noise, alignment)
            cross = _matern(self._inputs(rows[usable[:, column]], column, alignment) / length, known)
            weights = inverse @ residuals
            variance = (residuals @ weights + _PRIOR_VARIANCE) / (len(residuals) + 1)
            unexplained = np.maximum(1 - ((cross @ inverse) * cross).sum(1), 1e-9)
            mean[usable[:, column], column] = _TAIL * np.expm1((level + cross @ weights) / _TAIL)
            deviation[usable[:, column], column] = np.sqrt(variance * unexplained)
        return mean, deviation

    def _inputs(self, rows: Indices, column: int, alignment: float) -> Floats:
        features = _finite(self._table.features[column][rows]) / self._spread
        return np.hstack([self._sizes[rows], alignment * self._aligned[rows], features])

    def _fit(self, column: int, length: float, noise: float, alignment: float) -> tuple[Floats, Any, float, Floats]:
        """The inputs of its timings, the inverse of their covariance, their mean regret, and what is left of each."""
        rows, regrets = self._known[column]
        known, level = self._inputs(rows, column, alignment) / length, (regrets.sum() + _PRIOR_MEAN) / (len(rows) + 1)
        return known, np.linalg.inv(_matern(known, known) + noise * np.eye(len(rows))), level, regrets - level

    def _error(self, column: int, length: float, noise: float, alignment: float) -> float:
        _, inverse, _, residuals = self._fit(column, length, noise, alignment)
        return float(np.abs(inverse @ residuals / inverse.diagonal()).sum())


def _matern(a: Floats, b: Floats) -> Floats:
    distance = np.sqrt(3 * np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))
    return (1 + distance) * np.exp(-distance)  # type: ignore[no-any-return]


def _finite(values: Floats) -> Floats:
    return np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
