"""`--max-configs`: rewrites a config file so that its shapes share a few configs."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array, eye, hstack

from tuner.bench.interface import Bench, Problem, Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import load_workload
from tuner.bench.race import Heat, loses, middle
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.space import serves
from tuner.core.task import Config, Key, Task, key_of
from tuner.export.template import card_named, check_current
from tuner.formats.config_file import ConfigFile, Entry
from tuner.search.journal import Journal, comparable
from tuner.workload.plan import Job, Request

_PATIENCE_S = 30.0  # after which the solver's best so far will do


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
        options={"time_limit": _PATIENCE_S},
    )
    return None if solution.x is None else [int(column) for column in np.flatnonzero(solution.x[:width] > 0.5)]


_NEAR = 1.25  # a trial further behind its shape's best says nothing for its config

Allowed = Callable[[Task, Config], bool]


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


_REACH = 1.10  # one timing is usually within 7%, so configs this close must race for a shape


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


class Sharing:
    def __init__(self, bench: Bench, problems: Sequence[Problem], winners: Mapping[Task, Config]) -> None:
        self._bench, self._problems, self._winners = bench, problems, winners
        self._tasks = [problem.task for problem in problems]
        self._times: dict[tuple[Task, Key], float] = {}  # infinite for a pair that failed
        self._certified: set[tuple[Task, Key]] = set()

    def recall(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if self._bench.trusts(trial):
                self._learn(trial.task, trial.config, trial.measurement)

    def choose(self, candidates: Sequence[Config], allowed: Allowed, limit: int) -> list[Share]:
        """Every pair that is returned has passed the full gate here."""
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
            if (columns := best_cover(costs, limit)) is None:
                raise TunerError(_too_few(best_cover(np.where(np.isfinite(costs), 1.0, math.inf), len(costs)), limit))
            fields = {
                task: [candidates[i] for i in columns if row[i] <= _REACH * min(row[j] for j in columns)]
                for task, row in zip(self._tasks, times, strict=True)
            }
            picks = self._race_off(fields)
            if picks and self._certify(picks) and (shares := self._measure(picks)):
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

    def _race(self, fields: Mapping[Task, Sequence[Config]]) -> dict[Task, Heat] | None:
        """None if a config failed, which rules it out for its shape."""
        heats = {task: Heat(self._bench, task, field) for task, field in fields.items()}
        for task, heat in heats.items():
            for config in fields[task]:
                if failure := heat.race.failures.get(heat.position(config)):
                    self._learn(task, config, failure)
        return None if any(heat.race.failures for heat in heats.values()) else heats

    def _race_off(self, fields: Mapping[Task, Sequence[Config]]) -> dict[Task, Config] | None:
        if (heats := self._race({task: field for task, field in fields.items() if len(field) > 1})) is None:
            return None
        picks = {task: field[0] for task, field in fields.items()}
        for task, heat in heats.items():
            picks[task] = fields[task][int(np.argmin([np.median(heat.samples(c)) for c in fields[task]]))]
        return picks

    def _certify(self, picks: Mapping[Task, Config]) -> bool:
        new = [(task, config) for task, config in picks.items() if (task, key_of(config)) not in self._certified]
        for task, config, future in [(*pair, self._bench.check(*pair)) for pair in new]:
            if future.result().ok:
                self._certified.add((task, key_of(config)))
            else:
                self._learn(task, config, future.result())
        return all((task, key_of(config)) in self._certified for task, config in new)

    def _measure(self, picks: Mapping[Task, Config]) -> list[Share] | None:
        """In a fresh race, since the timings that chose a config flatter it."""
        rivals = {
            p.task: [c if c and self._time(p.task, c) < math.inf else None for c in (self._winners[p.task], p.default)]
            for p in self._problems
        }
        heats = self._race({task: [config, *filter(None, rivals[task])] for task, config in picks.items()})
        shares = []
        for task, heat in (heats or {}).items():
            ours, winner, default = map(heat.samples, (picks[task], *rivals[task]))
            slow = loses(ours, default)
            shares.append(Share(task, picks[task], middle(ours) or 0.0, middle(winner), slow, heat.race.warning))
        return shares or None


def _too_few(fewest: list[int] | None, limit: int) -> str:
    if fewest is None:
        return "some shape has no config that still passes the gate; search again"
    return f"--max-configs {limit} is too few: the rules and the gate need {len(fewest)} to serve every shape"


# Pairs of a shape and a config to time, on a card and on the interpreter: under a minute on either.
_PAIRS = {True: 4000, False: 60}
_CHOICE = 4  # however many shapes there are, this many candidates for each place


def count_configs(file: ConfigFile) -> int:
    return len({key_of(entry.config) for entry in file.entries})


def limit_configs(
    file: ConfigFile, limit: int, target: str, store: Path, note: Callable[[str], None]
) -> tuple[ConfigFile, list[Share]]:
    """A file that is within the limit comes back as it is, with no shares, and needs no card."""
    if count_configs(file) <= limit:
        return file, []
    if (card := card_named(file.gpu)) is None:
        raise TunerError(
            f"--max-configs {limit} must gate and time configs on shapes that they did not win, and there is no "
            f"{file.gpu} here. Run it on that card, pick other results with --gpu, or export all {count_configs(file)}"
        )
    with WorkerPool(card) as pool:
        description = pool.ask("describe", target)
        check_current(description, file)
        requests = [Request(entry.shape, entry.dtype, entry.config) for entry in file.entries]
        workload = load_workload(pool, Job(target, requests))
        for task, reason in workload.refused.items():
            raise TunerError(f"cannot measure {task}: {reason}")
        winners = {problem.task: problem.first[0] for problem in workload.problems}
        if len(winners) != len(file.entries):
            raise TunerError(f"two entries of {file.kernel} mean one shape; start afresh with --replace")

        def allowed(task: Task, config: Config) -> bool:
            whole = description.space.values.keys() <= config.keys()
            return whole and serves(description.space, config, task.dtype, card.gpu, task.shape)

        origin = description.origin
        stored = [(o, t) for o, t in Journal(store).read(origin.template) if t.task in winners]
        trials = [trial for other, trial in stored if comparable(other) == comparable(origin)]
        size = max(_CHOICE * limit, _PAIRS[pool.on_card] // len(winners))
        candidates = shortlist(workload.problems, winners, trials, allowed, size)
        note(f"Timing {len(candidates)} configs on {len(winners)} shapes on {file.gpu}, to choose {limit}")
        sharing = Sharing(LocalBench(pool, description), workload.problems, winners)
        sharing.recall(trials)
        try:
            shares = sharing.choose(candidates, allowed, limit)
        except Unmeasurable as error:
            raise TunerError(f"cannot measure {file.kernel}: {error}") from None
    triton = {} if origin.triton == file.triton else {"triton": origin.triton}
    entries = [_shared(entry, share, triton) for entry, share in zip(file.entries, shares, strict=True)]
    return replace(file, entries=entries), shares


def _shared(entry: Entry, share: Share, triton: dict[str, str]) -> Entry:
    if share.config == entry.config:
        return entry
    kept = {key: value for key, value in entry.notes.items() if key not in ("triton", "warning", "interval_us")}
    measured = {"latency_us": share.latency_us, "winner_us": share.winner_us, "warning": share.warning}
    notes = kept | {key: value for key, value in measured.items() if value is not None} | triton
    return replace(entry, config=share.config, notes=notes)
