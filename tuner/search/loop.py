"""The search of one kernel: keeps the bench fed with proposals, and closes each task with its finals."""

import math
import time
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from tuner.bench.interface import Bench, Problem, Unmeasurable, raise_if_all_mistaken
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Result
from tuner.core.task import Config, Task, key_of
from tuner.search.finals import finals
from tuner.search.strategy import Strategy
from tuner.search.tally import Tally

_TICK_S = 0.02  # a compiler may fall idle with no trial finishing
_FIRST_LEG = 0.45  # of a time budget; the first finals then show how long the last will take
_CLOSE_ENOUGH = 0.04  # of a time budget
_HOPELESS = 200  # failures with no pass, after which a search with no budget gives a task up
_FAVOURITES = 2  # on an H100, one of a shape's two fastest trials won 21 of 23 finals
_MAX_BORROWED = 32  # winners tried in the second look, so that its cost grows only with the tasks
_WORTH_FINALS = 1.015
_MAX_HISTORY = 4000  # stored trials of other tasks that the sampler learns from

_Finals = Generator[Future[Any], Any, Result]


@dataclass(frozen=True)
class Budget:
    """With no limit, the sampler says when to stop."""

    trials: int | None = None  # per task
    deadline: float | None = None  # on the monotonic clock
    exhaustive: bool = False


class Listener:
    """Hears of a search's progress."""

    def trial(self, trial: Trial) -> None:
        """A new verdict, or a changed one."""

    def result(self, result: Result) -> None:
        """A task's finals are over. One that could not be measured says nothing of earlier winners, and is left out."""

    def tick(self, tallies: Sequence[Tally]) -> None:
        """Called often."""


