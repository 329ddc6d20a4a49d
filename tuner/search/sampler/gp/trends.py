"""Linear models over all tasks, for what mostly follows from a config's sizes: failures and compile times."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from tuner.search.sampler.gp.encoding import Column, Columns, Floats

_MAX_ROWS = 1000  # rows in one fit
_TREND_SD, _OTHER_SD = 10.0, 2.0  # of the prior on a weight


def _with_ones(x: Columns) -> Floats:
    return np.column_stack([x - 0.5, np.ones(len(x))])


class FailureTrend:
    """Logistic regression. A limit on a product of sizes, as on shared memory, is a plane in their logarithms."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._penalty = np.array([*(_TREND_SD if c.kind == "trend" else _OTHER_SD for c in columns), _TREND_SD]) ** -2
        self._weights = np.zeros(len(self._penalty))
        self._seen_any = False

    def fit(self, x: Columns, failed: Floats) -> None:
        self._seen_any = bool(failed.any())
        if not self._seen_any:
            return
        stride = len(x) // _MAX_ROWS + 1
        design, failed = _with_ones(x[::stride]), failed[::stride]
        for _ in range(4):  # Newton's method, from the last fit, in steps too short to overshoot
            chance = expit(design @ self._weights)
            curvature = (design.T * (chance * (1 - chance) + 1e-3)) @ design + np.diag(self._penalty)
            step = np.linalg.solve(curvature, design.T @ (failed - chance) - self._penalty * self._weights)
            self._weights += step / max(1, np.abs(design @ step).max() / 4)

    def chance(self, x: Columns) -> Floats:
        return np.asarray(expit(_with_ones(x) @ self._weights)) if self._seen_any else np.zeros(len(x))


class CostTrend:
    """Ridge regression of the logarithm of compile time."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._weights = np.zeros(len(columns) + 1)

    def fit(self, x: Columns, seconds: Floats) -> None:
        design, logs = _with_ones(x[-_MAX_ROWS:]), np.log(np.maximum(seconds[-_MAX_ROWS:], 0.01))
        self._weights = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ (logs - logs.mean()))

    def relative(self, x: Columns) -> Floats:
        """As a multiple of the usual time."""
        return np.asarray(np.exp(_with_ones(x) @ self._weights))
