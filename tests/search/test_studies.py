"""Optuna's studies drive the search, whatever their sampler."""

import logging
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, product
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
from optuna import samplers, visualization
from optuna.trial import TrialState

from tuner.bench.replay import ReplayBench, _done
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task, key_of
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.optuna_sampler import SurrogateSampler
from tuner.search.studies import Studies

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

VALUES = {"A": [1, 2, 4, 8], "B": [1, 2, 4, 8], "mode": ["x", None]}
DEFAULT = {"A": 1, "B": 1, "mode": "x"}
BEST, SECOND = {"A": 4, "B": 2, "mode": None}, {"A": 4, "B": 2, "mode": "x"}
TASKS = [Task("k", "card", "float16", {"N": n}) for n in (16, 32)]
SAMPLERS = {
    "surrogate": lambda: SurrogateSampler(0),
    "tpe": lambda: samplers.TPESampler(seed=0, n_startup_trials=3),
    "grouped tpe": lambda: samplers.TPESampler(seed=0, n_startup_trials=3, multivariate=True, group=True),
    "random": lambda: samplers.RandomSampler(0),
    "qmc": lambda: samplers.QMCSampler(seed=0),
    "grid": lambda: samplers.GridSampler(VALUES),
    "brute force": lambda: samplers.BruteForceSampler(0),
    "nsga-ii": lambda: samplers.NSGAIISampler(population_size=4, seed=0),
    "nsga-iii": lambda: samplers.NSGAIIISampler(population_size=4, seed=0),
    "nested": lambda: samplers.PartialFixedSampler({"mode": "x"}, samplers.TPESampler(seed=0, n_startup_trials=3)),
}


def rows(task):
    """The rule is A * B <= N, and A=8 does not compile."""
    for config in (dict(zip(VALUES, values, strict=True)) for values in product(*VALUES.values())):
        us = 1 + abs(math.log2(config["A"] / 4)) + 1.1 * abs(math.log2(config["B"] / 2)) + 0.5 * bool(config["mode"])
        if config["A"] * config["B"] <= task.shape["N"]:
            found = Measurement("compile_error", "no") if config["A"] == 8 else Measurement("ok", latency_us=us)
            yield Trial(task, config, found)


class Bench(ReplayBench):
    def __init__(self, refused=(), default=DEFAULT):
        super().__init__([row for task in TASKS for row in rows(task)])
        self.refused, self.ran = refused, []
        self.problems = [replace(problem, default=default) for problem in self.problems]

    def trial(self, task, config):
        self.ran.append((task, key_of(config)))
        return super().trial(task, config)

    def check(self, task, config):
        return _done(Measurement("wrong", "at a neighbour") if config in self.refused else Measurement("ok"))


def search(sampler, budget=None, bench=None, stored=()):
    bench = bench or Bench()
    studies = Studies(bench.problems, sampler)
    made = Search(bench, bench.problems, studies, budget or Budget(exhaustive=True), Listener())
    made.recall(stored)
    return made.run(), list(studies.by_task.values())


def measured(study):
    return study.get_trials(states=[TrialState.COMPLETE, TrialState.FAIL])


@pytest.mark.parametrize("name", SAMPLERS)
class TestAnySampler:
    def test_runs_each_allowed_config_once_and_ends(self, name):
        bench, sampler = Bench(), SAMPLERS[name]()
        results, studies = search(sampler, Budget(1000), bench, stored=list(rows(TASKS[0]))[1:3])
        allowed = [(task, key_of(row.config)) for task in TASKS for row in rows(task)]
        assert sorted(bench.ran, key=str) == sorted(allowed[:1] + allowed[3:], key=str)
        for result, study in zip(results, studies, strict=True):
            assert study.sampler is sampler and study.best_params == result.config == BEST
            assert len(measured(study)) == result.trials

    def test_goes_on_after_the_finals_reject_the_best(self, name, monkeypatch):
        monkeypatch.setattr("tuner.search.loop.time", SimpleNamespace(monotonic=count().__next__))
        refused = [row.config for row in rows(TASKS[1]) if row.config["A"] == 4 or row.config["B"] == 2]
        results, studies = search(SAMPLERS[name](), Budget(deadline=50), Bench(refused))
        for result, study in zip(results, studies, strict=True):
            assert study.best_params == result.config and study.best_value == result.curve[-1][1]
            assert all(t.params not in refused or t.value > study.best_value for t in measured(study) if t.value)
            assert any(rejection.status == "wrong" for rejection in result.rejected)
            optuna.create_study().add_trials(study.trials)  # which checks each


def test_optunas_gaussian_process_serves_two_studies():
    results, _ = search(samplers.GPSampler(seed=0, n_startup_trials=2), Budget(5))
    assert [result.trials for result in results] == [5, 5]


@pytest.mark.parametrize("name", ["surrogate", "tpe", "nsga-ii"])
def test_one_sampler_serves_searches_side_by_side_and_then_another_study(name):
    sampler = SAMPLERS[name]()
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda _: search(sampler, Budget(12))[0], range(2)))
    assert [result.trials for results in found for result in results] == [12] * 4
    optuna.create_study(sampler=sampler).optimize(lambda trial: trial.suggest_int("other", 0, 9), 6)


