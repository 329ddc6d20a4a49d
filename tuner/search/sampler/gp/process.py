"""The Gaussian process: its covariance, the fit of its hyperparameters, and its posterior."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from tuner.search.sampler.gp.encoding import Column, Columns, Floats, Indices

# Prior medians. A pair is for the broad component and the fine one.
_PRECISION = (0.25, 1.5)  # 1 / l^2
_VARIANCE = (0.7, 0.3)  # v
_GAP_WEIGHT = (0.1, 0.5)  # w
_TASK_DISTANCE = (0.03, 0.2)  # u
_NOISE = 0.025  # n
_TASK_MEAN, _COMMON_MEAN = 0.3, 0.5  # b and c
# Prior standard deviations of the logarithms, where they are not 1.
_COMPONENT_SD, _TASK_SD, _AMPLITUDE_SD = 0.7, 1.2, 0.3

_JITTER = 1e-3
_LEARNING_RATE = 0.08


@dataclass(frozen=True)
class Points:
    """Configs of a few tasks. The first task is the one to predict."""

    x: Columns
    slots: Indices  # each config's position in `tasks`
    tasks: Indices
    gaps: Floats  # g, for each pair of `tasks`

    def membership(self) -> Columns:
        """For each config, 1 in the column of its task."""
        return np.eye(len(self.tasks), dtype=np.float32)[self.slots]

    def head(self, count: int) -> "Points":
        return Points(self.x[:count], self.slots[:count], self.tasks, self.gaps)


def _rbf(a: Columns, b: Columns, left: Columns, right: Columns) -> Columns:
    """exp(left @ right.T - squared distance) between all pairs of rows. One matrix product makes the whole exponent."""
    rows = np.hstack([a, left, (a * a).sum(axis=1, keepdims=True), np.ones((len(a), 1), np.float32)])
    columns = np.hstack([2 * b, right, np.full((len(b), 1), -1, np.float32), -(b * b).sum(axis=1, keepdims=True)])
    exponent: Columns = rows @ columns.T
    # The floor keeps later products clear of denormal numbers, which are very slow.
    return np.exp(exponent.clip(-20, 20, out=exponent), out=exponent)


def _whitener(matrix: Columns) -> Columns:
    """The inverse Cholesky factor. Adds to the diagonal while rounding keeps it from being positive definite."""
    for jitter in _JITTER * 4.0 ** np.arange(12):
        factor, failed = lapack.spotrf(matrix.T, lower=1)
        if not failed:
            break
        matrix.flat[:: len(matrix) + 1] += jitter
    return np.asarray(lapack.strtri(factor, lower=1, overwrite_c=1)[0])


class Hyperparameter:
    """An array of standardised logarithms, so with a standard normal prior, which Adam optimises."""

    def __init__(self, *shape: int) -> None:
        self._state = np.zeros((3, *shape))  # the value, and Adam's two moments
        self._state[2] = 1

    @property
    def value(self) -> Floats:
        return np.asarray(self._state[0])

    def grow(self, rows: int) -> None:
        more = Hyperparameter(rows - len(self.value), *self.value.shape[1:])
        self._state = np.concatenate([self._state, more._state], axis=1)

    def step(self, gradient: Floats, rows: Indices | slice) -> None:
        value, mean, square = self._state[:, rows]
        total = gradient - value
        mean, square = 0.6 * mean + 0.4 * total, 0.9 * square + 0.1 * total**2
        self._state[:, rows] = np.clip(value + _LEARNING_RATE * mean / np.sqrt(square + 0.05), -4, 4), mean, square


class Covariance:
    def __init__(self, columns: Sequence[Column], gaps: int) -> None:
        # A column's log precision is a sum of terms: one for all columns, its parameter's, its kind's, and its own.
        deviations = {"all": 0.5, "source": 0.8, "kind": 0.6, "both": 0.6, "own": 0.6}
        groups = [
            [("all",), ("source", c.source), ("kind", c.kind), ("both", c.source, c.kind), ("own", i)]
            for i, c in enumerate(columns)
        ]
        terms = {group: i for i, group in enumerate(dict.fromkeys(g for own in groups for g in own))}
        self._terms = np.zeros((len(columns), len(terms)))
        for i, own in enumerate(groups):
            self._terms[i, [terms[group] for group in own]] = list(deviations.values())
        sources, parts = len({column.source for column in columns}), len(_PRECISION)
        self._prior_precision = np.outer(_PRECISION, [column.weight for column in columns]) * 6 / max(sources, 6)
        self._precision, self._component_precision = Hyperparameter(len(terms)), Hyperparameter(parts, len(terms))
        self._variance, self._gap_weight = Hyperparameter(parts), Hyperparameter(parts, gaps)
        self._distance, self._task_distance = Hyperparameter(parts), Hyperparameter(0, parts)
        self._noise, self._task_mean, self._amplitude = Hyperparameter(1), Hyperparameter(1), Hyperparameter(0)
        self.update()

    def set_task_count(self, count: int) -> None:
        if count > len(self._a):
            self._task_distance.grow(count)
            self._amplitude.grow(count)
            self.update()

    def update(self) -> None:
        """Derives the covariance's own numbers from their standardised logarithms."""
        logs = (self._precision.value + _COMPONENT_SD * self._component_precision.value) @ self._terms.T
        precision = self._prior_precision * np.exp(np.minimum(logs, 6))
        self.inverse_length_scales: Columns = np.sqrt(precision).astype(np.float32)
        self._v = np.array(_VARIANCE) * np.exp(self._variance.value)
        self._w = np.array(_GAP_WEIGHT)[:, None] * np.exp(_TASK_SD * self._gap_weight.value)
        self._u = np.array(_TASK_DISTANCE) * np.exp(_TASK_SD * self._distance.value + self._task_distance.value)
        self._a = np.exp(_AMPLITUDE_SD * self._amplitude.value)
        self._n, self._b = _NOISE * np.exp(self._noise.value), _TASK_MEAN * np.exp(self._task_mean.value)

    def correlations(self, task: int, gaps: Floats) -> Floats:
        """Of one task with each of the others, given its gaps to them."""
        distance = gaps @ self._w.T + self._u + self._u[task]
        return np.asarray(np.exp(-distance) @ self._v / self._v.sum())

    def between_tasks(self, points: Points) -> Columns:
        """For each component, the covariance of one config between each pair of tasks."""
        u, a = self._u[points.tasks].T, self._a[points.tasks]
        distance = (points.gaps @ self._w.T).transpose(2, 0, 1)
        distance += (u[:, :, None] + u[:, None, :]) * (1 - np.eye(len(a)))
        return np.asarray(self._v[:, None, None] * np.exp(-np.minimum(distance, 12)) * np.outer(a, a), np.float32)

    def of_means(self, points: Points) -> Floats:
        """The covariance of the tasks' means, which no config changes."""
        return np.asarray(_COMMON_MEAN + self._b * np.eye(len(points.tasks)))

    def noise(self, points: Points) -> Floats:
        return np.asarray((self._n + _JITTER) * self._a[points.tasks] ** 2)

    def matrix(self, points: Points) -> tuple[Columns, list[Columns]]:
        """The whole covariance of the points, and each component of it."""
        slots, member, parts = points.slots, points.membership(), []
        total = member @ self.of_means(points).astype(np.float32)[:, slots]
        for scale, between in zip(self.inverse_length_scales, self.between_tasks(points), strict=True):
            parts.append(_rbf(points.x * scale, points.x * scale, member, np.log(between)[slots]))
            total += parts[-1]
        total.flat[:: len(total) + 1] += self.noise(points)[slots]
        return total, parts

    def whitener(self, points: Points) -> Columns:
        return _whitener(self.matrix(points)[0])

    def gradients(self, points: Points, y: Floats) -> list[tuple[Hyperparameter, Floats, Indices | slice]]:
        """The gradient of the log marginal likelihood by each hyperparameter, and the rows of it that this is for."""
        total, parts = self.matrix(points)
        root = _whitener(total)
        alpha = root.T @ (root @ y.astype(np.float32))
        by_matrix = (np.outer(alpha, alpha) - root.T @ root) / 2
        member, x, whole = points.membership(), points.x, slice(None)
        by_entry = [by_matrix * part for part in parts]
        by_pair = np.array([member.T @ own @ member for own in by_entry], np.float64)
        by_column = np.array([((own @ x) * x).sum(axis=0) - own.sum(axis=1) @ (x * x) for own in by_entry])
        by_term = (2 * self.inverse_length_scales**2 * by_column) @ self._terms
        by_diagonal = by_matrix.diagonal() @ member * self.noise(points)
        by_u = -2 * (by_pair.sum(axis=2) - by_pair.diagonal(axis1=1, axis2=2)).T * self._u[points.tasks]
        return [
            (self._precision, by_term.sum(axis=0), whole),
            (self._component_precision, _COMPONENT_SD * by_term, whole),
            (self._variance, by_pair.sum(axis=(1, 2)), whole),
            (self._gap_weight, -_TASK_SD * self._w * np.einsum("pst,stg->pg", by_pair, points.gaps), whole),
            (self._distance, _TASK_SD * by_u.sum(axis=0), whole),
            (self._task_distance, by_u, points.tasks),
            (self._amplitude, 2 * _AMPLITUDE_SD * (by_pair.sum(axis=(0, 2)) + by_diagonal), points.tasks),
            (self._noise, by_diagonal.sum() * self._n / (self._n + _JITTER), whole),
            (self._task_mean, np.trace(member.T @ by_matrix @ member) * self._b, whole),
        ]

    def fit_step(self, points: Points, y: Floats) -> None:
        """One step of gradient ascent. Single steps, taken often, keep every call short."""
        for hyperparameter, gradient, rows in self.gradients(points, y):
            hyperparameter.step(gradient, rows)
        self.update()


