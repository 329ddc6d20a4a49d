"""The loop and the finals, on a replayed table whose races and full gate can be made to disagree with its trials."""

import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from threading import Timer
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from tuner.analysis.verify import judge
from tuner.bench.interface import Race, Unmeasurable
from tuner.bench.race import PendingRace, loses
from tuner.bench.replay import ReplayBench
from tuner.core.goal import Goal
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import time_fields
from tuner.core.stats import interval
from tuner.core.task import Task, key_of
from tuner.search.culprits import shared_values
from tuner.search.loop import Budget, Listener, Search
from tuner.search.sampler.exhaustive import ExhaustiveSampler, ExhaustiveScheduler
from tuner.search.studies import Studies

TASK, OTHER = (Task("k", "card", "float16", {"N": n}) for n in (1, 2))


def table(latencies, task=TASK):
    return [Trial(task, {"B": i}, Measurement("ok", latency_us=us)) for i, us in enumerate(latencies)]


class Rigged(ReplayBench):
    rounds = 8

    def __init__(self, trials, true_us=None, refused=(), crashing=(), noise=0.0):
        super().__init__(trials)
        self.true_us, self.refused, self.crashing, self.noise = true_us, refused, crashing, noise
        self.rng = np.random.default_rng(0)

    def race(self, task, configs, rounds, baseline):
        future = super().race(task, configs, rounds, baseline)
        centres = [self.true_us[c["B"]] for c in configs] if self.true_us else [s[0] for s in future.result().samples]
        failures = {i: Measurement("crashed", "in the race") for i, c in enumerate(configs) if c["B"] in self.crashing}
        noisy = [list(us * (1 + self.noise * self.rng.standard_normal(rounds))) for us in centres]
        future._result = Race([[] if i in failures else s for i, s in enumerate(noisy)], failures, [20.0] * rounds)
        return future

    def check(self, task, config):
        future = super().check(task, config)
        if config["B"] in self.refused:
            future._result = Measurement("wrong", "at a neighbour")
        return future


def search(bench, budget=None, default=0, stored=()):
    problems = [replace(problem, default={"B": default}) for problem in bench.problems]
    made = Search(bench, problems, Studies(problems, "random"), budget or Budget(exhaustive=True), Listener())
    made.recall(stored)
    return made.run()


def test_the_race_overrules_a_lucky_trial():
    (result,) = search(Rigged(table([30, 10, 10.5]), true_us=[30, 11, 10], noise=0.01))
    assert result.config == {"B": 2}
    assert (result.latency_us, result.default_us, result.baseline_us) == pytest.approx((10, 30, 20), rel=0.02)


@pytest.mark.parametrize(("objective", "winner", "joules"), [("time", 1, 7.0), ("energy", 2, 4.8)])
def test_the_objective_decides_the_finals_and_both_figures_are_reported(objective, winner, joules):
    class Metered(Rigged):
        goal = Goal("sustained", objective)

        def race(self, task, configs, rounds, baseline):
            future, watts = super().race(task, configs, rounds, baseline), [0.5, 0.7, 0.4]
            series = zip(configs, future.result().samples, strict=True)
            used = {key_of(config): [us * watts[config["B"]] for us in own] for config, own in series}
            future._result = replace(future.result(), joules=used, baseline_joules=[9.0] * rounds)
            return future

    (result,) = search(Metered(table([30, 10, 12])))
    assert (result.config, result.latency_us) == ({"B": winner}, [30, 10, 12][winner])
    assert (result.energy_j, result.default_energy_j, result.baseline_energy_j) == (joules, 15, 9)


# Microseconds and watts of cuBLAS at 4096 x 4096 x 4096, on an H100 at its power cap. A plain loop of 25,000 calls
# then took 201.1 us and 139.4 mJ for each.
WINDOW_US = [193, 192, 192, 216, 219, 195, 191, 193, 215, 212, 197, 192]
WINDOW_WATTS = [760, 769, 768, 623, 566, 749, 762, 759, 623, 606, 724, 672]


