import numpy as np
import pytest
from scipy.stats import multivariate_normal

from tuner.search.sampler.gp.encoding import Column
from tuner.search.sampler.gp.process import Covariance, Hyperparameter, Points, Posterior

STEP = 0.08  # large, since the covariance is computed in float32


def example(seed):
    """Three of four tasks, and hyperparameters away from their prior's centre."""
    rng = np.random.default_rng(seed)
    covariance = Covariance([Column(0, "trend", 1.0), Column(0, "step", 0.3), Column(1, "label", 0.2)], gaps=2)
    covariance.set_task_count(4)
    sizes = rng.random((3, 2))
    gaps = np.abs(sizes[:, None] - sizes)
    points = Points(rng.random((24, 3), np.float32), rng.integers(3, size=24), np.array([2, 0, 3]), gaps)
    hyperparameters = [each for each in vars(covariance).values() if isinstance(each, Hyperparameter)]
    for each in hyperparameters:
        each.value[...] = rng.normal(0, 0.5, each.value.shape)
    covariance.update()
    return covariance, hyperparameters, points, rng.normal(size=24)


@pytest.mark.parametrize("seed", range(3))
def test_every_gradient_matches_finite_differences(seed):
    covariance, hyperparameters, points, y = example(seed)

    def log_likelihood(hyperparameter, index, shift):
        hyperparameter.value[index] += shift
        covariance.update()
        hyperparameter.value[index] -= shift
        return multivariate_normal.logpdf(y, cov=covariance.matrix(points)[0])

    gradients = covariance.gradients(points, y)
    assert {each for each, _, _ in gradients} == set(hyperparameters)
    for each, gradient, rows in gradients:
        analytic, numeric = np.zeros((2, *each.value.shape))
        analytic[rows] = gradient
        for index in np.ndindex(numeric.shape):
            numeric[index] = (log_likelihood(each, index, STEP) - log_likelihood(each, index, -STEP)) / (2 * STEP)
        assert analytic == pytest.approx(numeric, rel=0.01, abs=0.03)


def test_the_posterior_is_the_textbook_one():
    covariance, _, points, y = example(0)
    points.slots[-1] = 0
    matrix = covariance.matrix(points)[0]
    weights = np.linalg.solve(matrix[:-1, :-1], matrix[-1, :-1])
    posterior = Posterior(covariance, points.head(23), y[:-1], np.zeros(23))
    found = posterior.at(points.x[-1:])
    assert found.mean[0] == pytest.approx(weights @ y[:-1], abs=1e-3)
    assert found.variance[0] + posterior.noise == pytest.approx(matrix[-1, -1] - weights @ matrix[-1, :-1], abs=1e-3)
