"""What the Gaussian process believes about one task's untried configs."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import ndtr

from tuner.search.sampler.covariance import Covariance, Floats, Points, cholesky, closeness
from tuner.search.sampler.encoding import Columns


@dataclass(frozen=True)
class Belief:
    mean: Floats
    variance: Floats
    surprise: Floats  # how much more often configs fail near here than was expected
    explained: Columns  # its products with itself are the covariance that the data removed


class Posterior:
    """The points are those that ran, then those that failed, then those in flight.

    One factorisation serves all three. Only the first have a `y`, so a failure does not drag down its neighbours,
    among which the best config often is; it has a `surprise`. Those in flight only take uncertainty away.
    """

    def __init__(self, covariance: Covariance, points: Points, y: Floats, surprise: Floats) -> None:
        self._root = lapack.dtrtri(cholesky(covariance.matrix(points)[0]), lower=1)[0].astype(np.float32)
        self._y, self._surprise = (self._root[: len(v), : len(v)] @ v.astype(np.float32) for v in (y, surprise))
        self._x, self._stretches = points.x, covariance.stretches
        between, levels = covariance.between(points)[:, 0], covariance.levels(points)[0].astype(np.float32)
        self._between, self._levels = between[:, points.slots], levels[points.slots]
        self._own_between, self._own_level = between[:, :1], levels[0]
        self.noise = float(covariance.noise(points)[0])

    def _prior(self, a: Columns, b: Columns, between: Columns) -> Columns:
        parts = zip(self._stretches, between, strict=True)
        first, *rest = (closeness(a * stretch, b * stretch) * weight for stretch, weight in parts)
        return np.asarray(sum(rest, first))

    def at(self, x: Columns) -> Belief:
        cross = self._prior(x, self._x, self._between) + self._levels
        explained = blas.strmm(1.0, self._root, cross.T, lower=1, overwrite_b=1).T
        variance = self._own_between.sum() + self._own_level - np.einsum("ij,ij->i", explained, explained)
        mean, surprise = (explained[:, : len(v)] @ v for v in (self._y, self._surprise))
        return Belief(mean.astype(float), np.maximum(variance, 0).astype(float), surprise.astype(float), explained)

    def covariance(self, x: Columns, explained: Columns) -> Floats:
        return np.asarray(self._prior(x, x, self._own_between) + self._own_level - explained @ explained.T, np.float64)


def expected_improvement(lead: Floats, deviation: Floats) -> Floats:
    """How far a normal variable with mean `lead` is expected to rise above zero. Never quite zero, so that it ranks."""
    z = lead / deviation
    return np.asarray(
        deviation * np.maximum(z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi), 1e-12 / (1 + z * z))
    )