class AtThePowerCap(Rigged):
    """Config 0 and the baseline have those windows in a cycle, from the `first`. Config 1 always takes `steady_us`."""

    goal, rounds = Goal("sustained"), 2

    def __init__(self, steady_us, first):
        super().__init__(table([195, 196]))
        self.steady_us = steady_us
        self.windows = islice(cycle(zip(WINDOW_US, WINDOW_WATTS, strict=True)), first, None)

    def race(self, task, configs, rounds, baseline):
        future, windows = super().race(task, configs, rounds, baseline), [next(self.windows) for _ in range(rounds)]
        us, joules = [us for us, _ in windows], [us * watts / 1e6 for us, watts in windows]
        samples = [[self.steady_us] * rounds if config["B"] else us for config in configs]
        future._result = Race(samples, {}, us, joules={key_of({"B": 0}): joules}, baseline_joules=joules)
        return future


def test_sustained_figures_are_those_of_a_long_loop():
    (searched,) = search(AtThePowerCap(steady_us=205, first=2))
    bench = AtThePowerCap(steady_us=205, first=0)
    verified = judge(bench, bench.problems[0], {"B": 0}, Measurement("ok"), None).result
    assert (searched.latency_us, searched.baseline_us) == pytest.approx((201.1, 201.1), rel=0.005)
    assert (searched.energy_j, searched.baseline_energy_j) == pytest.approx((0.1394, 0.1394), rel=0.005)
    assert searched.intervals["latency_us"] == pytest.approx(
        stats.t.interval(0.95, 11, 200.583, stats.sem(WINDOW_US)), abs=0.01
    )
    assert searched.contenders[0].latency_us == searched.latency_us
    assert (verified.latency_us, verified.energy_j) == (198.875, 0.1423)  # the means of the first eight windows
    assert verified.intervals["latency_us"] == (191, 219)
    assert PendingRace(AtThePowerCap(205, first=0), TASK, [{"B": 0}]).latency_us({"B": 0}) == 198.875
    for result in (searched, verified):
        for name, (low, high) in result.intervals.items():
            assert low < getattr(result, name) < high


def test_a_config_with_slow_periods_loses_to_one_that_is_faster_over_all():
    (result,) = search(AtThePowerCap(steady_us=196, first=2))
    assert result.config == {"B": 1}


def test_verify_counts_the_slow_periods_of_a_config_against_it():
    bench = AtThePowerCap(steady_us=190, first=0)  # the median of config 0 is within 2% of that
    assert judge(bench, bench.problems[0], {"B": 0}, Measurement("ok"), default={"B": 1}).verdict == "slower"


def test_equal_configs_at_the_power_cap_seldom_lose_to_each_other():
    races = np.random.default_rng(0).choice(WINDOW_US, (2000, 2, 8)).tolist()
    assert sum(loses(ours, theirs, "sustained") for ours, theirs in races) <= 1


def test_a_mean_of_equal_timings_lies_in_its_interval():
    times, intervals = time_fields([421.6815] * 12, [], [], "sustained")
    assert intervals["latency_us"] == (times["latency_us"], times["latency_us"])


def test_finals_start_again_when_their_card_is_lost():
    class Moved(Rigged):
        races = 0

        def race(self, *args):
            self.races += 1
            self.true_us = [30, 10, 10] if self.races == 1 else [60, 21, 20]
            future = super().race(*args)
            future._result = replace(future.result(), card="first" if self.races == 1 else "second")
            return future

    (result,) = search(Moved(table([30, 10, 10.5])))
    assert (result.config, result.latency_us, result.intervals["latency_us"]) == ({"B": 2}, 20, (20, 20))


def test_the_default_wins_a_tie():
    (result,) = search(Rigged(table([10.3, 10]), true_us=[10.01, 10], noise=0.02))
    assert result.config == {"B": 0}
    assert result.latency_us == result.default_us


def test_the_next_fastest_wins_when_the_full_gate_refuses():
    (result,) = search(Rigged(table([100, 10, 10.1, 50, 60]), refused=(1, 2)))
    assert result.config == {"B": 3}
    assert sorted((r.config["B"], r.status) for r in result.rejected) == [(1, "wrong"), (2, "wrong")]


def test_a_crash_in_the_race_is_a_rejection():
    (result,) = search(Rigged(table([100, 10, 50]), crashing=(0, 1)))
    assert (result.config, result.default_us, len(result.rejected)) == ({"B": 2}, None, 2)


def test_no_winner_when_all_are_refused():
    (result,) = search(Rigged(table([100, 10, 50]), refused=(0, 1, 2)))
    assert (result.status, result.config, len(result.rejected)) == ("failed", None, 3)


