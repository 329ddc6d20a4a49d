"""Infers a kernel's launch grid from its results, which gives the model features that no template has to declare.

A grid is a product of factors: a dimension cut into tiles by a parameter, a whole dimension, or a parameter such as a
split. The right one explains why configs that leave multiprocessors idle in their last wave are slow.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

# A table with a row for each config. Its columns are the card's multiprocessors, 1, the dimensions, and the parameters.
Sizes = NDArray[np.float32]
_SMS, _ONE, _FIRST = 0, 1, 2

Factor = tuple[int, int]  # the columns of a and b in cdiv(a, b)
Grid = frozenset[Factor]
Grids = dict[Grid, float]  # with the probability of each

GRID_FEATURES = 3

_MAX_FACTORS, _MAX_PAIRS, _BEAM = 5, 200, 12
_MAX_DIMENSIONS = 10  # of a captured launch's many integers; with 20, inferring took longer than all fits of 60 trials
_KEPT, _MIN_PROBABILITY = 6, 0.03
# What a factor costs in log prior. A tile usually reaches 16, and a split starts at 1.
_UNUSUAL, _WHOLE_DIMENSION, _USUAL_TILE = 8.0, 3.0, 16
_SLOPE, _SLOPE_SD = 0.7, 0.5  # the prior on how the standardised loss rises with the idle share
_PADDING = 0.4  # padding costs less than an idle multiprocessor, since it loads nothing


def sizes_of(values: Iterable[object]) -> Sizes:
    """What can be no size is 1, which drops out of a product."""
    return np.array([value if type(value) is int and 0 < value < 2**40 else 1 for value in values], np.float32)


def size_table(sms: int, dimensions: Sizes, parameters: Sizes) -> Sizes:
    table = np.ones((len(parameters), _FIRST + len(dimensions) + parameters.shape[1]), np.float32)
    table[:, _SMS] = sms
    table[:, _FIRST : _FIRST + len(dimensions)], table[:, _FIRST + len(dimensions) :] = dimensions, parameters
    return table


def _occupation(grids: Sequence[Grid], sizes: Sizes) -> tuple[Sizes, Sizes, Sizes]:
    """The number of waves, how full they are, and the share of the tiles that is no padding. A row for each grid."""
    places = {factor: i for i, factor in enumerate({(_ONE, _ONE)}.union(*grids))}
    width = max(map(len, grids))
    chosen = np.array([[places[f] for f in sorted(g)] + [places[_ONE, _ONE]] * (width - len(g)) for g in grids])
    above, below = np.array(list(places)).T
    exact = sizes.T[above] / sizes.T[below]
    tiles = np.ceil(exact)
    with np.errstate(over="ignore"):
        waves = np.minimum(tiles[chosen].prod(axis=1), 2.0**40) / sizes[:, _SMS]
    return waves, waves / np.ceil(waves), np.maximum((exact / tiles)[chosen].prod(axis=1), 1e-6)


def grid_features(grids: Grids, sizes: Sizes) -> Sizes:
    """The waves, their fill, and their fill without padding, as means over the grids. Each lies between 0 and 1."""
    if not grids:
        return np.zeros((len(sizes), GRID_FEATURES), np.float32)
    waves, fill, unpadded = _occupation(list(grids), sizes)
    features = np.array([waves / (1 + waves), fill, fill * unpadded])
    return np.asarray(np.array(list(grids.values()), np.float32) @ features).T


def _evidence(grids: Sequence[Grid], sizes: Sizes, whitener: Sizes, y: Sizes) -> list[float]:
    """For each grid, the log Bayes factor of a mean that rises with its idle share."""
    _, fill, unpadded = _occupation(grids, sizes)
    idle = -np.log(fill + 0.1) - _PADDING * np.log(unpadded)
    idle, residual = (idle - idle.mean(axis=1, keepdims=True)) @ whitener.T, whitener @ y
    variance = max(float(residual @ residual) / len(residual), 1e-3)
    precision = (idle**2).sum(axis=1) / variance + _SLOPE_SD**-2
    slope = np.maximum(idle @ residual / variance + _SLOPE * _SLOPE_SD**-2, 0) / precision
    return list((slope**2 * precision - (_SLOPE / _SLOPE_SD) ** 2 - np.log(precision * _SLOPE_SD**2)) / 2)


def _factors(sizes: Sizes, dimensions: int) -> dict[Factor, float]:
    """With the cost of each, tiles first. Of columns that are equal, only the first is used."""
    distinct = sorted(np.unique(sizes[:, _ONE:], axis=1, return_index=True)[1] + _ONE)[1:]
    lengths = [int(column) for column in distinct if column < _FIRST + dimensions][:_MAX_DIMENSIONS]
    parameters = [int(column) for column in distinct if column >= _FIRST + dimensions and np.ptp(sizes[:, column])]
    tiles = {(d, p): _UNUSUAL * bool(sizes[:, p].max() < _USUAL_TILE) for d, p in product(lengths, parameters)}
    splits = {(p, _ONE): _UNUSUAL * bool(sizes[:, p].min() > 1) for p in parameters}
    return tiles | splits | {(d, _ONE): _WHOLE_DIMENSION for d in lengths}


def _disjoint(a: Factor, b: Factor) -> bool:
    return {*a} & {*b} <= {_ONE}


def _is_tiled(grid: Iterable[Factor]) -> bool:
    return any(below != _ONE for _, below in grid)


def _neighbours(grid: Grid, factors: Iterable[Factor]) -> list[Grid]:
    """The grids with one factor added, in place of those that use its dimension or parameter, or one taken away."""
    added = [frozenset([new, *(old for old in grid if _disjoint(old, new))]) for new in factors]
    return [each for each in (*added, *(grid - {f} for f in grid)) if len(each) <= _MAX_FACTORS and _is_tiled(each)]


def infer_grids(sizes: Sizes, dimensions: int, whitener: Sizes, y: Sizes, last: Grids) -> Grids:
    """The likeliest grids, by a beam search from the `last` ones and from those of one or two factors.

    `whitener` is the inverse Cholesky factor of the covariance of `y` under a model that knows no grid.
    """
    factors = _factors(sizes, dimensions)
    if not _is_tiled(factors):
        return {}

    def cost(grid: Grid) -> float:
        return sum(factors[factor] for factor in grid)

    pairs = sorted((frozenset(p) for p in combinations(factors, 2) if _disjoint(*p) and _is_tiled(p)), key=cost)
    new = [*(grid for grid in last if grid <= factors.keys()), *_neighbours(frozenset(), factors), *pairs[:_MAX_PAIRS]]
    scores: dict[Grid, float] = {}
    for _ in range(_MAX_FACTORS):
        scores |= {grid: gain - cost(grid) for grid, gain in zip(new, _evidence(new, sizes, whitener, y), strict=True)}
        beam = sorted(scores, key=scores.__getitem__, reverse=True)[:_BEAM]
        if not (new := list(dict.fromkeys(g for grid in beam for g in _neighbours(grid, factors) if g not in scores))):
            break
    return _probabilities({grid: scores[grid] for grid in beam[:_KEPT]})


def _probabilities(scores: dict[Grid, float]) -> Grids:
    """That there is no grid scores 0, and takes the rest of the probability."""
    total = np.logaddexp.reduce([0, *scores.values()])
    chances = {grid: float(np.exp(score - total)) for grid, score in scores.items()}
    return {grid: chance for grid, chance in chances.items() if chance > _MIN_PROBABILITY}
