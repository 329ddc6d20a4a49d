"""The search of one kernel: keeps the bench busy with the studies' trials, and closes each task with its finals."""

import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from tuner.bench.interface import Bench, Problem, Unmeasurable, raise_if_all_mistaken
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Result
from tuner.core.task import Config, Key, Task, key_of, text_of
from tuner.search.finals import finals
from tuner.search.task_state import TaskState

if TYPE_CHECKING:  # a command imports this module before it starts its workers, and Optuna after
    from tuner.search.studies import Studies

_TICK_S = 0.02  # a compiler may fall idle with no trial finishing
_FIRST_PHASE = 0.45  # of a time budget; the first finals then show how long the last will take
_CLOSE_ENOUGH = 0.04  # of a time budget
_MAX_FAILURES = 200  # failures with no pass, after which a search with no budget gives a task up
_FAVOURITES = 2  # on an H100, one of a shape's two fastest trials won 21 of 23 finals
_MAX_SHARED = 32  # winners tried on the other tasks at the end, so that the cost grows only with the tasks
_WORTH_FINALS = 1.015

_Finals = Generator[Future[Any], Any, Result]


@dataclass(frozen=True)
class Budget:
    """With no limit, the sampler says when to stop."""

    trials: int | None = None  # per task
    deadline: float | None = None  # on the monotonic clock
    exhaustive: bool = False
    # For one of a program's many kernels, whose time is short: a task makes this many trials even if it is late, and
    # has its finals only once.
    least_trials: int = 0
    tries_all_first: bool = False  # whatever the limits, since they are the configs of an autotuner that did not run
    needs_agreement: bool = False  # of those configs, since the default is any one of them and not the author's choice
    gates_default: bool = True  # False where a default that wins is not pinned, so that nothing changes for the program


class Listener:
    """Receives a search's progress."""

    def trial(self, trial: Trial) -> None:
        """A new verdict, or a changed one."""

    def result(self, result: Result) -> None:
        """A task's finals are over. One that could not be measured says nothing of earlier winners, and is left out."""

    def note(self, text: str) -> None:
        """A step has begun."""

    def tick(self, states: Sequence[TaskState]) -> None:
        """Called often."""