def test_stored_trials_count_toward_the_budget_unless_doubtful():
    trials = table(range(10, 40))
    doubtful = replace(trials[5], measurement=replace(trials[5].measurement, doubtful=True))
    gone = Trial(TASK, {"B": 99}, Measurement("ok", latency_us=1.0))
    (result,) = search(Rigged(trials), Budget(trials=7), stored=[*trials[:3], doubtful, gone])
    assert (result.trials, result.reused, result.config) == (7, 3, {"B": 0})


def test_an_unmeasurable_shape_does_not_stop_the_rest():
    class TooSmall(Rigged):
        def trial(self, task, config):
            future = super().trial(task, config)
            future._exception = Unmeasurable("too large") if task == OTHER else None
            return future

    results = search(TooSmall(table([3, 2, 1]) + table([3, 2, 1], OTHER)))
    assert [(r.status, r.reason) for r in results] == [("ok", None), ("failed", "too large")]


def test_with_no_budget_a_kernel_that_is_always_wrong_is_given_up():
    wrong = [replace(trial, measurement=Measurement("wrong", "no")) for trial in table(range(1000))]
    (result,) = search(Rigged(wrong), Budget())
    assert result.status == "failed"
    assert 200 <= result.trials < 210


def test_the_favourites_checks_are_anticipated_once_a_task_is_settling():
    bench, anticipated = Rigged(table([30, 12, 11, 50, 10])), []
    bench.anticipate = lambda task, config: anticipated.append(config["B"])
    studies = Studies(bench.problems, "random")
    made = Search(bench, bench.problems, studies, Budget(), Listener())
    studies.scheduler.settling = lambda task: len(made.trials()) == 5
    made.run()
    assert anticipated == [4, 2]


class Hasty(ExhaustiveScheduler):
    """Closes TASK after its default."""

    def settled(self, task):
        return task == TASK

    def schedule(self, quota, capacity):
        return super().schedule({task: left for task, left in quota.items() if task == OTHER}, capacity)


class HastySampler(ExhaustiveSampler):
    def _make_scheduler(self, problems):
        return Hasty(problems, self._rng)


def hasty_search(kind):
    bench, heard = kind(table([30, 20, 10]) + table([30, 20, 10], OTHER)), []
    problems, listener = [replace(problem, default={"B": 0}) for problem in bench.problems], Listener()
    listener.result = lambda result: heard.append((result.task, result.config["B"]))
    return Search(bench, problems, Studies(problems, HastySampler(0)), Budget(), listener).run(), heard


def test_a_task_that_closed_early_meets_the_later_winners():
    results, heard = hasty_search(Rigged)
    assert [(result.config, result.trials) for result in results] == [({"B": 2}, 2), ({"B": 2}, 3)]
    assert heard == [(TASK, 0), (OTHER, 2), (TASK, 2)]


def test_a_result_is_recorded_again_if_the_later_winners_only_add_trials():
    bench, heard = Rigged(table([5, 20, 10]) + table([30, 20, 10], OTHER)), []
    problems, listener = [replace(problem, default={"B": 0}) for problem in bench.problems], Listener()
    listener.result = heard.append
    results = Search(bench, problems, Studies(problems, HastySampler(0)), Budget(), listener).run()
    assert [result.trials for result in heard if result.task == TASK] == [1, 2] and heard[-1] == results[0]


def test_the_winner_the_default_and_the_closest_rivals_are_recorded():
    (result,) = search(Rigged(table([100, 10, 10.5, 70, 60, 10.2]), true_us=[100, 10, 10.1, 70, 60, 9], refused=(5,)))
    found = [(each.role, each.config["B"], each.latency_us) for each in result.contenders]
    assert found == [("winner", 1, 10), ("default", 0, 100), ("rival", 2, 10.1), ("rival", 4, 60)]


def test_a_winner_stands_if_its_task_can_no_longer_be_measured():
    class Full(Rigged):
        def trial(self, task, config):
            future = super().trial(task, config)
            future._exception = Unmeasurable("too large") if task == TASK and config["B"] else None
            return future

    assert [result.config for result in hasty_search(Full)[0]] == [{"B": 0}, {"B": 2}]


def test_a_rejected_config_leaves_the_curve():
    (result,) = search(Rigged(table([100, 10, 10.1, 50, 60]), refused=(1, 2)))
    latencies = [us for _, us in result.curve]
    assert (latencies[0], latencies[-1]) == (100, 50) and latencies == sorted(latencies, reverse=True)
    assert search(Rigged(table([100, 10]), refused=(0, 1)))[0].curve == []


