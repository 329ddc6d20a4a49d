"""`--max-configs`: rewrites a config file so that its shapes share a few configs."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array, eye, hstack

from tuner.bench.interface import Bench, Problem, Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import load_workload
from tuner.bench.race import PendingRace, loses
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.space import serves
from tuner.core.task import Config, Key, Task, key_of
from tuner.export.configs import Options, card_named
from tuner.export.range_limit import RangeLimit
from tuner.formats.config_file import ConfigFile, Entry, RangeEntry
from tuner.search.journal import Journal, stands_in
from tuner.tracking.selection import LatestRuns
from tuner.workload.plan import Job, Request

_SOLVER_TIME_S = 30.0  # after which the solver's best so far will do
_NEAR = 1.25  # a trial further behind its shape's best says nothing for its config
_CLOSE = 1.10  # one timing is usually within 7%, so configs this close must race for a shape
# Pairs of a shape and a config to time, on a card and on the interpreter: under a minute on either.
_PAIRS = {True: 4000, False: 60}
_CANDIDATES_EACH = 4  # however many shapes there are, this many candidates for each config that is allowed

Allowed = Callable[[Task, Config], bool]


@dataclass(frozen=True)
class Share:
    """The config that a shape gets, timed in one race with the shape's own winner."""

    task: Task
    config: Config
    latency_us: float
    winner_us: float | None  # None if the winner no longer passes
    loses_to_default: bool
    warning: str | None

    @property
    def slowdown(self) -> float:
        return self.latency_us / (self.winner_us or self.latency_us)

    def to_json(self) -> dict[str, Any]:
        times = {"latency_us": self.latency_us, "winner_us": self.winner_us, "slowdown": round(self.slowdown, 4)}
        return {"dtype": self.task.dtype, "shape": self.task.shape, "config": self.config, **times}


def limit_configs(
    limit: int,
    target: str,
    store: Path,
    options: Options,
    note: Callable[[str], None],
    latest: LatestRuns,
    file: ConfigFile,
) -> tuple[ConfigFile, dict[str, Any]]:
    """The file with at most `limit` configs, and what that costs. One that is within the limit needs no card."""
    before = _count_configs(file)
    shares: list[Share] = []
    if before > limit:
        if file.goal.objective == "energy":
            raise TunerError("--max-configs shares configs by their times, so it does not apply to --objective energy")
        shares, ranges, triton = _measure_shares(limit, target, store, note, latest, file)
        if (problem := next((s.warning for s in shares if s.warning), None)) and not options.allow_unwell:
            raise TunerError(f"the card is unwell ({problem}); try again, or pass --allow-unwell")
        if slow := [share.task for share in shares if share.loses_to_default]:
            more = f" and {len(slow) - 1} more" if slow[1:] else ""
            options.warn(f"the shared config loses to the default at {slow[0]}{more}, which tuner verify will fail")
        label = {} if triton == file.triton else {"triton": triton}
        entries = [_shared(*pair, label) for pair in zip(file.entries, shares, strict=True)]
        file = replace(file, entries=entries, ranges=ranges)
    slowdowns = [share.slowdown for share in shares] or [1.0]
    return file, {
        "configs": _count_configs(file),
        "configs_before": before,
        "slowdown": round(geometric_mean(slowdowns), 4),
        "worst_slowdown": round(max(slowdowns), 4),
        "shapes": [share.to_json() for share in shares],
    }


def _count_configs(file: ConfigFile) -> int:
    chosen = (config for entry in file.ranges for config in entry.choice.configs)
    return len({*(key_of(entry.config) for entry in file.entries), *map(key_of, chosen)})


