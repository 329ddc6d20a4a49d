"""The surrogate model: results of all tasks in, a forecast for one task out.

Latency comes from the Gaussian process. Failures and compile times mostly follow from a config's sizes, and have linear
models over all tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr
from threadpoolctl import ThreadpoolController

from tuner.bench.interface import Problem
from tuner.core.domain import Domain, Rows
from tuner.core.task import Config, Task
from tuner.search.sampler.gp.encoding import Column, Columns, Encoding, Floats, Indices
from tuner.search.sampler.gp.history import History, Record
from tuner.search.sampler.gp.launch_grid import GRID_FEATURES, infer_grids
from tuner.search.sampler.gp.process import Covariance, Points, Posterior, Prediction
from tuner.search.sampler.pool import Pool

# A fit sees this much at most, so that its cost does not grow with the trials or the tasks. On replayed matmul shapes,
# 400 results of other tasks instead of 150 lift the first clearly better config from the 33rd place to the 25th.
_OWN_POINTS, _OTHER_POINTS, _ALL_POINTS, _OTHER_TASKS, _IN_FLIGHT = 200, 320, 380, 12, 48
_NEAR_TASKS = 3  # the configs one step from their best are candidates too
_RANDOM_FIRST = 4  # results before the model is used
_RANDOM_ROWS = 300
_SHORTLIST = 64
_EARLY_FITS, _EARLY_STEPS = 250, 4
# The launch grid is inferred after this many results, and again whenever they have grown by this factor.
_GRID_FIRST, _GRID_GROWTH = 24, 1.3
_GRID_POINTS, _GRID_TASKS = 400, 32
_MIN_SPREAD = 0.1  # of y
_MAX_ROWS = 1000  # in one fit of a linear model
_TREND_SD, _OTHER_SD = 10.0, 2.0  # of the prior on a weight of the failures' model

# The posterior, the task's best result on its scale, and the loss that one unit of that scale stands for.
_Fit = tuple[Posterior, float | None, float]
_Training = Sequence[tuple[Record, Indices]]  # which results of which tasks


@cache
def _threads() -> ThreadpoolController:
    return ThreadpoolController()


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


def _expected_improvement(mean: Floats, deviation: Floats) -> Floats:
    """How far a normal variable with mean `mean` is expected to rise above zero. Never quite zero, so that it ranks."""
    z = mean / deviation
    return np.asarray(
        deviation * np.maximum(z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi), 1e-12 / (1 + z * z))
    )


@dataclass
class Forecast:
    """A task's most promising configs, to be drawn one by one until the next fit."""

    rows: Rows
    x: Columns
    improvement: Floats  # the posterior mean of the gain over the best so far
    covariance: Floats
    noise: float
    weight: Floats  # turns an expected improvement into a share of the latency; 0 once drawn

    def gains(self, exploration: float) -> Floats:
        """What each config is expected to save, with its standard deviation multiplied by `exploration`."""
        deviation = exploration * np.sqrt(np.maximum(self.covariance.diagonal(), 0) + self.noise)
        return _expected_improvement(self.improvement, deviation) * self.weight

    def draw(self, place: int) -> None:
        """Conditions on a trial of this config. Similar ones lose their variance, so a batch spreads out."""
        column = self.covariance[place].copy()
        self.covariance -= np.outer(column, column / (max(column[place], 0) + self.noise))
        self.weight[place] = 0