@dataclass(frozen=True)
class Prediction:
    mean: Floats
    variance: Floats
    failure_residual: Floats  # how much more often configs fail near here than the linear model expects
    explained: Columns  # its product with its transpose is the covariance that the data removed


class Posterior:
    """The posterior for the first task of the points: those that ran, then those that failed, then those in flight.

    One factorisation serves all three. Only the first have a `y`, so a failure does not count against the speed of its
    neighbours, among which the best config often is. The first two have a residual of the linear model of failures.
    Those in flight only reduce the variance.
    """

    def __init__(self, covariance: Covariance, points: Points, y: Floats, residuals: Floats) -> None:
        self._root = covariance.whitener(points)
        self._whitened = [self._root[: len(v), : len(v)] @ v.astype(np.float32) for v in (y, residuals)]
        self._x, self._scales = points.x, covariance.inverse_length_scales
        between, means = covariance.between_tasks(points)[:, 0], covariance.of_means(points)[0].astype(np.float32)
        self._between, self._means = between[:, points.slots], means[points.slots]
        self._own_between, self._own_mean = between[:, :1], means[0]
        self.noise = float(covariance.noise(points)[0])

    def _prior(self, a: Columns, b: Columns, between: Columns) -> Columns:
        ones, logs = np.ones((len(a), 1), np.float32), np.log(np.broadcast_to(between, (len(between), len(b))))
        broad, fine = (_rbf(a * s, b * s, ones, own[:, None]) for s, own in zip(self._scales, logs, strict=True))
        broad += fine
        return broad

    def at(self, x: Columns) -> Prediction:
        cross = self._prior(x, self._x, self._between)
        cross += self._means
        explained = blas.strmm(1.0, self._root, cross.T, lower=1, overwrite_b=1).T
        variance = self._own_between.sum() + self._own_mean - np.einsum("ij,ij->i", explained, explained)
        mean, residual = ((explained[:, : len(v)] @ v).astype(float) for v in self._whitened)
        return Prediction(mean, np.maximum(variance, 0).astype(float), residual, explained)

    def covariance(self, x: Columns, explained: Columns) -> Floats:
        return np.asarray(self._prior(x, x, self._own_between) + self._own_mean - explained @ explained.T, np.float64)
