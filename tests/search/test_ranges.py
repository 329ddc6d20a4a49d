"""The search of ranges, on a bench whose times follow a formula with waves in it."""

import math
import time
from concurrent.futures import Future
from dataclasses import replace
from statistics import geometric_mean

import numpy as np
import pytest

from tuner.bench.interface import Bench, Capacity, Problem, Race, RangeProblem, Unmeasurable
from tuner.core.choice import Chooser, held_out_loss
from tuner.core.domain import RuleDomain
from tuner.core.gpu import Gpu
from tuner.core.measurement import Measurement, Trial
from tuner.core.ranges import draw_shapes, ranges_in
from tuner.core.shape_rules import ShapeRules
from tuner.core.space import Space, facts_of
from tuner.core.task import Task
from tuner.export.range_limit import RangeLimit
from tuner.formats.config_file import RangeEntry
from tuner.search.loop import Budget, Listener, Search
from tuner.search.ranges.sweep import search_ranges
from tuner.search.ranges.table import TimingTable
from tuner.search.ranges.tree import _limit, cover, fit_choice
from tuner.search.studies import Studies
from tuner.search.task_state import TaskState

FACTS = facts_of({}, "float16", Gpu("card", 90, sms=12, shared_bytes=512))
SPACE = Space.parse(
    {"BLOCK": [16, 48, 64, 128], "WIDE": [False, True]},
    ["not WIDE or M % 16 == 0", "BLOCK <= max(16, M)"],
    {"fill": "M * N / (BLOCK * sms * cdiv(cdiv(M, BLOCK) * N, sms))"},
)


def latency(shape, config):
    waves = math.ceil(math.ceil(shape["M"] / config["BLOCK"]) * shape["N"] / 12)
    return 20 + waves * (config["BLOCK"] + 12) * (0.8 if config["WIDE"] else 1)


class Formula(Bench):
    timing, rounds = "cold", 2

    def __init__(self, is_wrong=lambda shape, config: False, is_flaky=lambda config: False):
        self.is_wrong, self.is_flaky, self.tried, self.checked = is_wrong, is_flaky, [], []

    def capacity(self):
        return Capacity(8, 8)

    def trial(self, task, config):
        self.tried.append((task.shape, config))
        if self.is_wrong(task.shape, config):
            return done(Measurement("wrong", "it differs"))
        return done(Measurement("ok", latency_us=latency(task.shape, config)))

    def race(self, task, configs, rounds, baseline):
        return done(Race([[latency(task.shape, config)] * rounds for config in configs], baseline=[100.0] * baseline))

    def check(self, task, config):
        self.checked.append(config)
        return done(Measurement("flaky", "a race") if self.is_flaky(config) else Measurement("ok"))


def done(result):
    future = Future()
    future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
    return future


def task_at(shape):
    return Task("kernel", "card", "float16", shape)


