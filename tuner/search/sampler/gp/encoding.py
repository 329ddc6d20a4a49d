"""Configs as columns of numbers, in which configs that should run alike are close."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tuner.core.domain import Domain, Rows
from tuner.core.task import Config, Value
from tuner.search.sampler.pool import as_number

Columns = NDArray[np.float32]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_MAX_STEPS = 8
_MAX_LABELS = 32
_FEATURE_SAMPLE = 2048

# How much each kind of column counts before anything is learned.
_TREND, _STEP, _LABEL, _ALIGNMENT, _FEATURE = 1.0, 0.6, 0.2, 0.15, 0.3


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

    def __init__(self, domains: Sequence[Domain], rng: np.random.Generator) -> None:
        self.names = list(domains[0].values)
        merged = {name: list(dict.fromkeys(v for d in domains for v in d.values[name])) for name in self.names}
        self._parameters = {name: _Parameter(values) for name, values in merged.items()}
        self._encoded: dict[tuple[str, Value], Columns] = {}
        self._tables: dict[Domain, list[Columns]] = {}
        size = _FEATURE_SAMPLE // len(domains) + 1
        counts = [[len(listed) for listed in domain.values.values()] for domain in domains]
        sample = [
            d.features(rng.integers(n, size=(size, len(n)), dtype=np.int32))
            for d, n in zip(domains, counts, strict=True)
        ]
        # Features have any scale, so each is replaced by its rank among random configs.
        self._quantiles = [np.unique(np.quantile(f, np.linspace(0, 1, 33))) for f in np.concatenate(sample).T]
        kinds = [p.kinds for p in self._parameters.values()] + [[("trend", _FEATURE)]] * len(self._quantiles)
        self.columns = [Column(source, *kind) for source, own in enumerate(kinds) for kind in own]

    def _value(self, name: str, value: Value) -> Columns:
        if (name, value) not in self._encoded:
            self._encoded[name, value] = self._parameters[name].encode(value)
        return self._encoded[name, value]

    def _features(self, domain: Domain, rows: Rows) -> Columns:
        table = domain.features(rows)
        for i, quantiles in enumerate(self._quantiles):
            table[:, i] = np.interp(table[:, i], quantiles, np.linspace(0, 1, len(quantiles)))
        return table.astype(np.float32)

    def of_rows(self, domain: Domain, rows: Rows) -> Columns:
        if domain not in self._tables:
            self._tables[domain] = [np.array([self._value(n, v) for v in domain.values[n]]) for n in self.names]
        places = dict(zip(domain.values, rows.T, strict=True))
        parts = [table[places[name]] for name, table in zip(self.names, self._tables[domain], strict=True)]
        return np.concatenate([*parts, self._features(domain, rows)], axis=1)

    def of_configs(self, domain: Domain, configs: Sequence[Config]) -> Columns:
        """A config from outside the domain gets the median of each feature."""
        features = np.full((len(configs), len(self._quantiles)), 0.5, np.float32)
        if self._quantiles:
            inside = {i: row for i, config in enumerate(configs) if (row := domain.encode(config)) is not None}
            if inside:
                features[list(inside)] = self._features(domain, np.array(list(inside.values())))
        parts = [np.array([self._value(name, config[name]) for config in configs]) for name in self.names]
        return np.concatenate([*parts, features], axis=1)
