"""The search of ranges, once a few of their shapes have been searched in full.

The fastest configs of those shapes are timed at many others, where the model is least sure which is best. Where they
do worst, the sampler looks for better ones, in several rounds. A few are kept and gated across each range, and the
choice among them is tested at shapes that it was not fitted to.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat, takewhile, zip_longest

import numpy as np
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

from tuner.bench.interface import Bench, Problem, RangeProblem
from tuner.core.domain import RuleDomain
from tuner.core.measurement import NOT_RUN, Trial
from tuner.core.ranges import is_range
from tuner.core.result import Result
from tuner.core.task import Config, Key, Task, key_of, text_of
from tuner.search.loop import Budget, Listener, Search
from tuner.search.ranges.measuring import RIVALS, Measurements
from tuner.search.ranges.model import RegretModel
from tuner.search.ranges.table import Floats, Indices, TimingTable, families
from tuner.search.ranges.tree import cover, fit_choice, samples_of
from tuner.search.studies import Studies
from tuner.search.task_state import DOUBTFUL_SHARE, TaskState

MAX_CONFIGS = 48  # of one family of ranges, unless the user says otherwise
_LEAST_CANDIDATES, _MAX_CANDIDATES = 16, 56
_NEAR = 1.06  # beyond the least number, a candidate must have come this close to a searched shape's fastest
_MAX_ADDED, _ADDED_AT_ONCE = 64, 8  # further candidates from the space, for shapes that no other serves
_MAX_SUGGESTED = 64
_ROUNDS_END, _LAST_SAMPLES = 0.56, 0.66  # shares of a time budget
# Shapes in one round, and the trials of each. Many short searches find a little more than a few long ones: simulated on
# matmul's three dimensions, the choice reaches 0.969 of the best with 18 trials, and 0.965 with 48 in the same time.
_MAX_EXPLORED, _EXPLORING_TRIALS = 24, 18
_MAX_SAMPLES = 600  # of one range
_SCORED = 1536  # rows among which each batch is drawn
_OVERHEAD_US = 300.0  # the latency at which half of a sample's time on the card grows with the shape
_LEAST_HELD_OUT = 4  # of each range, even when the time is up


@dataclass(frozen=True)
class _Effort:
    """Counts of shapes are for each range and each of its ranged dimensions."""

    rounds: int  # with no time budget
    explored: int  # in each round, of four times as many that are sampled
    samples: int  # after the exploration with no time budget, and at least in all with one
    batch: int  # between two fits
    held_out: int
    configs: int  # timed at each sampled shape


_ON_CARD, _ON_INTERPRETER = _Effort(4, 4, 20, 12, 24, 6), _Effort(0, 0, 6, 6, 4, 3)


def search_ranges(
    bench: Bench,
    problems: Sequence[RangeProblem],
    searched: Sequence[TaskState],
    stored: Iterable[Trial],
    earlier: Iterable[Trial],
    deadline: float | None,
    max_configs: int | None,
    seed: int,
    listener: Listener,
) -> tuple[list[Result], list[Trial]]:
    """A result for each range, and the trials behind them. `stored` trials stand in for new ones.

    The configs in use are candidates too. So are those that one family of ranges has kept, for the next, and those that
    were most often fastest among the `earlier` trials, of any shape, dtype or card.
    """
    suggested = _often_fastest(earlier)
    known = {(trial.task, key_of(trial.config)): trial for trial in stored if bench.trusts(trial)}
    groups, results, trials = families(problems), list[Result](), list[Trial]()
    for number, family in enumerate(groups):
        share, now = len(family) / sum(map(len, groups[number:])), time.monotonic()
        search = _RangeSearch(bench, family, searched, known, np.random.default_rng(seed % 2**32), listener)
        with threadpool_limits(1, "blas"):  # the compilers and the measuring process need the cores
            results += search.run(None if deadline is None else now + share * (deadline - now), max_configs, suggested)
        kept = [config for result in results[-len(family) :] if result.choice for config in result.choice.configs]
        suggested = kept + suggested
        trials += search.trials()
    return results, trials


def _often_fastest(trials: Iterable[Trial]) -> list[Config]:
    passed = sorted((t for t in trials if t.measurement.ok), key=lambda t: -(t.measurement.latency_us or 0.0))
    fastest = {trial.task: trial.config for trial in passed}
    by_key = {key_of(config): config for config in fastest.values()}
    return [by_key[key] for key, _ in Counter(map(key_of, fastest.values())).most_common()]


class _RangeSearch:
    def __init__(
        self,
        bench: Bench,
        problems: Sequence[RangeProblem],
        searched: Sequence[TaskState],
        stored: Mapping[tuple[Task, Key], Trial],
        rng: np.random.Generator,
        listener: Listener,
    ) -> None:
        self._bench, self._states, self._rng, self._listener = bench, searched, rng, listener
        self._table = table = TimingTable(problems)
        self._owners = range(len(problems))
        self._effort = _ON_INTERPRETER if bench.timing == "interpreter" else _ON_CARD
        self._scales = [len(table.ranged_sizes(table.rows_of(owner)[0])) for owner in self._owners]
        by_task = {state.problem.task: state for state in searched}
        self._searched = {
            row: by_task[task] for row in range(len(table.shapes)) if (task := table.task(row)) in by_task
        }
        self._explored: dict[int, TaskState] = {}
        self._measured = Measurements(bench, table, stored, listener, searched)
        self._measured.certified = {key for state in self._searched.values() for key in state.certified}
        self._added = 0  # candidates from the space
        self._sampled = 0  # rows

    def trials(self) -> list[Trial]:
        return list(self._measured.trials.values())

    def run(self, deadline: float | None, max_configs: int | None, suggested: Sequence[Config]) -> list[Result]:
        table, effort, now = self._table, self._effort, time.monotonic()

        def stop(share: float) -> float | None:
            return None if deadline is None else now + share * (deadline - now)

        self._take_searched()
        offered = [*(config for problem in table.problems for config in problem.in_use), *suggested]
        listed = (c for c in offered if any(s.problem.domain.encode(c) is not None for s in self._searched.values()))
        for config in islice({key_of(config): config for config in listed}.values(), _MAX_SUGGESTED):
            self._add(config)
        held_out = self._hold_out()
        self._listener.note(f"Timing {len(table.configs)} configs across {self._title()}")
        end = stop(_ROUNDS_END)
        for _ in repeat(None) if end and effort.rounds else range(effort.rounds):
            timed = len(table.timings)
            self._sample(4 * effort.explored * sum(self._scales), end and (time.monotonic() + end) / 2, baseline=True)
            self._explore(end)
            if len(table.timings) == timed or time.monotonic() >= (end or math.inf):
                break
        count = _MAX_SAMPLES * len(self._owners) if deadline else effort.samples * sum(self._scales)
        self._sample(count, stop(_LAST_SAMPLES))
        self._sample(effort.samples * sum(self._scales) - self._sampled, None)  # even when the time is up
        columns = self._keep(held_out, deadline, max_configs or MAX_CONFIGS)
        regrets = self._regrets()  # the gate has added timings
        results = [self._result(owner, regrets, columns, max_configs) for owner in self._owners]
        for owner, result in enumerate(results):
            # Recording that failure withdraws an earlier choice, which only a wrong config gives a reason for.
            too_few = self._needs_more_configs(self._unserved(owner, columns))
            if not too_few or any(each.status not in NOT_RUN for each in result.rejected):
                self._listener.result(result)
        return results

    def _keep(self, held_out: Sequence[int], deadline: float | None, limit: int) -> list[int]:
        """Chooses, gates and tests the configs, and starts again whenever that rejects one."""
        table = self._table
        while True:
            self._serve_every_row()
            usable, regrets = table.usable.copy(), self._regrets()
            if not usable.any():
                return []
            columns = cover(regrets, table.weights, limit)
            self._listener.note(f"Gating {len(columns)} configs at the ends and at ragged sizes of {self._title()}")
            self._measured.time(dict.fromkeys(self._searched, columns))  # one may beat such a shape's own winner
            self._measured.gate(columns, regrets)
            if (table.usable == usable).all():
                self._test(held_out, columns, regrets, deadline)
            if (table.usable == usable).all():
                return columns

    def _regrets(self) -> Floats:
        usable = self._table.usable
        return (
            RegretModel(self._table).predict(np.arange(len(usable)))[0]
            if usable.any()
            else np.full(usable.shape, np.inf)
        )

    def _take_searched(self) -> None:
        """Takes the candidates, and their verdicts so far, from the shapes that were searched in full."""
        states = self._searched.values()
        self._table.best_us = {row: state.best_us for row, state in self._searched.items()}
        failed = {key for state in states for key, trial in state.trials.items() if not trial.measurement.ok}
        offers = [[trial for trial in state.ranked() if key_of(trial.config) not in failed] for state in states]
        alike = (s for s in self._states if self._table.is_like(s.problem.task))
        ranked = {key_of(state.winner): state.winner for state in [*states, *alike] if state.winner}
        for place in zip_longest(*offers):
            for state, trial in zip(states, place, strict=True):
                reach = _NEAR * state.best_us if len(ranked) >= _LEAST_CANDIDATES else math.inf
                if trial and (trial.measurement.latency_us or 0.0) <= reach:
                    ranked.setdefault(key_of(trial.config), trial.config)
        defaults = [state.problem.default for state in states if state.problem.default]
        for config in [*islice(ranked.values(), _MAX_CANDIDATES), *defaults]:
            self._add(config)

    def _add(self, config: Config) -> None:
        table, column = self._table, self._table.add(config)
        self._measured.recall(column)
        for row, state in (self._searched | self._explored).items():
            if (trial := state.trials.get(key_of(config))) and column not in table.timings.get(row, ()):
                self._measured.take(row, column, trial.measurement)

    def _explore(self, stop: float | None) -> None:
        """Searches the whole space at the rows where the candidates look slowest."""
        table = self._table
        done = self._searched | self._explored
        rows = [row for row in table.slowest_first(self._measured.baselines) if row not in done]
        if not (rows := rows[: min(self._effort.explored * sum(self._scales), _MAX_EXPLORED)]):
            return
        if not self._explored:
            self._listener.note(f"Looking for faster configs where those are slowest in {self._title()}")
        tasks = {table.task(row): row for row in rows}
        problems = [Problem(task, RuleDomain(table.space, {**table.facts, **task.shape})) for task in tasks]
        studies = Studies(problems, seed=int(self._rng.integers(2**32)))
        search = Search(self._bench, problems, studies, Budget(_EXPLORING_TRIALS, stop), self._listener)
        known = [*(trial for state in self._states for trial in state.trials.values()), *self._measured.trials.values()]
        known += [trial for trial in self._measured.stored.values() if trial.task in tasks]
        search.recall({(trial.task, key_of(trial.config)): trial for trial in known}.values())
        search.explore(self._states)
        explored = {tasks[state.problem.task]: state for state in search.states()}
        self._explored |= explored
        faster = []
        for row, state in explored.items():
            self._measured.trials |= {(row, key): trial for key, trial in state.trials.items()}
            faster += [t.config for t in takewhile(lambda t: table.find(t.config) is None, state.ranked()[:2])]
        for config in [*table.configs, *faster]:
            self._add(config)
        self._measured.time(dict.fromkeys(rows, ()))  # they race again, with the newcomers

    def _serve_every_row(self) -> None:
        """Adds candidates from the space for the rows at which none may run."""
        table = self._table
        unserved = self._rng.permutation(np.flatnonzero(~table.usable.any(1)))[:_MAX_ADDED].tolist()
        for row in unserved:
            if self._added < _MAX_ADDED and not table.usable[row].any() and row not in self._measured.unmeasurable:
                domain = RuleDomain(table.space, {**table.facts, **table.shapes[row]})
                configs = map(domain.decode, domain.candidates(_MAX_ADDED + len(table.configs), self._rng)[0])
                for config in [config for config in configs if table.find(config) is None][:_ADDED_AT_ONCE]:
                    self._add(config)
                    self._added += 1

    def _hold_out(self) -> list[int]:
        """Rows that no fit will see, from each range in turn."""
        table, drawn = self._table, []
        for owner, scale in enumerate(self._scales):
            rows = np.setdiff1d(table.rows_of(owner), list(self._searched))
            drawn.append(self._draw(rows, table.weights[rows], min(scale * self._effort.held_out, len(rows) // 3)))
        table.held_out = {row for rows in drawn for row in rows}
        return [row for turn in zip_longest(*drawn) for row in turn if row is not None]

    def _draw(self, rows: Indices, odds: Floats, count: int) -> list[int]:
        count = min(count, len(rows))
        return self._rng.choice(rows, count, replace=False, p=odds / odds.sum()).tolist() if count else []

    def _sample(self, left: int, stop: float | None, baseline: bool = False) -> None:
        """Times the most promising configs at the rows where a wrong choice is expected to cost the most."""
        table, effort, scale = self._table, self._effort, sum(self._scales)
        while left > 0 and (stop is None or time.monotonic() < stop):
            self._serve_every_row()
            rows = np.setdiff1d(np.flatnonzero(table.usable.sum(1) > 1), [*table.timings, *table.held_out])
            if not len(rows := np.array(self._draw(rows, table.weights[rows], _SCORED), np.intp)):
                return
            mean, deviation = RegretModel(table).predict(rows)
            odds = _expected_loss(mean, deviation) / (_OVERHEAD_US + table.rough_us(rows))
            picks = self._draw(np.arange(len(rows)), odds, min(left, effort.batch * scale))
            hopeful = np.argsort(mean - 1.5 * deviation, axis=1, kind="stable")[:, : effort.configs]
            plan = {int(rows[pick]): hopeful[pick].tolist() for pick in picks}
            self._measured.time(plan, stop, baseline)
            self._sampled += len(plan.keys() & table.timings.keys())
            left -= len(picks)

    def _title(self) -> str:
        problems = self._table.problems
        ranges = {name: value for name, value in problems[0].task.shape.items() if is_range(value)}
        return f"{len(problems)} ranges" if problems[1:] else text_of(ranges)

    def _test(self, rows: Sequence[int], columns: Sequence[int], regrets: Floats, deadline: float | None) -> None:
        """Times the kept configs at the held-out rows, beside the baseline and the best of those left out."""
        plan = {row: list(dict.fromkeys([*columns, *regrets[row].argsort()[:RIVALS].tolist()])) for row in rows}
        least = _LEAST_HELD_OUT * len(self._owners)
        self._measured.time({row: plan[row] for row in rows[:least]}, baseline=True)
        self._measured.time({row: plan[row] for row in rows[least:]}, deadline, baseline=True)

    def _result(self, owner: int, regrets: Floats, columns: Sequence[int], max_configs: int | None) -> Result:
        table, problem = self._table, self._table.problems[owner]
        trials = [trial for (row, _), trial in self._measured.trials.items() if table.owners[row] == owner]
        reused = sum((trial.task, key_of(trial.config)) in self._measured.stored for trial in trials)
        rejected, doubtful = list(self._measured.rejected[owner].values()), sum(t.measurement.doubtful for t in trials)
        result = Result(problem.task, "failed", timing=self._bench.timing, rejected=rejected, weight=problem.weight)
        result = replace(result, trials=len(trials), reused=reused, baseline_name=self._measured.baseline_name)
        if reason := self._failure(owner, columns, max_configs):
            return replace(result, reason=reason)
        choice = fit_choice(table, owner, regrets, columns)
        unwell = f"the card was unwell for {doubtful} of {len(trials)} trials"
        warning = unwell if doubtful > DOUBTFUL_SHARE * len(trials) else None
        samples = samples_of(table, owner, choice, self._measured.baselines)
        return replace(result, status="ok", choice=choice, samples=samples, warning=warning)

    def _failure(self, owner: int, columns: Sequence[int], max_configs: int | None) -> str | None:
        """Why the kept configs do not serve the range. Sizes at which the rules allow no config do not count."""
        table, unserved = self._table, self._unserved(owner, columns)
        if self._needs_more_configs(unserved):
            where = text_of(table.ranged_sizes(unserved[0]))
            return f"--max-configs {max_configs or MAX_CONFIGS} is too few: they leave {where} without a config"
        for row in unserved[~table.usable[unserved].any(1)][:1]:
            where = text_of(table.ranged_sizes(row))
            return f"each config that was tried for {where} failed somewhere in the range; add a rule, or split it"
        if not table.usable[table.rows_of(owner)][:, columns].any():
            reasons = (why for row, why in self._measured.unmeasurable.items() if table.owners[row] == owner)
            return next(reasons, "no config obeys the rules and passes")
        return None

    def _unserved(self, owner: int, columns: Sequence[int]) -> Indices:
        table, rows = self._table, self._table.rows_of(owner)
        lacking = rows[~table.usable[rows][:, columns].any(1) & table.allowed[rows].any(1)]
        return np.setdiff1d(lacking, np.array(list(self._measured.unmeasurable), np.intp))

    def _needs_more_configs(self, unserved: Indices) -> bool:
        """Whether some rows are unserved, and a config that was not kept could serve each."""
        return bool(len(unserved) and self._table.usable[unserved].any(1).all())


def _expected_loss(mean: Floats, deviation: Floats) -> Floats:
    """For each row, what the strongest rival is expected to gain over the config that looks best."""
    rows, best = np.arange(len(mean)), mean.argmin(1)
    spread = np.hypot(deviation, deviation[rows, best, None]) + 1e-9
    lead = np.minimum((mean - mean[rows, best, None]) / spread, 6)
    gains = spread * (np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi) - lead * ndtr(-lead))
    gains[rows, best] = 0
    return gains.max(1) + 1e-9  # type: ignore[no-any-return]
