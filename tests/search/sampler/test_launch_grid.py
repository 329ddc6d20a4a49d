"""The launch grid is inferred from results alone, whatever the names."""

import math

import numpy as np
import pytest

from tuner.bench.interface import Problem
from tuner.core.domain import RuleDomain
from tuner.core.gpu import multiprocessors_of
from tuner.core.space import Space
from tuner.core.task import Task
from tuner.search.sampler.gp.launch_grid import grid_features, infer_grids, size_table, sizes_of
from tuner.search.sampler.gp.model import Model
from tuner.search.sampler.pool import Pool

TILES = [16, 32, 48, 64, 96, 128]
SPACE = Space({"p": tuple(TILES), "q": tuple(TILES), "r": (1, 2, 3, 4), "s": (2, 3, 4), "mode": ("x", None)})
SHAPES = [{"u": u, "v": v, "w": w} for u, v, w in [(150, 900, 77), (700, 333, 4000), (420, 610, 512), (90, 2000, 9)]]
U, V, P, Q, R, ONE = 2, 3, 5, 6, 7, 1  # columns of the table of sizes


def inferred(loss, gpu, facts):
    rng = np.random.default_rng(0)
    problems = [Problem(Task("k", gpu, "float32", shape), RuleDomain(SPACE, shape | facts)) for shape in SHAPES]
    model = Model(problems, rng, 0.1)
    for problem in problems:
        pool = Pool(problem.domain, rng)
        for config in map(problem.domain.decode, rows := pool.sample(40)):
            model.observe(problem.task, config, loss(**problem.task.shape, **config) + rng.normal(0, 0.02))
    model.forecast(problem.task, pool, [], rows[:0])
    return model.encoding.grids


@pytest.mark.parametrize(
    ("gpu", "facts", "sms"),
    [("a new card", {"sms": 40}, 40), ("NVIDIA A100-SXM4-80GB", {}, 108)],
    ids=["told", "named"],
)
def test_finds_which_parameter_cuts_which_dimension(gpu, facts, sms):
    def loss(u, v, p, q, r, **_):
        return math.log(math.ceil(math.ceil(u / q) * math.ceil(v / p) * r / sms) * p * q / r)

    assert inferred(loss, gpu, facts)[frozenset([(U, Q), (V, P), (R, ONE)])] > 0.9


def test_is_sure_of_no_grid_where_none_explains_the_results():
    grids = inferred(lambda s, mode, **_: s / 10 + (mode is None) / 5, "NVIDIA H200", {})
    assert max(grids.values(), default=0) < 0.5


def test_features_are_the_waves_and_their_fill():
    sizes = size_table(8, sizes_of([100, "row", True]), np.array([sizes_of([10, None, 0.5])] * 2))
    sizes[1, P] = 16
    expected = [[1.25 / 2.25, 10 / 16, 10 / 16], [7 / 15, 7 / 8, 100 / 128]]
    assert grid_features({frozenset([(U, P)]): 1.0}, sizes) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("dimensions", [[], [2**39] * 3, [0, -5, 2**70, 1], [2**39 - 2**20 * n for n in range(30)]])
def test_any_shape_gives_finite_features(dimensions):
    rng = np.random.default_rng(0)
    sizes = size_table(132, sizes_of(dimensions), rng.choice([1, 16, 2**30], (20, 4)))
    grids = infer_grids(sizes, len(dimensions), np.eye(20, dtype=np.float32), rng.normal(size=20), {})
    assert np.isfinite(grid_features(grids, sizes)).all()


def test_a_card_is_known_by_whole_words_of_its_name():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A10", "A100", "MI250X"
    assert list(map(multiprocessors_of, names)) == [132, 114, 72, 108, None]