@pytest.fixture
def clock(monkeypatch):
    """Each reading is a second later."""
    monkeypatch.setattr("tuner.search.loop.time", SimpleNamespace(monotonic=count().__next__))


@pytest.mark.parametrize("method", ["trial", "race", "check"])
@pytest.mark.parametrize("mistake", [False, True])
def test_under_a_deadline_a_checked_winner_outlives_a_late_unmeasurable_call(clock, method, mistake):
    bench, checked, raised, heard = Rigged(table(range(900, 10, -1))), [], [], []
    measured = Rigged(table(range(900, 10, -1)))

    def call(name, task, config, *rest):
        future = getattr(measured, name)(task, config, *rest)
        if checked and name == method:
            raised.append(name)
            future._exception = Unmeasurable("out of memory", mistake)
        elif name == "check":
            checked.append(config)
        elif checked and name == "trial":  # faster, so that there are new finalists
            future._result = Measurement("ok", latency_us=1.0)
        return future

    for name in "trial", "race", "check":
        setattr(bench, name, partial(call, name))
    listener = Listener()
    listener.result = heard.append
    studies = Studies(bench.problems, "random", 1)
    (result,) = Search(bench, bench.problems, studies, Budget(deadline=200), listener).run()
    assert raised and (result.status, result.config) == ("ok", checked[0]) and heard == [result]
    assert all(trial.state.is_finished() for trial in studies.by_task[TASK].trials)


@pytest.mark.parametrize(("later_us", "wins"), [(50.0, True), (95.0, False)])
def test_a_deadline_cuts_short_only_finals_with_little_to_gain(monkeypatch, later_us, wins):
    seconds, late_races = count(), []

    def monotonic():
        if (now := next(seconds)) > 210 and late_races:
            late_races.pop()()
        return now

    monkeypatch.setattr("tuner.search.loop.time", SimpleNamespace(monotonic=monotonic))

    class SlowSecondFinals(Rigged):
        checked = False

        def trial(self, task, config):
            future = super().trial(task, config)
            self.true_us[config["B"]] = later_us if self.checked else 100.0
            future._result = Measurement("ok", latency_us=self.true_us[config["B"]])
            return future

        def race(self, *args):
            future = super().race(*args)
            if not self.checked:
                return future
            late_races.append(partial((late := Future()).set_result, future.result()))
            return late

        def check(self, task, config):
            self.checked = True
            return super().check(task, config)

    (result,) = search(SlowSecondFinals(table([100] * 900), true_us=[100] * 900), Budget(deadline=200))
    assert result.latency_us == (later_us if wins else 100)


@pytest.mark.parametrize(("at", "winners"), [(5, 0), (150, 1)])
def test_ctrl_c_before_the_deadline_keeps_a_winner_that_has_passed_the_full_gate(monkeypatch, at, winners):
    clock, results, checked = SimpleNamespace(now=0), [], []
    monkeypatch.setattr("tuner.search.loop.time", SimpleNamespace(monotonic=lambda: clock.now))

    class Interrupting(Listener):
        result = results.append

        def tick(self, states):
            clock.now += 1
            if clock.now == at:
                raise KeyboardInterrupt

    bench = Rigged(table(range(2000, 100, -1)))
    check, bench.check = bench.check, lambda task, config: checked.append(config) or check(task, config)
    with pytest.raises(KeyboardInterrupt):
        Search(bench, bench.problems, Studies(bench.problems, "random"), Budget(deadline=200), Interrupting()).run()
    assert len(results) == winners
    assert [result.config for result in results] == checked


def test_a_deadline_that_has_passed_still_gives_a_winner():
    (result,) = search(Rigged(table(range(10, 900))), Budget(deadline=time.monotonic() - 1))
    assert result.status == "ok"
    assert result.trials < 20


def test_a_late_task_makes_its_least_trials_and_has_one_full_gate():
    bench, checked = Rigged(table(range(40, 0, -1))), []
    check, bench.check = bench.check, lambda task, config: checked.append(config) or check(task, config)
    (result,) = search(bench, Budget(deadline=time.monotonic() - 1, least_trials=12))
    assert (result.trials, checked) == (12, [result.config])


