"""The Gaussian process's covariance, and how it learns which parameters matter and which tasks are alike.

It is the sum of a broad part, which most tasks share, and a fine part, which only close ones do. Each part is a
Gaussian of the weighted distance between two configs, times an exponential of the distance between their tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from tuner.search.sampler.encoding import Column, Columns

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# Where each setting starts, for the broad part and the fine part. The data then moves them.
_SHARPNESS = (0.5, 1.5)
_VARIANCE = (0.7, 0.3)
_PER_GAP = (0.1, 0.5)  # the distance that a difference in shape, dtype or GPU adds
_ODDITY = (0.03, 0.2)  # the distance that a task keeps from all others
_NOISE = 0.01
_OFFSET = 0.3  # the variance of a task's level

_COMMON_LEVEL = 0.5
_JITTER = 1e-3
_RATE = 0.08
# How far one standard deviation of the prior moves a setting's logarithm.
_PART_SPREAD, _TASK_SPREAD, _SCALE_SPREAD = 0.7, 1.2, 0.3


@dataclass(frozen=True)
class Points:
    """Configs of a few tasks. The first task is the one to predict."""

    x: Columns
    slots: Indices  # each config's place in `tasks`
    tasks: Indices
    gaps: Floats  # how each pair of `tasks` differs

    def head(self, count: int) -> "Points":
        return Points(self.x[:count], self.slots[:count], self.tasks, self.gaps)


def closeness(a: Columns, b: Columns) -> Columns:
    """exp(-squared distance) between all pairs of rows."""
    exponent: Columns = a @ (2 * b.T)
    exponent -= (a * a).sum(axis=1)[:, None]
    exponent -= (b * b).sum(axis=1)
    # The floor keeps later products clear of denormal numbers, which are very slow.
    return np.exp(np.clip(exponent, -20, 0, out=exponent), out=exponent)


def cholesky(matrix: Floats) -> Floats:
    """Adds to the diagonal for as long as rounding keeps the matrix from being positive definite."""
    for jitter in _JITTER * 4.0 ** np.arange(12):
        factor, failed = lapack.dpotrf(matrix.T, lower=1)
        if not failed:
            break
        matrix.flat[:: len(matrix) + 1] += jitter
    return np.asarray(factor)


class _Setting:
    """Numbers with a standard normal prior, moved by Adam."""

    def __init__(self, *shape: int) -> None:
        self._state = np.zeros((3, *shape))
        self._state[2] = 1

    @property
    def value(self) -> Floats:
        return np.asarray(self._state[0])

    def grow(self, rows: int) -> None:
        more = _Setting(rows - len(self.value), *self.value.shape[1:])
        self._state = np.concatenate([self._state, more._state], axis=1)

    def step(self, slope: Floats | float, rows: Indices | slice = slice(None)) -> None:
        value, mean, square = self._state[:, rows]
        total = slope - value
        mean, square = 0.6 * mean + 0.4 * total, 0.9 * square + 0.1 * total**2
        self._state[:, rows] = np.clip(value + _RATE * mean / np.sqrt(square + 0.05), -4, 4), mean, square


class Covariance:
    def __init__(self, columns: Sequence[Column], gaps: int) -> None:
        # A column's weight moves with all others, with its parameter's, with its kind's, and a little by itself.
        spreads = {"all": 0.5, "source": 0.8, "kind": 0.6, "both": 0.6, "own": 0.6}
        groups = [
            [("all",), ("source", c.source), ("kind", c.kind), ("both", c.source, c.kind), ("own", i)]
            for i, c in enumerate(columns)
        ]
        places = {group: i for i, group in enumerate(dict.fromkeys(g for own in groups for g in own))}
        self._ties = np.zeros((len(columns), len(places)))
        for i, own in enumerate(groups):
            self._ties[i, [places[group] for group in own]] = list(spreads.values())
        sources = len({column.source for column in columns})
        self._start = np.outer(_SHARPNESS, [column.weight for column in columns]) * 6 / max(sources, 6)
        parts = len(_SHARPNESS)
        self._weights, self._part_weights = _Setting(len(places)), _Setting(parts, len(places))
        self._variance, self._per_gap, self._oddity = _Setting(parts), _Setting(parts, gaps), _Setting(parts)
        self._noise, self._offset = _Setting(1), _Setting(1)
        self._task_oddity, self._task_scale = _Setting(0, parts), _Setting(0)
        self._derive()

    def set_task_count(self, count: int) -> None:
        if count > len(self._scales):
            self._task_oddity.grow(count)
            self._task_scale.grow(count)
            self._derive()

    def _derive(self) -> None:
        logs = (self._weights.value + _PART_SPREAD * self._part_weights.value) @ self._ties.T
        self.stretches: Columns = np.sqrt(self._start * np.exp(np.minimum(logs, 6))).astype(np.float32)
        self._variances = np.array(_VARIANCE) * np.exp(self._variance.value)
        self._gap_weights = np.array(_PER_GAP)[:, None] * np.exp(_TASK_SPREAD * self._per_gap.value)
        self._oddities = np.array(_ODDITY) * np.exp(_TASK_SPREAD * self._oddity.value + self._task_oddity.value)
        self._scales = np.exp(_SCALE_SPREAD * self._task_scale.value)

    def likeness(self, task: int, gaps: Floats) -> Floats:
        """The correlation of one task with each of the others, given its gaps to them."""
        distance = gaps @ self._gap_weights.T + self._oddities + self._oddities[task]
        return np.asarray(np.exp(-distance) @ self._variances / self._variances.sum())

    def between(self, points: Points) -> Columns:
        """For each part, the covariance of one config between each pair of tasks."""
        odd, scales = self._oddities[points.tasks].T, self._scales[points.tasks]
        distance = (points.gaps @ self._gap_weights.T).transpose(2, 0, 1)
        distance += (odd[:, :, None] + odd[:, None, :]) * (1 - np.eye(len(scales)))
        table = self._variances[:, None, None] * np.exp(-np.minimum(distance, 12)) * np.outer(scales, scales)
        return np.asarray(table, np.float32)

    def levels(self, points: Points) -> Floats:
        """The covariance of the tasks' levels, which no config changes."""
        return np.asarray(_COMMON_LEVEL + _OFFSET * np.exp(self._offset.value) * np.eye(len(points.tasks)))

    def noise(self, points: Points) -> Floats:
        return np.asarray((_NOISE * np.exp(self._noise.value) + _JITTER) * self._scales[points.tasks] ** 2)

    def matrix(self, points: Points) -> tuple[Floats, list[Columns]]:
        """The whole covariance of the points, and each part of it."""
        slots, parts = points.slots, []
        total = self.levels(points)[:, slots][slots]
        for stretch, between in zip(self.stretches, self.between(points), strict=True):
            parts.append(closeness(points.x * stretch, points.x * stretch))
            parts[-1] *= between[:, slots][slots]
            total += parts[-1]
        total.flat[:: len(total) + 1] += self.noise(points)[slots]
        return total, parts

    def learn(self, points: Points, y: Floats) -> None:
        """One step up the marginal likelihood. Small steps, often, keep every call short."""
        total, parts = self.matrix(points)
        factor = cholesky(total)
        alpha = lapack.dpotrs(factor, y, lower=1)[0].astype(np.float32)
        root = lapack.strtri(factor.astype(np.float32), lower=1)[0]
        slope = (np.outer(alpha, alpha) - root.T @ root) / 2  # by each entry of the matrix
        member, x = np.eye(len(points.tasks), dtype=np.float32)[points.slots], points.x
        by_entry = [slope * part for part in parts]
        by_pair = np.array([member.T @ own @ member for own in by_entry], np.float64)
        by_weight = np.array([((own @ x) * x).sum(axis=0) - own.sum(axis=1) @ (x * x) for own in by_entry])
        by_tie = (2 * self.stretches**2 * by_weight) @ self._ties
        by_noise = slope.diagonal() @ member * self.noise(points)
        by_oddity = -2 * (by_pair.sum(axis=2) - by_pair.diagonal(axis1=1, axis2=2)).T * self._oddities[points.tasks]
        self._weights.step(by_tie.sum(axis=0))
        self._part_weights.step(_PART_SPREAD * by_tie)
        self._variance.step(by_pair.sum(axis=(1, 2)))
        self._per_gap.step(-_TASK_SPREAD * self._gap_weights * np.einsum("pst,stg->pg", by_pair, points.gaps))
        self._oddity.step(_TASK_SPREAD * by_oddity.sum(axis=0))
        self._task_oddity.step(by_oddity, points.tasks)
        self._task_scale.step(2 * _SCALE_SPREAD * (by_pair.sum(axis=(0, 2)) + by_noise), points.tasks)
        self._noise.step(by_noise.sum())
        self._offset.step(np.trace(member.T @ slope @ member) * _OFFSET * np.exp(self._offset.value))
        self._derive()