def search(bench, *shapes, weights=(None, None), stored=(), max_configs=None, deadline=None, listener=None):
    ranges, problems = [], []
    for shape, weight in zip(shapes, weights, strict=False):
        drawn, draws = map(list, zip(*draw_shapes(shape, 1024), strict=True))
        ranges.append(RangeProblem(task_at(shape), SPACE, FACTS, drawn, draws, {}, weight))
        for each in [*drawn[:: len(drawn) // 7], drawn[-1]]:
            problems.append(Problem(task_at(each), RuleDomain(SPACE, FACTS | each)))
    first = Search(bench, problems, Studies(problems, "exhaustive"), Budget(exhaustive=True), Listener())
    first.run()
    return search_ranges(bench, ranges, first.states(), stored, [], deadline, max_configs, 0, listener or Listener())


def choices(result, shapes):
    chooser = Chooser(result.shape, result.choice, ShapeRules(SPACE, FACTS, shapes[0]))
    return [(shape, chooser.choose(shape)) for shape in shapes]


def every_size(result):
    return choices(result, [result.shape | {"M": size} for size in ranges_in(result.shape)["M"]])


def loss(pairs):
    configs = [{"BLOCK": block, "WIDE": wide} for block in SPACE.values["BLOCK"] for wide in (False, True)]
    rules = ShapeRules(SPACE, FACTS, pairs[0][0])
    assert all(config and rules.broken(config, shape) is None for shape, config in pairs)
    best = [min(latency(shape, c) for c in configs if rules.broken(c, shape) is None) for shape, _ in pairs]
    return geometric_mean(latency(*pair) / least for pair, least in zip(pairs, best, strict=True)) - 1


@pytest.fixture(scope="module")
def found():
    bench = Formula()
    return bench, *search(bench, {"M": "1..2000", "N": 3}, {"M": "1..2000", "N": 5})


def test_every_size_gets_a_config_that_is_nearly_the_fastest(found):
    for result in found[1]:
        assert loss(every_size(result)) < 0.01
        reported = held_out_loss(result.samples)
        assert reported["held_out"] == 24 and result.loss < 0.02 and reported["speedup_baseline"]


def test_each_config_is_gated_at_its_ends_and_at_every_alignment(found):
    bench, (result, _), _ = found
    for config in result.choice.configs:
        sizes = {shape["M"] for shape, tried in bench.tried if tried == config and shape["N"] == 3}
        alignments = {16, 32} if config["WIDE"] else {1, 2, 4, 8, 16, 32}
        assert {math.gcd(size, 32) for size in sizes} == alignments
        assert config["WIDE"] or {size % 16 for size in sizes} == {*range(16)}
        assert max(sizes) == 2000 and min(sizes) <= config["BLOCK"] + 16 and config in bench.checked


def test_an_export_keeps_the_timings_of_shapes_that_it_would_not_have_drawn(found):
    result = found[1][0]
    drawn, draws = map(list, zip(*draw_shapes(result.shape, 64, seed=5), strict=True))
    limit = RangeLimit([RangeProblem(result.task, SPACE, FACTS, drawn, draws, {})], [result])
    (entry,) = limit.refitted([RangeEntry(result.dtype, result.shape, result.choice, {})], result.choice.configs)
    assert entry.notes["held_out"] == 24


def test_stored_trials_are_not_made_again(found):
    again = Formula()
    results, trials = search(again, *(result.shape for result in found[1]), stored=found[2])
    assert [result.choice for result in results] == [result.choice for result in found[1]]
    assert sum(result.reused for result in results) == len(trials) > len(again.tried)


def test_two_dimensions_are_served_at_shapes_that_were_never_drawn():
    (result,), _ = search(Formula(), {"M": "1..2000", "N": "1..16"})
    assert loss(choices(result, [shape for shape, _ in draw_shapes(result.shape, 300, seed=7)])) < 0.02


def test_a_range_whose_time_is_already_up_is_still_sampled():
    shape, bench = {"M": "1..2000", "N": "1..16"}, Formula()
    (result,), _ = search(bench, shape, deadline=time.monotonic())
    assert sum(not sample.held_out for sample in result.samples) > 40
    assert loss(choices(result, [shape for shape, _ in draw_shapes(result.shape, 300, seed=7)])) < 0.008


def test_a_config_that_is_wrong_at_one_alignment_or_flaky_serves_no_size():
    bench = Formula(lambda s, c: c["BLOCK"] == 128 and s["M"] % 16 == 8, lambda config: config["BLOCK"] == 48)
    (result,), _ = search(bench, {"M": "1..2000", "N": 3})
    chosen = {(config["BLOCK"], config["WIDE"]) for _, config in every_size(result)}
    assert (128, True) in chosen and chosen.isdisjoint({(128, False), (48, False), (48, True)})
    assert any(each.status == "wrong" and "at M=" in each.reason for each in result.rejected)


def test_a_config_that_an_earlier_search_found_wrong_at_any_size_serves_none():
    shape = {"M": "1..2000", "N": 3}
    odd = max({*range(1, 2000, 2)} - {each["M"] for each, _ in draw_shapes(shape, 1024)})
    narrow, wide = ({"BLOCK": 128, "WIDE": wide} for wide in (False, True))
    # The rules forbid the wide one at that size, and the other failures say nothing of this range's results.
    failures = [(odd, 3, narrow, "wrong"), (odd, 3, wide, "wrong"), (1024, 4, wide, "wrong"), (2016, 3, wide, "wrong")]
    stored = [Trial(task_at({"M": m, "N": n}), config, Measurement(status, "why")) for m, n, config, status in failures]
    (result,), _ = search(Formula(), shape, stored=stored)
    assert narrow not in result.choice.configs and wide in result.choice.configs
    assert [(each.config, each.reason) for each in result.rejected] == [(narrow, f"at M={odd},N=3: why")]


@pytest.mark.parametrize("wrong", [None, 32])
def test_a_range_that_fails_for_too_few_configs_is_recorded_only_if_it_found_one_wrong(monkeypatch, wrong):
    listener, recorded = Listener(), []
    listener.result = recorded.append
    rules = ["BLOCK <= max(16, M)", "BLOCK > 16 or M < 100"]
    monkeypatch.setitem(globals(), "SPACE", Space.parse({"BLOCK": [16, 32, 64], "WIDE": [False]}, rules))
    bench = Formula(lambda shape, config: config["BLOCK"] == wrong and shape["M"] % 2)
    (result,), _ = search(bench, {"M": "1..2000", "N": 3}, max_configs=1, listener=listener)
    assert "--max-configs 1 is too few" in result.reason and recorded == [result] * bool(wrong)


def test_a_range_fails_if_every_config_is_wrong_somewhere():
    (result,), _ = search(Formula(lambda shape, config: shape["M"] % 4 == 2), {"M": "1..2000", "N": 3})
    assert result.status == "failed" and result.choice is None and "failed somewhere in the range" in result.reason


def test_sizes_that_cannot_be_measured_are_passed_over():
    class Picky(Formula):
        def trial(self, task, config):
            return done(Unmeasurable("too large")) if task.shape["M"] % 5 == 3 else super().trial(task, config)

    (result,), _ = search(Picky(), {"M": "1..2000", "N": 3})
    assert loss(every_size(result)) < 0.015


def test_the_heavier_range_decides_the_few_configs():
    shapes = {"M": "1..100", "N": 3}, {"M": "1000..2000", "N": 5}
    for weights, block in ((1000, 1), 48), ((1, 1000), 128):
        results, _ = search(Formula(), *shapes, weights=weights, max_configs=2)
        configs = {(config["BLOCK"], config["WIDE"]) for result in results for config in result.choice.configs}
        assert len(configs) == 2 and (16, False) in configs
        assert (max(configs)[0] <= 48) == (block == 48)


def test_a_shape_whose_search_was_cut_short_takes_a_faster_config_from_the_range():
    shape, slow, bench = {"M": "1..2000", "N": 3}, {"BLOCK": 16, "WIDE": False}, Formula()
    drawn, draws = map(list, zip(*draw_shapes(shape, 256), strict=True))
    problems = [Problem(task_at(drawn[-1]), RuleDomain(SPACE, FACTS | drawn[-1]), slow)]
    studies, ranges = Studies(problems, "random"), [RangeProblem(task_at(shape), SPACE, FACTS, drawn, draws, {})]
    first = Search(bench, problems, studies, Budget(deadline=1e-9), Listener())
    (result,) = first.run(lambda: search_ranges(bench, ranges, first.states(), [], [], None, None, 0, Listener())[1])
    assert result.config["WIDE"] and result.latency_us < result.default_us == latency(drawn[-1], slow)
    assert studies.by_task[result.task].best_params == result.config


def test_a_cover_serves_every_row_before_it_saves_time():
    regrets = np.array([[0, np.inf, 0.5], [np.inf, 0, 0.5], [0, np.inf, 0.5]])
    assert cover(regrets, np.full(3, 1 / 3), 1) == [2]
    assert sorted(cover(regrets, np.full(3, 1 / 3), 2)) == [0, 1]


@pytest.mark.parametrize(
    ("low", "high", "limit"), [(120, 131, 128), (128, 129, 128), (129, 140, 136), (0, 9, 0), (1, 2, 1)]
)
def test_a_split_between_sizes_falls_where_a_tile_ends(low, high, limit):
    assert _limit(np.array([low, high], float), low, high) == limit


@pytest.mark.parametrize("source", ["earlier", "in_use", None])
def test_configs_that_were_fastest_earlier_or_are_in_use_are_candidates(source):
    """The range's one searched shape has met only the smallest block, and no time is left to explore."""
    shape, best = {"M": "128..2000", "N": 3}, {"BLOCK": 128, "WIDE": False}
    offered, drawn = [best, {"BLOCK": 7, "WIDE": False}], [each for each, _ in draw_shapes(shape, 256)]
    other = Task("kernel", "another card", "bfloat16", {"M": 1, "N": 1})
    earlier = [Trial(replace(other, dtype=str(c)), c, Measurement("ok", latency_us=1.0)) for c in offered]
    problem = RangeProblem(
        task_at(shape), SPACE, FACTS, drawn, [1] * len(drawn), {}, None, offered * (source == "in_use")
    )
    state = TaskState(Problem(task_at(drawn[0]), RuleDomain(SPACE, FACTS | drawn[0]), {"BLOCK": 16, "WIDE": False}))
    state.add(state.problem.default, Measurement("ok", latency_us=76.0))
    given = earlier * (source == "earlier")
    search_ranges(bench := Formula(), [problem], [state], [], given, time.monotonic(), None, 0, Listener())
    assert {config["BLOCK"] for _, config in bench.tried} == ({16, 128} if source else {16})


def test_a_shape_that_is_slower_than_its_neighbours_is_explored_though_there_is_no_baseline():
    shapes = [{"M": size, "N": 3} for size in range(100, 2000, 50)]
    table = TimingTable(
        [RangeProblem(task_at({"M": "100..1950:50", "N": 3}), SPACE, FACTS, shapes, [1] * 38, {}, None)]
    )
    table.timings = {row: {0: (5 + shape["M"] / 10) * (1.3 if row == 20 else 1)} for row, shape in enumerate(shapes)}
    assert table.slowest_first({})[0] == 20
    assert table.slowest_first({3: 100.0, 5: 1.0})[:3] == [5, 20, 3]


def test_a_size_between_the_fitted_ones_falls_back_to_a_good_config():
    """Only multiples of 16 are fitted. Elsewhere the rules forbid the fastest config."""
    shape, shapes = {"M": "128..2000", "N": 3}, [{"M": size, "N": 3} for size in range(128, 2000, 16)]
    table = TimingTable([RangeProblem(task_at(shape), SPACE, FACTS, shapes, [1] * len(shapes), {}, None)])
    configs = [{"BLOCK": 16, "WIDE": False}, {"BLOCK": 64, "WIDE": False}, {"BLOCK": 128, "WIDE": True}]
    columns = [*map(table.add, configs)]
    choice = fit_choice(table, 0, np.where(table.allowed, [0.9, 0.1, 0.0], np.inf), columns)
    chooser = Chooser(shape, choice, ShapeRules(SPACE, FACTS, shapes[0]))
    assert [chooser.choose({"M": size, "N": 3})["BLOCK"] for size in (1024, 1025)] == [128, 64]
