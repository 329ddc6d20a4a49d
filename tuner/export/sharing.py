"""Serving many shapes with few configs, and measuring the speed that this gives up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tuner.bench.interface import Bench, Problem
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Config, Key, Task, key_of
from tuner.export.cover import best_cover
from tuner.export.races import Heat, loses, middle
from tuner.export.shortlist import Allowed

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