def _measure_shares(
    limit: int, target: str, store: Path, note: Callable[[str], None], latest: LatestRuns, file: ConfigFile
) -> tuple[list[Share], list[RangeEntry], str]:
    """A share for each entry, the ranges with only the shared configs, and the version of Triton that measured them."""
    if (card := card_named(file.gpu)) is None:
        raise TunerError(
            f"--max-configs {limit} must gate and time configs on shapes that they did not win, and there is no "
            f"{file.gpu} here. Run it on that card, pick other results with --gpu, or export all {_count_configs(file)}"
        )
    with WorkerPool(card) as pool:
        description = pool.ask("describe", target, True, file.goal)
        latest.check_current(description.origin)
        requests = [Request(entry.shape, entry.dtype, entry.config, entry.weight) for entry in file.entries]
        workload = load_workload(pool, Job(target, requests, goal=file.goal))
        for task, reason in workload.refused.items():
            raise TunerError(f"cannot measure {task}: {reason}")
        winners = {problem.task: problem.first[0] for problem in workload.problems}
        if len(winners) != len(file.entries):
            raise TunerError(f"two entries of {file.kernel} mean one shape; start afresh with --replace")

        def allowed(task: Task, config: Config) -> bool:
            whole = description.space.values.keys() <= config.keys()
            return whole and serves(description.space, config, task.dtype, card.gpu, task.shape)

        origin = description.origin
        stored = Journal(store).read(origin.template, winners.__contains__)
        trials = [trial for other, trial in stored if stands_in(other, origin)]
        size = max(_CANDIDATES_EACH * limit, _PAIRS[pool.on_card] // len(winners))
        candidates = shortlist(workload.problems, winners, trials, allowed, size)
        spans = Job(
            target, [Request(entry.shape, entry.dtype, weight=entry.weight) for entry in file.ranges], goal=file.goal
        )
        ranges = RangeLimit(load_workload(pool, spans).ranges if file.ranges else [], [r.result for r in latest.ranges])
        candidates = list({key_of(config): config for config in [*candidates, *ranges.configs()]}.values())
        note(f"Timing {len(candidates)} configs on {len(winners)} shapes on {file.gpu}, to choose {limit}")
        sharing = Sharing(LocalBench(pool, description), workload.problems, winners)
        sharing.recall(trials)
        try:
            shares = sharing.choose(candidates, allowed, limit, ranges.costs(candidates))
            return shares, ranges.refitted(file.ranges, sharing.kept), origin.triton
        except Unmeasurable as error:
            raise TunerError(f"cannot measure {file.kernel}: {error}") from None


def _shared(entry: Entry, share: Share, triton: dict[str, str]) -> Entry:
    if share.config == entry.config:
        return entry
    kept = {
        key: value for key, value in entry.notes.items() if key not in ("triton", "warning", "interval_us", "energy_j")
    }
    measured = {"latency_us": share.latency_us, "winner_us": share.winner_us, "warning": share.warning}
    notes = kept | {key: value for key, value in measured.items() if value is not None} | triton
    return replace(entry, config=share.config, notes=notes)


class Sharing:
    """Chooses the configs that the shapes share, timing and gating pairs of the two as it needs them."""

    def __init__(self, bench: Bench, problems: Sequence[Problem], winners: Mapping[Task, Config]) -> None:
        self._bench, self._problems, self._winners = bench, problems, winners
        self._tasks = [problem.task for problem in problems]
        self._times: dict[tuple[Task, Key], float] = {}  # infinite for a pair that failed
        self._gated: set[tuple[Task, Key]] = set()
        self.kept: list[Config] = []  # by the last `choose`

    def recall(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if self._bench.trusts(trial):
                self._learn(trial.task, trial.config, trial.measurement)

    def choose(
        self, candidates: Sequence[Config], allowed: Allowed, limit: int, others: NDArray[np.float64] | None = None
    ) -> list[Share]:
        """Every pair that is returned has passed the full gate here. `others` are more rows of costs to serve."""
        weights = np.array([[1.0 if p.weight is None else max(p.weight, 1e-9)] for p in self._problems])
        pairs = [(task, config) for config in candidates for task in self._tasks if allowed(task, config)]
        rivals = [(p.task, c) for p in self._problems for c in (self._winners[p.task], p.default) if c]
        self._try([*pairs, *((task, config) for task, config in rivals if allowed(task, config))])
        usable = {(task, key_of(config)) for task, config in pairs}
        while True:
            times = [
                [self._time(t, c) if (t, key_of(c)) in usable else math.inf for c in candidates] for t in self._tasks
            ]
            # Sums of logs: the geometric mean, so that a small shape counts as much as a large one.
            costs = np.log(np.array(times))
            costs -= np.nan_to_num(costs.min(axis=1, keepdims=True), posinf=0.0)
            costs = np.concatenate([costs * weights, *([] if others is None else [others])])
            costs /= costs[np.isfinite(costs)].max(initial=0.0) or 1.0  # the solver's tolerances are absolute
            if (columns := best_cover(costs, limit)) is None:
                raise TunerError(_too_few(best_cover(np.where(np.isfinite(costs), 1.0, math.inf), len(costs)), limit))
            fields = {
                task: [candidates[i] for i in columns if row[i] <= _CLOSE * min(row[j] for j in columns)]
                for task, row in zip(self._tasks, times, strict=True)
            }
            picks = self._pick_fastest(fields)
            if picks and self._gate(picks) and (shares := self._measure(picks)):
                self.kept = [candidates[column] for column in columns]
                return shares

    def _time(self, task: Task, config: Config) -> float:
        return self._times.get((task, key_of(config)), math.inf)

    def _learn(self, task: Task, config: Config, found: Measurement) -> None:
        self._times[task, key_of(config)] = found.latency_us or math.inf

    def _try(self, pairs: Sequence[tuple[Task, Config]]) -> None:
        missing = {(task, key_of(config)): (task, config) for task, config in pairs}
        started = [(*pair, self._bench.trial(*pair)) for key, pair in missing.items() if key not in self._times]
        for task, config, future in started:
            self._learn(task, config, future.result())

    def _race(self, fields: Mapping[Task, Sequence[Config]]) -> dict[Task, PendingRace] | None:
        """None if a config failed, which rules it out for its shape."""
        races = {task: PendingRace(self._bench, task, field) for task, field in fields.items()}
        for task, pending in races.items():
            for config in fields[task]:
                if failure := pending.race.failures.get(pending.position(config)):
                    self._learn(task, config, failure)
        return None if any(pending.race.failures for pending in races.values()) else races

    def _pick_fastest(self, fields: Mapping[Task, Sequence[Config]]) -> dict[Task, Config] | None:
        if (races := self._race({task: field for task, field in fields.items() if len(field) > 1})) is None:
            return None
        picks = {task: field[0] for task, field in fields.items()}
        for task, pending in races.items():
            picks[task] = min(fields[task], key=lambda config: pending.latency_us(config) or math.inf)
        return picks

    def _gate(self, picks: Mapping[Task, Config]) -> bool:
        new = [(task, config) for task, config in picks.items() if (task, key_of(config)) not in self._gated]
        for task, config, future in [(*pair, self._bench.check(*pair)) for pair in new]:
            if future.result().ok:
                self._gated.add((task, key_of(config)))
            else:
                self._learn(task, config, future.result())
        return all((task, key_of(config)) in self._gated for task, config in new)

    def _measure(self, picks: Mapping[Task, Config]) -> list[Share] | None:
        """In a fresh race, since the timings that chose a config are biased in its favour."""
        rivals = {
            p.task: [c if c and self._time(p.task, c) < math.inf else None for c in (self._winners[p.task], p.default)]
            for p in self._problems
        }
        races = self._race({task: [config, *filter(None, rivals[task])] for task, config in picks.items()})
        shares = []
        for task, pending in (races or {}).items():
            pick, (winner, default) = picks[task], rivals[task]
            slow = loses(pending.samples(pick), pending.samples(default), self._bench.goal.timing)
            ours_us, winner_us = pending.latency_us(pick) or 0.0, pending.latency_us(winner)
            shares.append(Share(task, pick, ours_us, winner_us, slow, pending.race.warning))
        return shares or None


def _too_few(fewest: list[int] | None, limit: int) -> str:
    if fewest is None:
        return "some shape has no config that still passes the gate; search again"
    return f"--max-configs {limit} is too few: the rules and the gate need {len(fewest)} to serve every shape"


def best_cover(costs: NDArray[np.float64], limit: int) -> list[int] | None:
    """At most `limit` columns that minimise the sum of each row's least cost; None if no such set serves every row.

    An infinite cost forbids a pair. This is the p-median problem, on which a greedy choice can miss the only cover.
    """
    rows, columns = np.nonzero(np.isfinite(costs))
    pairs, (height, width) = len(rows), costs.shape
    if len(set(rows)) < height:
        return None
    # The variables: whether each column is taken, then whether each allowed pair is used.
    ones, numbers = np.ones(pairs), np.arange(pairs)
    taken = np.r_[np.ones(width), np.zeros(pairs)]
    each_row_once = coo_array((ones, (rows, width + numbers)), (height, width + pairs))
    only_if_taken = hstack([coo_array((-ones, (numbers, columns)), (pairs, width)), eye(pairs)])
    solution = milp(
        np.r_[np.full(width, 1e-6), costs[rows, columns]],  # a column that gains nothing is left out
        integrality=taken,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(each_row_once, 1, 1),
            LinearConstraint(only_if_taken, ub=0),
            LinearConstraint(taken, ub=limit),
        ],
        options={"time_limit": _SOLVER_TIME_S},
    )
    return None if solution.x is None else [int(column) for column in np.flatnonzero(solution.x[:width] > 0.5)]


def shortlist(
    problems: Sequence[Problem], winners: Mapping[Task, Config], trials: Sequence[Trial], allowed: Allowed, size: int
) -> list[Config]:
    """Winners, defaults, then configs that came near the best on many shapes; more than `size` if rules need it."""
    best: dict[Task, float] = {}
    timed = [(trial, latency) for trial in trials if (latency := trial.measurement.latency_us)]
    for trial, latency in timed:
        best[trial.task] = min(latency, best.get(trial.task, latency))
    merit: dict[Key, float] = {}
    for trial, latency in timed:
        if (margin := _NEAR - latency / best[trial.task]) > 0:
            merit[key_of(trial.config)] = merit.get(key_of(trial.config), 0.0) + margin
    defaults = [problem.default for problem in problems if problem.default]
    configs = {key_of(config): config for config in (*(t.config for t, _ in timed), *defaults, *winners.values())}
    ranked = [
        *(key for key, _ in Counter(map(key_of, winners.values())).most_common()),
        *(key for key, _ in Counter(map(key_of, defaults)).most_common()),
        *sorted(merit, key=merit.__getitem__, reverse=True),
    ]
    chosen = [configs[key] for key in list(dict.fromkeys(ranked))[:size]]
    for task, winner in winners.items():
        if winner not in chosen and not any(allowed(task, config) for config in chosen):
            chosen.append(winner)
    return chosen