class Search:
    def __init__(
        self,
        bench: Bench,
        problems: Sequence[Problem],
        studies: "Studies",
        budget: Budget,
        listener: Listener,
        first: Sequence[Config] = (),
    ) -> None:
        """The `first` configs are tried at every task that allows them, after the task's own."""
        self._first = first
        self._bench, self._studies, self._budget, self._listener = bench, studies, budget, listener
        self._states = {problem.task: TaskState(problem) for problem in problems}
        self._open = dict(self._states)  # still trying configs
        self._spent: set[Task] = set()  # with no config or quota left
        self._anticipated: set[Task] = set()
        self._agreed: set[Task] = set()  # open, and its author's configs agree; only its finals can change that
        self._awaited: dict[Task, set[Key]] = {task: set() for task in self._states}  # it stays open for these
        self._reported: dict[Task, int] = {}  # the trials that its latest result counts
        self._unmeasurable: dict[Task, Unmeasurable] = {}
        self._dropped: list[tuple[Task, Config]] = []  # in flight when their task closed
        self._trials: dict[Future[Any], tuple[Task, Config]] = {}
        self._in_flight: Counter[Task] = Counter()
        self._finals: dict[Future[Any], tuple[Task, _Finals]] = {}
        self._done: SimpleQueue[Future[Any]] = SimpleQueue()

    def recall(self, stored: Iterable[Trial]) -> None:
        """Stored trials. Those of this search's tasks must have been taken under its conditions."""
        for trial in stored:
            if state := self._states.get(trial.task):
                if not (self._bench.trusts(trial) and state.may_try(trial.config)):
                    continue
                state.add(trial.config, trial.measurement)
                state.reused += 1
            self._studies.recall(trial)

    def run(self, then: Callable[[], Iterable[Trial]] | None = None, deadline: float | None = None) -> list[Result]:
        """`then` is called once every task has a result. Its trials may still change winners, until `deadline`."""
        try:
            self._start_given_configs()
            if self._budget == Budget():
                self._run_until_settled()
            elif self._has_phases:
                self._run_until(self._budget.deadline or math.inf)
            else:
                self._phase(self._budget.deadline or math.inf, math.inf)
            failed = {task: error for task, error in self._unmeasurable.items() if self._states[task].winner is None}
            raise_if_all_mistaken(failed, len(self._states))
            if then:
                self._cancel()
                self._reconsider(then(), deadline or math.inf)
        except KeyboardInterrupt:
            for task, state in self._states.items():  # the winners of earlier phases have passed the full gate
                if state.winner is not None and task not in self._reported:
                    self._report(task)
            raise
        finally:
            self._cancel()
            self._studies.close()
        return [state.result(self._bench.timing) for state in self._states.values()]

    @property
    def _has_phases(self) -> bool:
        """If so, a task may have several finals, and its result is reported only at the end."""
        return self._budget.deadline is not None and not self._budget.least_trials

    def explore(self, shown: Sequence[TaskState]) -> None:
        """As `run`, but with no finals and so no results. It ends when the budget's trials or its time are spent.

        The listener's progress goes on showing the `shown` tasks, which are those that the user asked for.
        """
        deadline = self._budget.deadline or math.inf
        try:
            while time.monotonic() < deadline and (
                self._trials or any(map(self._quota, self._open.keys() - self._spent))
            ):
                self._propose(late=False)
                self._collect()
                self._listener.tick(shown)
        finally:
            self._cancel()
            self._studies.close()

    def states(self) -> list[TaskState]:
        return list(self._states.values())

    def trials(self) -> list[Trial]:
        return [trial for state in self._states.values() for trial in state.trials.values()]

    def _cancel(self) -> None:
        for future in [*self._trials, *self._finals]:
            future.cancel()
        self._trials, self._finals, self._in_flight = {}, {}, Counter()

    def _reconsider(self, trials: Iterable[Trial], deadline: float) -> None:
        """Adds trials that were made elsewhere, as far as the budget allows, and holds new finals where one leads."""
        won = {task: (state.best_us, len(state.trials)) for task, state in self._states.items() if state.winner}
        for trial in (trial for trial in trials if trial.task in won and self._quota(trial.task) != 0):
            if key_of(trial.config) not in (state := self._states[trial.task]).trials and state.may_try(trial.config):
                state.add(trial.config, trial.measurement)
                self._studies.recall(trial)
        changed = {task: self._states[task] for task in won if len(self._states[task].trials) > won[task][1]}
        self._open = {task: state for task, state in changed.items() if state.best_us * _WORTH_FINALS < won[task][0]}
        self._spent.update(self._open)
        reported = set(() if self._has_phases else self._open)  # as their finals end
        self._phase(math.inf, deadline)
        for task in changed.keys() - reported:
            self._report(task)

    def _start_given_configs(self) -> None:
        for task, state in self._states.items():
            if state.problem.default and not self._budget.gates_default:
                state.certified.add(key_of(state.problem.default))
            offered = state.problem.default, *state.problem.in_use, *state.problem.first, *self._first
            given = {key_of(c): c for c in offered if c and state.may_try(c)}
            if self._budget.tries_all_first:
                state.untuned = [config for config in (state.problem.default, *state.problem.first) if config]
            required = state.problem.default, *state.untuned
            self._awaited[task] = {key for key, config in given.items() if config in (*required, *state.problem.in_use)}
            for key, config in given.items():
                if key not in state.trials and (config in required or self._quota(task) != 0):
                    self._studies.enqueue(task, config)
                    self._submit(task, config)

    def _run_until_settled(self) -> None:
        """Ends by trying each task's leader on the others, since one that closed early has not met those found later.

        Those trials go between the last finals, so that the results which they change are recorded meanwhile.
        """
        while self._open:
            self._step(late=False)
        passed = {task: state for task, state in self._states.items() if state.curve}
        best_us = {task: state.best_us for task, state in passed.items()}
        leaders = (state.winner or state.ranked()[0].config for state in passed.values())
        for config in [*{key_of(leader): leader for leader in leaders}.values()][-_MAX_SHARED:]:
            for task, state in passed.items():
                if key_of(config) not in state.trials and state.may_try(config) and task not in self._unmeasurable:
                    self._studies.enqueue(task, config)
                    self._submit(task, config)
        while self._trials:
            self._step(late=False)
        improved = {task: state for task, state in passed.items() if state.best_us * _WORTH_FINALS < best_us[task]}
        for task, counted in list(self._reported.items()):
            if task not in improved and counted < len(self._states[task].trials):
                self._report(task)
        self._phase(math.inf, math.inf)
        self._open = {task: state for task, state in improved.items() if task not in self._unmeasurable}
        self._spent.update(self._open)
        self._phase(math.inf, math.inf)

    def _run_until(self, deadline: float) -> None:
        """Searches in phases, each closed by finals. Later finals are cut short unless they have much to gain."""
        total = deadline - time.monotonic()
        stop = time.monotonic() + _FIRST_PHASE * total
        self._phase(stop, math.inf)
        closing = time.monotonic() - stop
        while (left := deadline - time.monotonic()) > _CLOSE_ENOUGH * total and len(self._spent) < len(self._states):
            self._open = {task: state for task, state in self._states.items() if task not in self._spent}
            dropped, self._dropped = self._dropped, []
            for task, config in dropped:  # their studies still wait for them
                if task in self._open:
                    self._submit(task, config)
            self._phase(deadline - min(closing, left * 0.7), deadline)
        for task, state in self._states.items():
            if state.winner is not None or task not in self._unmeasurable:
                self._report(task)

    def _phase(self, stop: float, give_up: float) -> None:
        """Tries configs until `stop`, and runs finals until they end or `give_up`."""
        while self._open or self._finals:
            undecided = chain(self._open, (task for task, _ in self._finals.values()))
            if time.monotonic() >= give_up and not any(self._states[task].needs_finals for task in undecided):
                return
            self._step(late=time.monotonic() >= stop)

    def _step(self, late: bool) -> None:
        if not self._budget.needs_agreement or self._authors_agree():
            for task in [task for task in self._open if self._should_close(task, late)]:
                self._close(task)
        self._anticipate()
        self._propose(late)
        self._collect()
        self._listener.tick(self.states())

    def _authors_agree(self) -> bool:
        """False until each task has tried them. If they disagree at one, all are given up: a pin serves other shapes.

        The gate rejects a right config that lays out partial sums in another way, so the fastest may never be timed.
        """
        unchecked = {task: state for task, state in self._open.items() if task not in self._agreed}
        for task, state in unchecked.items():
            if not self._awaited[task].intersection(map(key_of, state.untuned)) <= state.trials.keys():
                return False
        if disputed := next(filter(None, (state.disputed for state in unchecked.values())), None):
            reason = (
                f"its author's configs with {text_of(disputed)} give other results than the one that was captured, "
                "so it is left as it was. tuner capture runs its autotuner, and tuner search can then tune its choice"
            )
            for task in list(self._open):
                self._give_up(task, Unmeasurable(reason))
            return False
        self._agreed.update(unchecked)
        return True

    def _quota(self, task: Task) -> int | None:
        limit = self._budget.trials
        return None if limit is None else max(0, limit - len(self._states[task].trials) - self._in_flight[task])

    def _left(self, task: Task, late: bool) -> int | None:
        """How many more trials may start now. When it is late, only a task that has too few gets any."""
        made, quota, least = len(self._states[task].trials), self._quota(task), self._budget.least_trials
        if not late or not (made or least):
            return quota
        lacking = max(0, least - made - self._in_flight[task])
        return lacking if quota is None else min(quota, lacking)

    def _should_close(self, task: Task, late: bool) -> bool:
        state, in_flight = self._states[task], self._in_flight[task]
        if self._quota(task) == 0 and not in_flight:
            self._spent.add(task)
        if task in self._spent:
            return True
        if not self._awaited[task] <= state.trials.keys():
            return False
        if late and len(state.trials) >= self._budget.least_trials:
            return bool(state.curve) or (bool(state.trials) and not in_flight)
        if self._budget != Budget():
            return False
        return self._studies.scheduler.settled(task) if state.curve else len(state.trials) >= _MAX_FAILURES

    def _anticipate(self) -> None:
        """The full gate needs new binaries, and at the end of a search nothing else would fill the wait for them."""
        for task in self._open.keys() - self._anticipated:
            if self._studies.scheduler.settling(task):
                self._anticipated.add(task)
                for trial in self._states[task].ranked()[:_FAVOURITES]:
                    self._bench.anticipate(task, trial.config)

    def _propose(self, late: bool) -> None:
        quota = {task: left for task in self._open if (left := self._left(task, late)) != 0}
        idle, capacity = not self._trials, self._bench.capacity()
        if not quota or not capacity.trials:
            return
        proposals = self._studies.ask(quota, capacity)
        for task, config in proposals:
            self._submit(task, config)
        if idle and not proposals and capacity.new_configs:
            self._spent.update(quota)

    def _submit(self, task: Task, config: Config) -> None:
        future = self._bench.trial(task, config)
        self._trials[future] = task, config
        self._in_flight[task] += 1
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
        self._in_flight[task] -= 1
        try:
            self._record(task, config, future.result())
        except Unmeasurable as error:
            self._give_up(task, error)

    def _record(self, task: Task, config: Config, measurement: Measurement) -> None:
        self._states[task].add(config, measurement)
        trial = Trial(task, config, measurement)
        self._listener.trial(trial)
        self._studies.tell(trial)

    def _close(self, task: Task) -> None:
        state = self._open.pop(task)
        self._agreed.discard(task)
        self._drop_trials(task)  # a slow compile or a hang must not hold up the finals

        def reject(config: Config, measurement: Measurement) -> None:
            self._record(task, config, measurement)
            if state.winner == config:  # an earlier phase's winner
                state.outcome = None

        self._advance(task, finals(self._bench, state, reject), None)

    def _drop_trials(self, task: Task) -> None:
        for future in [future for future, (owner, _) in self._trials.items() if owner == task]:
            if future.cancel() or isinstance(future.exception(), Unmeasurable):
                self._dropped.append(self._trials.pop(future))
                self._in_flight[task] -= 1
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
        self._states[task].conclude(Result(task, "failed", reason=str(error)))

    def _finish(self, task: Task, outcome: Result) -> None:
        self._states[task].conclude(outcome)
        if not self._has_phases:
            self._report(task)

    def _report(self, task: Task) -> None:
        self._reported[task] = len(self._states[task].trials)
        self._listener.result(self._states[task].result(self._bench.timing))