class Stubborn(samplers.RandomSampler):
    def __init__(self, config):
        super().__init__()
        self.config, self.saw, self.told = config, [], []

    def sample_independent(self, study, trial, name, distribution):
        self.saw.append(len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])))
        return self.config[name]

    def after_trial(self, study, trial, state, values):
        self.told.append((trial.params, state))


@pytest.mark.parametrize("config", [BEST, {"A": 8, "B": 8, "mode": "x"}], ids=["repeated", "forbidden"])
def test_a_sampler_that_has_one_idea_is_asked_and_the_budget_is_still_spent(config):
    sampler, bench = Stubborn(config), Bench()
    results, _ = search(sampler, Budget(9), bench)
    assert [result.trials for result in results] == [9, 9] and len(set(bench.ran)) == 18
    assert all(dict(key)["A"] * dict(key)["B"] <= task.shape["N"] for task, key in bench.ran)
    assert sampler.saw[0] == 0 and max(sampler.saw) > 2


def test_a_sampler_is_told_of_the_full_gates_rejection():
    sampler = Stubborn(BEST)
    _, studies = search(sampler, bench=Bench([BEST]))
    states = [state for params, state in sampler.told if params == BEST and state != TrialState.PRUNED]
    assert states == [TrialState.COMPLETE] * 2 + [TrialState.FAIL] * 2
    (trial,) = [trial for trial in measured(studies[0]) if trial.params == BEST]
    assert (trial.state, trial.value, trial.user_attrs["reason"]) == (TrialState.FAIL, None, "at a neighbour")
    assert studies[0].best_params == SECOND


def test_our_model_takes_a_rejected_config_for_a_failure():
    bench = Bench([BEST])
    studies = Studies(bench.problems)
    Search(bench, bench.problems, studies, Budget(exhaustive=True), Listener()).run()
    record = studies.scheduler.model._history.record(TASKS[0])
    assert record.configs[record.table().best_first[0]] == studies.scheduler.queues[TASKS[0]].leader == SECOND
    assert not record.table().ok[record.configs.index(BEST)]


def test_what_our_sampler_returns_is_what_runs():
    class Watched(SurrogateSampler):
        def sample_relative(self, study, trial, search_space):
            proposed.append(key_of(params := super().sample_relative(study, trial, search_space)))
            return params

    proposed, bench = [], Bench(default=None)
    _, studies = search(Watched(0), Budget(8), bench)
    assert proposed == [key for _, key in bench.ran]
    assert [len(study.trials) for study in studies] == [8, 8]


def test_a_grid_of_part_of_the_space_runs_only_that_part():
    bench = Bench(default=None)
    search(samplers.GridSampler({"A": [2, 8], "B": [4, 8], "mode": ["x"]}), Budget(20), bench)
    assert len(bench.ran) == 2 + 3


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        (Stubborn(BEST | {"A": 3}), r"Stubborn failed on k N=16 float16: .*'3' not in \(1, 2, 4, 8\)"),
        (samplers.GridSampler({"A": [1]}), "B, is not found in the given grid"),
        (samplers.TPESampler, "an instance of optuna.samplers.BaseSampler"),
    ],
)
def test_a_bad_sampler_is_named(sampler, cause):
    with pytest.raises(TunerError, match=cause):
        search(sampler)


@pytest.mark.parametrize("sampler", ["surrogate", "tpe", "exhaustive"])
@pytest.mark.parametrize("default", [DEFAULT | {"A": 3}, DEFAULT | {"extra": 1}, {"A": 1}])
def test_a_default_outside_the_space_is_a_trial_too(sampler, default):
    results, studies = search(sampler, bench=Bench(default=default))
    assert studies[0].trials[0].params == default and results[0].trials == 1 + len(list(rows(TASKS[0])))


def test_a_finished_study_plots_pickles_and_goes_on():
    _, (study, _) = search("surrogate", Budget(20), Bench([BEST]), stored=list(rows(TASKS[0]))[:3])
    plots = "optimization_history", "param_importances", "slice", "contour", "parallel_coordinate", "timeline"
    assert all(getattr(visualization, f"plot_{name}")(study).data for name in plots)
    assert optuna.importance.get_param_importances(study).keys() == VALUES.keys()
    copy, distributions = pickle.loads(pickle.dumps(study)), study.best_trial.distributions
    assert {type(each) for each in distributions.values()} == {optuna.distributions.CategoricalDistribution}
    assert copy.ask(distributions).params not in [trial.params for trial in study.trials]


@pytest.mark.parametrize("name", ["surrogate", "tpe", "exhaustive"])
def test_logging_and_global_random_state_are_left_alone(name, caplog):
    def state():
        return optuna.logging.get_verbosity(), random.getstate(), np.random.get_state()[1].tolist()

    logger = logging.getLogger("optuna")
    with caplog.at_level(logging.INFO, "optuna"):
        logger.addHandler(caplog.handler)
        before = state()
        search(name, Budget(12))
        assert state() == before and not caplog.records
        optuna.create_study()
        logger.removeHandler(caplog.handler)
    assert "A new study" in caplog.text