class Search:
    def __init__(
        self, bench: Bench, problems: Sequence[Problem], strategy: Strategy, budget: Budget, listener: Listener
    ) -> None:
        self._bench, self._strategy, self._budget, self._listener = bench, strategy, budget, listener
        self._tallies = {problem.task: Tally(problem) for problem in problems}
        self._open = dict(self._tallies)  # still trying configs
        self._spent: set[Task] = set()  # with no config or quota left
        self._anticipated: set[Task] = set()
        self._unmeasurable: dict[Task, Unmeasurable] = {}
        self._dropped: list[tuple[Task, Config]] = []  # in flight when their task closed
        self._trials: dict[Future[Any], tuple[Task, Config]] = {}
        self._flying: Counter[Task] = Counter()
        self._finals: dict[Future[Any], tuple[Task, _Finals]] = {}
        self._done: SimpleQueue[Future[Any]] = SimpleQueue()

    def recall(self, same: Iterable[Trial], other: Sequence[Trial]) -> None:
        """Stored trials: `same` ones were taken under these conditions, and `other` ones only teach the sampler."""
        history = [trial for trial in other if trial.task not in self._tallies]
        for trial in same:
            tally = self._tallies.get(trial.task)
            if tally is None:
                history.append(trial)
            elif self._bench.trusts(trial) and tally.may_try(trial.config):
                tally.add(trial.config, trial.measurement)
                tally.reused += 1
                self._strategy.tell(trial)
        for trial in history[-_MAX_HISTORY:]:
            self._strategy.tell(trial)

    def run(self) -> list[Result]:
        try:
            self._start_given_configs()
            if self._budget.deadline is None:
                self._leg(math.inf, math.inf)
                if self._budget == Budget():
                    self._second_look()
            else:
                self._run_until(self._budget.deadline)
        finally:
            for future in [*self._trials, *self._finals]:
                future.cancel()
        raise_if_all_mistaken(self._unmeasurable, len(self._tallies))
        return [tally.result(self._bench.timing) for tally in self._tallies.values()]

    def trials(self) -> list[Trial]:
        return [trial for tally in self._tallies.values() for trial in tally.trials.values()]

    def _start_given_configs(self) -> None:
        for task, tally in self._tallies.items():
            given = {key_of(c): c for c in (tally.problem.default, *tally.problem.first) if c and tally.may_try(c)}
            for key, config in given.items():
                if key not in tally.trials and (config == tally.problem.default or self._quota(task) != 0):
                    self._strategy.expect(task, config)
                    self._submit(task, config)

    def _second_look(self) -> None:
        """A task that closed early has not met the winners that others found later."""
        won = {task: tally for task, tally in self._tallies.items() if tally.outcome and tally.outcome.config}
        winners = {key_of(c): c for tally in won.values() if tally.outcome and (c := tally.outcome.config)}
        borrowed = list(winners.items())[-_MAX_BORROWED:]
        outcomes = {task: tally.outcome for task, tally in won.items()}
        best_us = {task: tally.best_us for task, tally in won.items()}
        for task, tally in won.items():
            for key, config in borrowed:
                if key not in tally.trials and tally.may_try(config):
                    self._submit(task, config)
        while self._trials:
            self._collect()
            self._listener.tick(list(self._tallies.values()))
        for task in won.keys() & self._unmeasurable.keys():  # its winner was measured, and stands
            del self._unmeasurable[task]
            won.pop(task).outcome = outcomes[task]
        self._open = {task: tally for task, tally in won.items() if tally.best_us * _WORTH_FINALS < best_us[task]}
        self._spent.update(self._open)
        self._leg(math.inf, math.inf)

    def _run_until(self, deadline: float) -> None:
        """Searches in legs, each closed by finals. Once every task has a winner, later finals can be cut short."""
        total = deadline - time.monotonic()
        stop = time.monotonic() + _FIRST_LEG * total
        self._leg(stop, math.inf)
        closing = time.monotonic() - stop
        while (left := deadline - time.monotonic()) > _CLOSE_ENOUGH * total and len(self._spent) < len(self._tallies):
            self._open = {task: tally for task, tally in self._tallies.items() if task not in self._spent}
            dropped, self._dropped = self._dropped, []
            for task, config in dropped:  # the strategy still waits for them
                if task in self._open:
                    self._submit(task, config)
            self._leg(deadline - min(closing, left * 0.7), deadline)
        for task, tally in self._tallies.items():
            if task not in self._unmeasurable:
                self._listener.result(tally.result(self._bench.timing))

    def _leg(self, stop: float, give_up: float) -> None:
        """Tries configs until `stop`, and runs finals until they end or `give_up`."""
        while self._open or self._finals:
            if time.monotonic() >= give_up and all(tally.outcome for tally in self._tallies.values()):
                return
            late = time.monotonic() >= stop
            for task in [task for task in self._open if self._should_close(task, late)]:
                self._close(task)
            self._anticipate()
            self._propose(late)
            self._collect()
            self._listener.tick(list(self._tallies.values()))

    def _quota(self, task: Task) -> int | None:
        limit = self._budget.trials
        return None if limit is None else max(0, limit - len(self._tallies[task].trials) - self._flying[task])

    def _should_close(self, task: Task, late: bool) -> bool:
        tally, flying = self._tallies[task], self._flying[task]
        if self._quota(task) == 0 and not flying:
            self._spent.add(task)
        default = tally.problem.default
        if task in self._spent:
            return True
        if default is not None and key_of(default) not in tally.trials:
            return False
        if late:
            return bool(tally.curve) or (bool(tally.trials) and not flying)
        if self._budget != Budget():
            return False
        return self._strategy.settled(task) if tally.curve else len(tally.trials) >= _HOPELESS

    def _anticipate(self) -> None:
        """The full gate needs new binaries, and at the end of a search nothing else would fill the wait for them."""
        for task in self._open.keys() - self._anticipated:
            if self._strategy.settling(task):
                self._anticipated.add(task)
                for trial in self._tallies[task].ranked()[:_FAVOURITES]:
                    self._bench.anticipate(task, trial.config)

    def _propose(self, late: bool) -> None:
        wanting = [task for task, tally in self._open.items() if not (late and tally.trials)]
        quota = {task: left for task in wanting if (left := self._quota(task)) != 0}
        idle, room = not self._trials, self._bench.room()
        if not quota or not room.trials:
            return
        proposals = self._strategy.ask(quota, room)
        for task, config in proposals:
            self._submit(task, config)
        if idle and not proposals and room.new_configs:
            self._spent.update(quota)

    def _submit(self, task: Task, config: Config) -> None:
        future = self._bench.trial(task, config)
        self._trials[future] = task, config
        self._flying[task] += 1
        future.add_done_callback(self._done.put)

    def _collect(self) -> None:
        """Takes in everything that has finished."""
        with suppress(Empty):
            future = self._done.get(
                timeout=_TICK_S if self._trials or self._finals or self._open.keys() - self._spent else 0
            )
            while True:
                if future in self._trials:
                    self._take_trial(future)
                elif future in self._finals:
                    self._advance(*self._finals.pop(future), future)
                future = self._done.get_nowait()

    def _take_trial(self, future: Future[Measurement]) -> None:
        task, config = self._trials.pop(future)
        self._flying[task] -= 1
        try:
            trial = self._record(task, config, future.result())
        except Unmeasurable as error:
            self._give_up(task, error)
        else:
            self._strategy.tell(trial)

    def _record(self, task: Task, config: Config, measurement: Measurement) -> Trial:
        self._tallies[task].add(config, measurement)
        trial = Trial(task, config, measurement)
        self._listener.trial(trial)
        return trial

    def _close(self, task: Task) -> None:
        tally = self._open.pop(task)
        self._drop_trials(task)  # a slow compile or a hang must not hold up the finals

        def reject(config: Config, measurement: Measurement) -> None:
            self._record(task, config, measurement)
            if tally.outcome and tally.outcome.config == config:  # an earlier leg's winner
                tally.outcome = None

        self._advance(task, finals(self._bench, tally, reject), None)

    def _drop_trials(self, task: Task) -> None:
        for future in [future for future, (owner, _) in self._trials.items() if owner == task]:
            if future.cancel() or isinstance(future.exception(), Unmeasurable):
                self._dropped.append(self._trials.pop(future))
                self._flying[task] -= 1
            else:
                self._take_trial(future)

    def _advance(self, task: Task, steps: _Finals, finished: Future[Any] | None) -> None:
        try:
            future = steps.send(finished.result() if finished else None)
        except StopIteration as end:
            self._finish(task, end.value)
        except Unmeasurable as error:
            self._give_up(task, error)
        else:
            self._finals[future] = task, steps
            future.add_done_callback(self._done.put)

    def _give_up(self, task: Task, error: Unmeasurable) -> None:
        self._open.pop(task, None)
        self._spent.add(task)
        self._drop_trials(task)
        self._unmeasurable[task] = error
        self._tallies[task].outcome = Result(task, "failed", reason=str(error))

    def _finish(self, task: Task, outcome: Result) -> None:
        self._tallies[task].outcome = outcome
        if self._budget.deadline is None:
            self._listener.result(self._tallies[task].result(self._bench.timing))