class Model:
    def __init__(self, problems: Sequence[Problem], rng: np.random.Generator, scale: float | None) -> None:
        self.encoding = Encoding(problems, rng)
        self._history = History(problems, self.encoding, scale)
        self._covariance = Covariance(self.encoding.columns, self._history.gap_count)
        self._failures = FailureTrend(self.encoding.columns)
        self._rng, self._unit = rng, scale or 1.0
        self._grid_due = _GRID_FIRST
        self._count = self._failures_due = self._fits = 0
        self._shortlists: dict[Task, Rows] = {}

    def observe(self, task: Task, config: Config, loss: float) -> None:
        """Lower is better, and infinite is a failure."""
        if config.keys() == set(self.encoding.names):
            self._history.record(task).add(config, loss, self._rng.random())
            self._count += 1

    def forecast(self, task: Task, pool: Pool, in_flight: Sequence[Config], favoured: Rows) -> Forecast:
        """Holds the best of `favoured` too, however they rank. Empty only if the pool is."""
        own, rows = self._history.record(task), pool.sample(_RANDOM_ROWS)
        training = self._training_set(own)
        informed = self._count >= _RANDOM_FIRST and any(r.table().ok[kept].any() for r, kept in training)
        if not informed or not len(rows):
            return self._uninformed(task, pool.domain, rows[:_SHORTLIST])
        self.encoding.tabulate(pool.domain, pool.rows)
        leaders = self._leaders([own], pool.domain)
        of_others = self._leaders([record for record, _ in training], pool.domain)
        near = self._leaders([record for record, _ in training if record is not own][:_NEAR_TASKS], pool.domain, 1)
        favoured = pool.untried(favoured)
        known = [rows, self._shortlists.get(task, rows[:0]), pool.around(np.concatenate([leaders, near])), of_others]
        rows = np.concatenate([favoured, pool.untried(np.concatenate(known), besides=favoured)])
        # The matrices are small, and the other cores are compiling.
        with _threads().limit(limits=1, user_api="blas"):
            if self._count >= self._grid_due:
                self._infer_grid()
            fit = self._fit(own, training, pool.domain, in_flight[-_IN_FLIGHT:])
            forecast = self._shortlist(task, fit, pool, rows, len(favoured))
        self._shortlists[task] = forecast.rows
        return forecast

    def _shortlist(self, task: Task, fit: _Fit, pool: Pool, rows: Rows, favoured: int) -> Forecast:
        """The best of `rows`, of their first `favoured`, and of the configs one step from the very best."""
        posterior, best, unit = fit
        x = self.encoding.of_rows(task, pool.domain, rows)
        found = posterior.at(x)
        level = found.mean.min() if best is None else best

        def score(x: Columns, found: Prediction) -> tuple[Floats, Floats]:
            weight = unit * np.clip(1 - self._failures.chance(x) - found.failure_residual, 0.01, 1) ** 2
            return weight, weight * _expected_improvement(level - found.mean, np.sqrt(found.variance + posterior.noise))

        top = np.argsort(-score(x, found)[1])
        keep = np.union1d(top[:_SHORTLIST], top[top < favoured][:_SHORTLIST])
        # One step of hill climbing in each fit. The next fit starts from this shortlist.
        rows = np.concatenate([rows[keep], pool.untried(pool.around(rows[top[:4]]), besides=rows)])
        x = self.encoding.of_rows(task, pool.domain, rows)
        found = posterior.at(x)
        weight, gains = score(x, found)
        keep = np.union1d(np.arange(len(keep)), np.argsort(-gains)[:_SHORTLIST])
        covariance = posterior.covariance(x[keep], found.explained[keep])
        return Forecast(rows[keep], x[keep], level - found.mean[keep], covariance, posterior.noise, weight[keep])

    def _uninformed(self, task: Task, domain: Domain, rows: Rows) -> Forecast:
        ones = np.ones(len(rows))
        return Forecast(rows, self.encoding.of_rows(task, domain, rows), 0 * ones, np.diag(ones), 1.0, ones)

    def _training_set(self, own: Record) -> list[tuple[Record, Indices]]:
        """The task's own results, and those of the tasks most like it: the more alike, the more of them."""
        records = self._history.records
        self._covariance.set_task_count(len(records))
        gaps = self._history.gaps(np.array([own.index]), np.arange(len(records)))[0]
        correlations = self._covariance.correlations(own.index, gaps)
        closest = (records[i] for i in np.argsort(-correlations) if i != own.index and records[i].configs)
        others = [record for _, record in zip(range(_OTHER_TASKS), closest, strict=False)]
        training = [(own, np.argsort(own.table().rank)[:_OWN_POINTS])] if own.configs else []
        if others:
            space = min(_OTHER_POINTS, _ALL_POINTS - min(len(own.configs), _OWN_POINTS))
            ranks = [record.table().rank / (correlations[record.index] + 0.05) ** 3 for record in others]
            cut = np.sort(np.concatenate(ranks))[:space][-1]
            training += [(record, np.flatnonzero(rank <= cut)) for record, rank in zip(others, ranks, strict=True)]
        return training

    def _leaders(self, records: Sequence[Record], domain: Domain, count: int = 3) -> Rows:
        """The best few configs of each record, where the domain has them."""
        best = [r.configs[i] for r in records if r.configs for i in r.table().best_first[:count] if r.table().ok[i]]
        rows = [row for row in map(domain.encode, best) if row is not None]
        return np.array(rows, np.int32).reshape(len(rows), len(domain.values))

    def _infer_grid(self) -> None:
        """From the first tasks' results, which are this search's own where it has any."""
        self._grid_due = int(self._count * _GRID_GROWTH)
        records = [record for record in self._history.records if record.configs and record.table().ok.any()]
        records = records[:_GRID_TASKS]
        passed = [np.flatnonzero(record.table().ok) for record in records]
        training = [
            (record, own[np.argsort(record.table().rank[own])[: _GRID_POINTS // len(records)]])
            for record, own in zip(records, passed, strict=True)
        ]
        points, y = self._points(records[0], training)[0], _losses(training)
        points.x[:, -GRID_FEATURES:] = 0
        sizes = np.concatenate([self.encoding.sizes(r.task, [r.configs[i] for i in kept]) for r, kept in training])
        y = (y - y.mean()) / max(y.std(), _MIN_SPREAD)
        whitener, dimensions = self._covariance.whitener(points), len(self.encoding.dimensions)
        grids = infer_grids(sizes, dimensions, whitener, y.astype(np.float32), self.encoding.grids)
        if grids != self.encoding.grids:
            self.encoding.grids = grids
            for record in self._history.records:
                record.encode_again()

    def _points(self, own: Record, training: _Training) -> tuple[Points, NDArray[np.bool_]]:
        """Those that passed come first. Also returns which those are."""
        tasks = list(dict.fromkeys([own.index, *(record.index for record, _ in training)]))
        ok = np.concatenate([record.table().ok[kept] for record, kept in training])
        order = np.argsort(~ok, kind="stable")
        x = np.concatenate([record.table().x[kept] for record, kept in training])[order]
        slots = np.repeat([tasks.index(record.index) for record, _ in training], [len(kept) for _, kept in training])
        return Points(x, slots[order], np.array(tasks), self._history.gaps(np.array(tasks), np.array(tasks))), ok[order]

    def _fit(self, own: Record, training: _Training, domain: Domain, in_flight: Sequence[Config]) -> _Fit:
        if self._count >= self._failures_due:
            tables = [record.table() for record in self._history.records if record.configs]
            self._failures.fit(np.concatenate([t.x for t in tables]), 1.0 - np.concatenate([t.ok for t in tables]))
            self._failures_due = self._count + 1 + self._count // 25
        (points, ok), y = self._points(own, training), _losses(training)
        residuals = ~ok - self._failures.chance(points.x)
        if in_flight:
            x = np.concatenate([points.x, self.encoding.of_configs(own.task, domain, in_flight)])
            points = replace(points, x=x, slots=np.concatenate([points.slots, np.zeros(len(in_flight), np.intp)]))
        centre, spread = y.mean(), max(y.std(), _MIN_SPREAD)
        y = (y - centre) / spread
        self._fits += 1
        # Early on the hyperparameters have far to go, and a step is cheap.
        early = int(np.clip(_EARLY_STEPS * 40 / len(y), 1, _EARLY_STEPS))
        for _ in range(early if self._fits < _EARLY_FITS else self._fits % 3 == 0):
            self._covariance.fit_step(points.head(len(y)), y)
        best = -centre / spread if own.configs and own.table().ok.any() else None
        return Posterior(self._covariance, points, y, residuals), best, spread * self._unit


def _losses(training: _Training) -> Floats:
    """Of the configs that passed."""
    return np.concatenate([record.table().y[kept][record.table().ok[kept]] for record, kept in training])
