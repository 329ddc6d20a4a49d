"""Filling a timing table from a bench: trials, races, and the gate across a range."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from statistics import median
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import Bench, Unmeasurable
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Rejection
from tuner.core.stats import average
from tuner.core.task import Key, Task, key_of, text_of
from tuner.search.loop import Listener
from tuner.search.ranges.table import Floats, Indices, TimingTable
from tuner.search.task_state import TaskState

T = TypeVar("T")
_Plan = Mapping[int, Sequence[int]]  # the columns to time, by row

_IN_FLIGHT = 4  # shapes; each holds its inputs and expected results on the card
_RACERS, _CLOSE = 4, 1.08  # trials this close to the fastest race each other, since one timing cannot rank them
_ALIGNMENTS = (1, 2, 4, 8, 16, 32)
_VECTOR = 16  # each remainder of a size by this is gated too, as a tail may be handled in steps of 8, 4, 2 and 1
_REFUSALS = 3  # a kind of size that could not be measured at so many rows is taken to be one that cannot occur
_TICK_S = 0.05
RIVALS = 3  # the configs that look fastest at a shape are timed there too, since a regret is relative to the fastest


class Measurements:
    def __init__(
        self,
        bench: Bench,
        table: TimingTable,
        stored: Mapping[tuple[Task, Key], Trial],
        listener: Listener,
        states: Sequence[TaskState],
    ) -> None:
        """`stored` trials stand in for new ones. The listener's progress shows `states`."""
        self._bench, self._table, self.stored, self._listener, self._states = bench, table, stored, listener, states
        self.trials: dict[tuple[int, Key], Trial] = {}  # by row and config
        self.certified: set[Key] = set()  # passed the full gate
        self.rejected: list[dict[Key, Rejection]] = [{} for _ in table.problems]
        self.unmeasurable: dict[int, str] = {}  # by row
        self.baselines: dict[int, float] = {}  # by row
        self.baseline_name: str | None = None
        self._known_wrong: dict[Key, list[Trial]] = defaultdict(list)  # by config
        for trial in (trial for trial in stored.values() if trial.measurement.is_wrong):
            self._known_wrong[key_of(trial.config)].append(trial)

    def recall(self, column: int) -> None:
        """Rejects a config in each range where an earlier search found it wrong, at a drawn shape or any other."""
        table = self._table
        for trial in self._known_wrong.pop(key_of(table.configs[column]), ()):
            if not table.space.broken_rule(trial.config, {**table.facts, **trial.task.shape}):  # one may be new
                self._reject(trial.task, column, trial.measurement)

    def time(self, plan: _Plan, stop: float | None = None, baseline: bool = False) -> None:
        """Gates and times the pairs, and races the fastest of each row. Starts no row after `stop`."""
        table, races = self._table, []
        waiting: deque[tuple[int, list[tuple[int, Future[Measurement]]]]] = deque()
        rows = deque(plan)
        while rows or waiting:
            if stop is not None and time.monotonic() >= stop:
                rows.clear()
            while rows and len(waiting) < _IN_FLIGHT:
                row = rows.popleft()
                waiting.append((row, list(self._start(row, plan[row]))))
            if waiting:
                row, trials = waiting.popleft()
                for column, future in trials:
                    if verdict := self._wait(row, future):
                        self._record(row, column, verdict)
                entrants = self._entrants(row)
                rounds = self._bench.rounds if row in table.held_out else self._bench.rounds // 2
                if rounds and len(entrants) > (not baseline) and row not in table.best_us:
                    configs = [table.configs[column] for column in entrants]
                    races.append((row, entrants, self._bench.race(table.task(row), configs, rounds, baseline)))
        for row, entrants, race in races:
            self._take_race(row, entrants, race)

    def _start(self, row: int, columns: Sequence[int]) -> Iterator[tuple[int, Future[Measurement]]]:
        table, task = self._table, self._table.task(row)
        timed = table.timings.setdefault(row, {})
        for column in (column for column in columns if table.usable[row, column] and column not in timed):
            if trial := self.stored.get((task, key_of(config := table.configs[column]))):
                self.trials[row, key_of(config)] = trial
                self.take(row, column, trial.measurement)
            else:
                yield column, self._bench.trial(task, config)

    def _entrants(self, row: int) -> list[int]:
        table, timings = self._table, self._table.timings[row]
        ranked = sorted((column for column in timings if table.usable[row, column]), key=timings.__getitem__)
        return [column for column in ranked[:_RACERS] if timings[column] <= _CLOSE * timings[ranked[0]]]

    def _take_race(self, row: int, entrants: Sequence[int], future: Future[Any]) -> None:
        """The race's averages replace the trials' timings. The row's other timings are scaled as those were."""
        if not (race := self._wait(row, future)):
            return
        for position, failure in race.failures.items():
            self._record(row, entrants[position], failure)
        timings = self._table.timings[row]
        timing = self._bench.goal.timing
        if raced := {column: average(own, timing) for column, own in zip(entrants, race.samples, strict=True) if own}:
            scale = median(raced[column] / timings[column] for column in raced)
            timings.update({column: raced.get(column, scale * latency) for column, latency in timings.items()})
        if race.baseline:
            self.baselines[row], self.baseline_name = round(average(race.baseline, timing), 2), race.baseline_name

    def _wait(self, row: int, future: Future[T]) -> T | None:
        """None if the row cannot be measured. No config counts as usable there from then on."""
        while not wait([future], _TICK_S).done:
            self._listener.tick(self._states)
        self._listener.tick(self._states)
        try:
            return future.result()
        except Unmeasurable as error:
            self.unmeasurable[row], self._table.usable[row] = str(error), False
            return None

    def _record(self, row: int, column: int, verdict: Measurement) -> None:
        trial = Trial(self._table.task(row), self._table.configs[column], verdict)
        self.trials[row, key_of(trial.config)] = trial
        self._listener.trial(trial)
        self.take(row, column, verdict)

    def take(self, row: int, column: int, verdict: Measurement) -> None:
        timings = self._table.timings.setdefault(row, {})
        if verdict.ok and verdict.latency_us:
            timings[column] = verdict.latency_us
        elif verdict.status == "out_of_resources" and verdict.doubtful:  # the card's memory was full
            self.unmeasurable[row], self._table.usable[row] = str(verdict.reason), False
        elif not verdict.ok:
            timings.pop(column, None)
            self._reject(self._table.task(row), column, verdict)

    def _reject(self, task: Task, column: int, verdict: Measurement, everywhere: bool = False) -> None:
        """A config that fails at a shape serves no range that holds it, since other sizes may fail in the same way."""
        config, reason = self._table.configs[column], f"at {text_of(task.shape)}: {verdict.reason}"
        for owner, problem in enumerate(self._table.problems):
            if everywhere or problem.holds(task):
                self.rejected[owner].setdefault(key_of(config), Rejection(config, verdict.status, reason))
                self._table.ban(owner, column)

    def gate(self, columns: Sequence[int], regrets: Floats) -> None:
        """The quick gate at each config's ends and kinds of size in each range, and the full gate once."""
        table, plan = self._table, dict[int, list[int]]()
        for owner in range(len(table.problems)):
            for column in columns:
                passed = [row for row, own in table.timings.items() if column in own]
                for kind in _kinds(table, table.allowed[:, column] & (table.owners == owner)):
                    met = kind[[*passed, *(row for row, own in plan.items() if column in own)]].any()
                    if not (met or kind[list(self.unmeasurable)].sum() >= _REFUSALS) and len(
                        rows := np.flatnonzero(kind & table.usable[:, column])
                    ):
                        row = next((row for row in plan if kind[row]), None)
                        plan.setdefault(self._by_volume(rows, 0.5) if row is None else row, []).append(column)
        rivals = {row: regrets[row].argsort()[:RIVALS].tolist() for row in plan}
        self.time({row: list(dict.fromkeys([*own, *rivals[row]])) for row, own in plan.items()})
        self._certify([column for column in columns if key_of(table.configs[column]) not in self.certified])

    def _by_volume(self, rows: Sequence[int] | Indices, quantile: float) -> int:
        return int(sorted(rows, key=self._table.volumes.__getitem__)[int(quantile * len(rows))])

    def _certify(self, columns: Sequence[int]) -> None:
        table, started = self._table, []
        for column in columns:
            if rows := [row for row, own in table.timings.items() if column in own and table.usable[row, column]]:
                row = self._by_volume(rows, 0.25)
                started.append((row, column, self._bench.check(table.task(row), table.configs[column])))
            else:
                table.usable[:, column] = False  # none of its shapes could be measured
        for row, column, future in started:
            if (verdict := self._wait(row, future)) and verdict.ok:
                self.certified.add(key_of(table.configs[column]))
            elif verdict:
                self._record(row, column, verdict)
                self._reject(table.task(row), column, verdict, everywhere=True)


def _kinds(table: TimingTable, allowed: NDArray[np.bool_]) -> Iterator[NDArray[np.bool_]]:
    """Sets of the rows that a config is allowed at. It must pass the gate at one row of each."""
    if not allowed.any():
        return
    for values in (table.volumes, *table.sizes.values()):
        yield allowed & (values == values[allowed].min())
        yield allowed & (values == values[allowed].max())
    for sizes in table.sizes.values():
        ragged = allowed & (sizes >= np.median(sizes[allowed]) / 2)  # a size of 1 or 2 fills no block
        yield from (ragged & (np.gcd(sizes, _ALIGNMENTS[-1]) == alignment) for alignment in _ALIGNMENTS)
        yield from (allowed & (sizes > _VECTOR) & (sizes % _VECTOR == rest) for rest in range(1, _VECTOR))
    for name, values in table.problems[table.owners[allowed.argmax()]].derived.items():
        yield from (allowed & (table.dimensions[name] == value) for value in values)
