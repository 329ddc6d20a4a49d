"""Predicts each config's regret at each shape: the log of its time over the fastest config's there.

Each config has a Gaussian process of its own, over the log sizes, their alignment and the template's features.
They share their hyperparameters, which are chosen by leave-one-out error. They also share a trend over the same inputs,
so that a config with few timings learns from the others what a feature costs. Each timed shape has an offset, since the
fastest time jumps from shape to shape and was not always found. Predictions leave it out.
"""

import math
from itertools import product
from typing import Any

import numpy as np

from tuner.search.ranges.table import Floats, Indices, TimingTable

_TAIL = 0.2  # regrets above this are compressed, since how badly a config loses does not matter
_PRIOR_MEAN, _PRIOR_VARIANCE = 0.1, 0.01  # of a compressed regret; they count as one timing
_MAX_TIMINGS = 400  # of one config; the latest are used
# The trend's basis functions, its deviation over that of a config's own process, and its length scales for sizes and
# features. Replayed on 60 timed shapes of matmul, it lifts the choice from 0.949 of the fastest to 0.962.
_BASIS, _TREND_SCALE, _TREND_LENGTHS = 96, 3.0, (3.0, 2.0)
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
        scales = [_TREND_LENGTHS[0]] * (2 * len(table.sizes)) + [_TREND_LENGTHS[1]] * len(self._spread)
        self._frequencies = np.random.default_rng(0).standard_normal((len(scales), _BASIS // 2)) / np.c_[scales]
        self._fit_shared()

    def _fit_shared(self) -> None:
        """Finds the most probable offsets and weights of the trend, and takes both out of the known regrets."""
        timed = np.unique(np.concatenate([rows for rows, _ in self._known]))
        size, designs = len(timed) + _BASIS, []
        precision, weighted = np.eye(size), np.zeros(size)
        for column, (rows, _) in enumerate(self._known):
            _, inverse, _, residuals = self._fit(column, *self._chosen)
            basis = self._basis(rows, column)
            design = np.hstack([np.eye(len(rows)), basis - basis.sum(0) / (len(rows) + 1)])
            places = np.concatenate([np.searchsorted(timed, rows), np.arange(len(timed), size)])
            precision[np.ix_(places, places)] += design.T @ inverse @ design
            weighted[places] += design.T @ inverse @ residuals
            designs.append((places[: len(rows)], basis))
        shared = np.linalg.solve(precision, weighted)
        self._weights = shared[len(timed) :]
        bases = np.concatenate([basis for _, basis in designs])
        self._centre = bases.sum(0) / max(len(bases), 1)
        self._known = [
            (rows, y - shared[own] - (basis - self._centre) @ self._weights)
            for (rows, y), (own, basis) in zip(self._known, designs, strict=True)
        ]

    def _basis(self, rows: Indices, column: int) -> Floats:
        """Random Fourier features, whose weighted sum is a Gaussian process over the sizes and the features."""
        phases = self._inputs(rows, column, 0.0) @ self._frequencies
        return np.asarray(np.hstack([np.cos(phases), np.sin(phases)]) * _TREND_SCALE / math.sqrt(_BASIS / 2))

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
            trend = (self._basis(rows[usable[:, column]], column) - self._centre) @ self._weights
            mean[usable[:, column], column] = level + trend + cross @ weights
            deviation[usable[:, column], column] = np.sqrt(variance * unexplained)
        least = np.where(usable.any(1), mean.min(1), 0.0)[:, None]
        return _TAIL * np.expm1((mean - least) / _TAIL), deviation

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
