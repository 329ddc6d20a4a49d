"""What every sampler owes the search loop, and what ours adds."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from tuner.bench.interface import Capacity, Problem
from tuner.core.domain import RuleDomain
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.space import Space
from tuner.core.task import Task, key_of
from tuner.search.sampler.registry import SAMPLERS, check_sampler
from tuner.search.studies import Studies

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
GRID = {"a": SIZES, "b": SIZES, "c": SIZES, "mode": ["x", "y", "z"]}
SMALL = {"a": [4, 1, 2], "mode": ["x", None, 0.5], "flag": [True, False]}
ONE = Capacity(1, 1)


def problem(values, rules=(), n=1, gpu="card", features=None):
    return Problem(Task("k", gpu, "float32", {"N": n}), RuleDomain(Space.parse(values, rules, features), {"N": n}))


def valley(task, config, centre=(4, 32, 8)):
    """Takes 1 us at the centre."""
    away = sum(math.log2(config[name] / best) ** 2 for name, best in zip("abc", centre, strict=True))
    return Measurement("ok", latency_us=1 + away / 8 + 0.3 * (config["mode"] != "y"))


def flat(task, config):
    return Measurement("ok", latency_us=1.0)


def failing(task, config):
    return Measurement("compile_error")


def drive(studies, problems, measure, trials=None, capacity=ONE):
    quota, done = {each.task: trials for each in problems}, []
    while quota and (batch := studies.ask(quota, capacity)):
        assert len(batch) <= capacity.trials
        for task, config in batch:
            done.append(Trial(task, config, measure(task, config)))
            studies.tell(done[-1])
            if trials is not None:
                quota[task] -= 1
                if not quota[task]:
                    del quota[task]
    return done


def search(problems, measure, trials=None, name="surrogate", seed=0, capacity=ONE):
    return drive(Studies(problems, name, seed), problems, measure, trials, capacity)


def best(trials):
    return min(trial.measurement.latency_us or math.inf for trial in trials)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(TunerError, match=r"did you mean tpe.*surrogate"):
        check_sampler("TPE")


@pytest.mark.parametrize("name", SAMPLERS)
class TestEverySampler:
    @pytest.mark.parametrize("measure", [flat, failing])
    def test_tries_each_allowed_config_once(self, name, measure):
        problems = [problem(SMALL, ["a <= N"], n=2), problem(SMALL | {"a": [8]}, n=8)]
        done = search(problems, measure, name=name, capacity=Capacity(5, 2))
        assert len({(trial.task, key_of(trial.config)) for trial in done}) == len(done) == 12 + 6
        assert all(trial.config["a"] <= trial.task.shape["N"] for trial in done)

    @pytest.mark.parametrize(("rules", "count"), [([], 1), (["a > 1"], 0)])
    def test_one_config_or_none(self, name, rules, count):
        assert len(search([problem({"a": [1]}, rules)], flat, name=name)) == count

    def test_skips_what_it_was_told_of(self, name):
        only = replace(problem({"a": [1, 2, 3]}), default={"a": 7})
        studies = Studies([only], name, 0)
        other = Task("k", "other card", "int8", {"N": "wide", "M": 3})
        for task, config in (only.task, {"a": 1}), (other, {"a": 99}), (other, {"a": "auto"}), (other, {"old": 1}):
            studies.recall(Trial(task, config, flat(task, config)))
        for config in {"a": 2}, {"a": 7}:
            studies.enqueue(only.task, config)
        assert [trial.config for trial in drive(studies, [only], flat, capacity=Capacity(4, 4))] == [{"a": 3}]

    def test_keeps_to_the_quota_and_repeats_itself_for_a_seed(self, name):
        problems = [problem(GRID, n=n) for n in (1, 2)]
        first, second = (search(problems, valley, 7, name, seed=-3, capacity=Capacity(16, 16)) for _ in range(2))
        assert first == second
        assert list(Counter(trial.task for trial in first).values()) == [7, 7]

    def test_a_task_that_is_dropped_holds_up_no_other(self, name):
        dropped, kept = (problem({"a": [1, 2, 3]}, n=n) for n in (1, 2))
        studies = Studies([dropped, kept], name, 0)
        assert studies.ask({dropped.task: None, kept.task: None}, ONE)[0][0] == dropped.task
        assert len(drive(studies, [kept], flat, capacity=Capacity(4, 2))) == 3

    def test_starts_no_more_compiles_than_there_are_slots(self, name):
        problems = [problem(GRID, n=n) for n in (1, 2)]
        studies, quota = Studies(problems, name, 0), {each.task: None for each in problems}
        assert len(studies.ask(quota, Capacity(48, 3))) == 3
        assert studies.ask(quota, Capacity(45, 0)) == []


def test_a_space_with_no_parameters_has_one_config():
    assert [trial.config for trial in search([problem({})], flat)] == [{}]


def test_exhaustive_refuses_a_huge_space():
    with pytest.raises(TunerError, match="200,000"):
        Studies([problem(dict.fromkeys("abcdef", SIZES))], "exhaustive", 0)


def test_exhaustive_runs_a_compiled_config_on_the_other_tasks():
    problems = [problem(GRID, n=n) for n in (1, 2, 3)]
    studies, quota = Studies(problems, "exhaustive", 0), {each.task: None for each in problems}
    [(task, config)] = studies.ask(quota, Capacity(48, 1))
    studies.tell(Trial(task, config, flat(task, config)))
    assert [proposed for _, proposed in studies.ask(quota, Capacity(48, 0))] == [config, config]


@pytest.mark.parametrize("seed", range(3))
def test_finds_one_config_among_1536_in_35_trials(seed):
    assert best(search([problem(GRID, features={"area": "a * b / N"})], valley, 35, seed=seed)) == 1


def test_climbs_in_a_space_of_a_billion_configs():
    def measure(task, config):
        return Measurement("ok", latency_us=1 + sum(abs(math.log2(value / 8)) for value in config.values()) / 10)

    # A random sample of 20,000 seldom holds a config under 1.4.
    assert best(search([problem(dict.fromkeys("abcdefghij", SIZES), ["a <= b"])], measure, 110)) < 1.35


@pytest.mark.parametrize(("centre", "trials"), [((4, 32, 8), 3), ((128, 1, 64), 40)])
def test_history_helps_when_it_is_right_and_is_overruled_when_it_is_not(centre, trials):
    new = problem(GRID)
    studies = Studies([new], "surrogate", 0)
    for trial in search([problem(GRID, gpu="old card")], valley, 35):
        studies.recall(trial)
    assert best(drive(studies, [new], lambda task, config: valley(task, config, centre), trials)) == 1


def test_learns_a_resource_limit_and_still_finds_the_best_beside_it():
    def measure(task, config):
        return failing(task, config) if config["a"] * config["b"] * config["c"] > 1024 else valley(task, config)

    done = search([problem(GRID)], measure, 50)
    assert best(done) == 1
    assert sum(not trial.measurement.ok for trial in done) < 20  # half of the space fails


def test_without_a_compile_slot_it_varies_only_run_time_parameters():
    def measure(task, config):
        return Measurement("ok", latency_us=1 + abs(config["a"] - 3) + config["split"] / 99, binary=str(config["a"]))

    only = replace(problem({"a": range(30), "split": range(30)}), default={"a": -1, "split": 0})
    studies = Studies([only], "surrogate", 0)
    compiled = {trial.config["a"] for trial in drive(studies, [only], measure, 15, Capacity(2, 1))}
    studies.enqueue(only.task, {"a": -1, "split": 0})
    batch = studies.ask({only.task: None}, Capacity(48, 0))
    assert batch
    assert {config["a"] for _, config in batch} <= compiled


def test_settles_long_before_the_space_runs_out():
    only = problem(GRID)
    studies, done = Studies([only], "surrogate", 0), []
    while not studies.scheduler.settled(only.task):
        done += drive(studies, [only], valley, 1 if len(done) < 30 else 50, Capacity(50, 50))
    assert best(done) == 1
    assert len(done) < 300


def test_a_task_settles_only_after_the_other_leaders_and_its_own_neighbours():
    problems = [problem(GRID, n=n) for n in (1, 2)]
    centres = {problems[0].task: (4, 32, 8), problems[1].task: (128, 1, 128)}
    studies, done = Studies(problems, "surrogate", 0), []
    while unsettled := [each for each in problems if not studies.scheduler.settled(each.task)]:
        done += drive(
            studies, unsettled, lambda task, config: valley(task, config, centres[task]), 20, Capacity(40, 40)
        )
    tried = [trial.config for trial in done if trial.task == problems[0].task]
    leader = {"a": 4, "b": 32, "c": 8, "mode": "y"}
    steps = [{"a": 2}, {"a": 8}, {"b": 16}, {"b": 64}, {"c": 4}, {"c": 16}, {"mode": "x"}, {"mode": "z"}]
    assert all(leader | step in tried for step in [*steps, {"a": 128, "b": 1, "c": 128}])


def test_a_task_whose_best_configs_all_tie_settles_sooner():
    problems = [problem(GRID, n=n) for n in (1, 2)]
    flat, steep = (each.task for each in problems)
    studies, done, settling = Studies(problems, "surrogate", 0), [], set()

    def latency(task, config):
        return valley(task, config) if task == steep else Measurement("ok", latency_us=1.0 + (config["a"] < 8))

    while unsettled := [each for each in problems if not studies.scheduler.settled(each.task)]:
        settling |= {each.task for each in unsettled if studies.scheduler.settling(each.task)}
        done += drive(studies, unsettled, latency, 4, Capacity(8, 8))
    assert 1.5 * sum(trial.task == flat for trial in done) < sum(trial.task == steep for trial in done)
    assert flat in settling