@pytest.mark.parametrize(("role", "awaits", "winner"), [("first", True, 3), ("first", False, 0), ("in_use", False, 3)])
def test_a_late_task_can_wait_for_a_given_config_that_is_slow_to_compile(role, awaits, winner):
    class SlowToCompile(Rigged):
        def trial(self, task, config):
            done = super().trial(task, config)
            if config["B"] != 3 or hasattr(self, "compiling"):
                return done
            self.compiling = Future()
            Timer(0.3, lambda: self.compiling.cancelled() or self.compiling.set_result(done.result())).start()
            return self.compiling

    bench = SlowToCompile(table([20, 30, 30, 10]))
    problems = [replace(bench.problems[0], default={"B": 0}, **{role: [{"B": 3}]})]
    budget = Budget(deadline=time.monotonic() - 1, least_trials=1, tries_all_first=awaits)
    (result,) = Search(bench, problems, Studies(problems, "random"), budget, Listener()).run()
    assert result.config == {"B": winner}


def test_the_configs_of_an_autotuner_that_did_not_run_are_tried_beyond_the_quota():
    bench = Rigged(table([20, 30, 30, 10, 5]))
    problems = [replace(bench.problems[0], default={"B": 0}, first=[{"B": 1}, {"B": 2}, {"B": 3}])]
    (result,) = Search(bench, problems, Studies(problems, "random"), Budget(2, tries_all_first=True), Listener()).run()
    assert (result.config, result.trials) == ({"B": 3}, 4)


@pytest.mark.parametrize(("rival_us", "winner"), [(8, 3), (9.95, 2)])
def test_the_fastest_config_of_an_autotuner_that_did_not_run_is_the_default_and_wins_ties(rival_us, winner):
    bench = Rigged(table([40, 30, 10, rival_us]), noise=0.01)
    problems = [replace(bench.problems[0], default={"B": 0}, first=[{"B": 1}, {"B": 2}])]
    budget = Budget(exhaustive=True, tries_all_first=True)
    (result,) = Search(bench, problems, Studies(problems, "random"), budget, Listener()).run()
    assert (result.config, result.default_us) == ({"B": winner}, pytest.approx(10, rel=0.02))
    assert [each.config for each in result.contenders if each.role == "default"] == [{"B": 2}] * (winner != 2)


@pytest.mark.parametrize(("wrong", "statuses"), [([2, 3], ["failed"] * 2), ([3], ["ok"] * 2)])
def test_a_kernel_has_no_winner_if_one_of_its_authors_values_always_disagrees_with_any_default(wrong, statuses):
    configs = [{"B": block, "W": warps} for block in (0, 1) for warps in (0, 1)]
    verdicts = [Measurement("wrong", "why") if at in wrong else Measurement("ok", latency_us=9) for at in range(4)]
    trials = [Trial(TASK, config, Measurement("ok", latency_us=9)) for config in configs]
    bench, reported = ReplayBench([*trials, *map(partial(Trial, OTHER), configs, verdicts)]), []
    problems = [replace(problem, default=configs[0], first=configs, in_use=()) for problem in bench.problems]
    budget, listener = Budget(1, tries_all_first=True, needs_agreement=True), Listener()
    listener.result = reported.append
    results = Search(bench, problems, Studies(problems, "random"), budget, listener).run()
    assert ([result.status for result in results], len(reported)) == (statuses, statuses.count("ok"))


@pytest.mark.parametrize("latencies", [[10, 20], [20, 10]])
def test_a_default_that_is_not_gated_spares_no_other_config_the_gate(latencies):
    (result,) = search(Rigged(table(latencies), refused=[0, 1]), Budget(exhaustive=True, gates_default=False))
    assert (result.status, result.config) == ("ok", {"B": 0})


@pytest.mark.parametrize(("timing", "samples"), [("cold", 24), ("sustained", 12), ("sustained", 24)])
def test_the_interval_covers_the_true_average(timing, samples):
    draws = np.random.default_rng(0).standard_normal((1000, samples))
    assert 0.94 < np.mean([low <= 0 <= high for low, high in (interval(own, timing) for own in draws)]) < 0.995


@pytest.mark.parametrize(
    ("fails", "phrase"),
    [
        (lambda a, b: a == 1, "all have A=1, and no passing config does"),
        (lambda a, b: a == 1 and b == 2, "all have A=1 and B=2, and no passing config does"),
        (lambda a, b: b > 0, "all have B=1 or B=2, and no passing config does"),
        (lambda a, b: a == b, None),
    ],
)
def test_what_failing_configs_share(fails, phrase):
    grid = [{"A": a, "B": b} for a in range(3) for b in range(3)]
    failing = [config for config in grid if fails(*config.values())]
    assert shared_values(failing, [config for config in grid if config not in failing]) == phrase
