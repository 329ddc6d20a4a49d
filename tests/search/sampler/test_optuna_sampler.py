import pickle

import optuna
import pytest
from optuna.testing import pytest_samplers as suite

from tuner.search.sampler.optuna_sampler import SurrogateSampler


class TestConformance(suite.BasicSamplerTestCase, suite.RelativeSamplerTestCase, suite.SingleOnlySamplerTestCase):
    @pytest.fixture
    def sampler(self):
        return lambda: SurrogateSampler(seed=0)


def bowl(trial):
    x, n = trial.suggest_float("x", -5, 5), trial.suggest_int("n", 1, 64, log=True)
    return (x - 1) ** 2 + abs(n - 8) / 8 + (trial.suggest_categorical("kind", ["a", None, 3]) is not None) - 10


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_finds_the_bottom_of_a_mixed_bowl(direction, sign):
    study = optuna.create_study(sampler=SurrogateSampler(seed=0), direction=direction)
    study.optimize(lambda trial: sign * bowl(trial), n_trials=40)
    assert sign * study.best_value < -9.9


def test_a_pickled_sampler_goes_on_where_it_was():
    study = optuna.create_study(sampler=SurrogateSampler(seed=0))
    study.optimize(bowl, n_trials=6)
    copy = pickle.loads(pickle.dumps(study))
    for each in study, copy:
        each.optimize(bowl, n_trials=2)
    assert study.trials[-1].params == copy.trials[-1].params


def test_tries_every_point_of_a_small_space_before_it_repeats():
    study = optuna.create_study(sampler=SurrogateSampler(seed=0))
    study.optimize(lambda trial: trial.suggest_int("n", 0, 5), n_trials=8)
    assert sorted(trial.value for trial in study.trials[:6]) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_new_study_of_the_same_name_is_learnt_afresh(direction, sign):
    def distance(trial, best):
        return abs(trial.suggest_int("n", 0, 100) - best)

    sampler = SurrogateSampler(seed=0)
    first, second = (optuna.create_study(sampler=sampler, study_name="a", direction=d) for d in ("minimize", direction))
    first.optimize(lambda trial: distance(trial, 10), n_trials=25)
    second.optimize(lambda trial: sign * distance(trial, 80), n_trials=20)
    assert second.best_params == {"n": 80}
