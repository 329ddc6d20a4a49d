"""Every config of every task."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from tuner.bench.interface import Capacity, Problem
from tuner.core.errors import TunerError
from tuner.core.measurement import Trial
from tuner.core.task import Config, Key, Task, key_of
from tuner.search.strategy import Strategy

MAX_CONFIGS = 200_000  # per task: over an hour of compiling on 16 cores


class Exhaustive(Strategy):
    """Compiles a config through one task, and once that is done runs it on all the others."""

    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._left: dict[Key, dict[Task, None]] = {}  # who has yet to start each config
        self._names = {problem.task: list(problem.domain.values) for problem in problems}
        for problem in problems:
            rows, complete = problem.domain.candidates(MAX_CONFIGS, rng)
            if not complete:
                raise TunerError(
                    f"{problem.task} has too many configs to try them all (the limit is {MAX_CONFIGS:,}); "
                    "narrow the space, or use --trials or --time"
                )
            for row in rows:
                self._left.setdefault(key_of(problem.domain.decode(row)), {})[problem.task] = None
        # Shuffled, so that a search that is cut short leaves a fair sample, and slow compiles do not come together.
        keys = list(self._left)
        self._uncompiled = deque(keys[i] for i in rng.permutation(len(keys)))
        self._compiled: deque[Key] = deque()
        self._in_flight: dict[tuple[Task, Key], None] = {}

    def expect(self, task: Task, config: Config) -> None:
        self._left.get(key_of(config), {}).pop(task, None)
        self._in_flight[task, key_of(config)] = None

    def tell(self, trial: Trial) -> None:
        key = key_of(trial.config)
        self._left.get(key, {}).pop(trial.task, None)
        if (trial.task, key) in self._in_flight:
            del self._in_flight[trial.task, key]
            self._compiled.append(key)

    def ask(self, quota: Mapping[Task, int | None], room: Capacity) -> list[tuple[Task, Config]]:
        allowed = {task: room.trials if count is None else count for task, count in quota.items()}
        batch: list[tuple[Task, Config]] = []
        # A closed task may never report, and the others must not wait for it.
        for task, key in [started for started in self._in_flight if started[0] not in quota]:
            del self._in_flight[task, key]
            self._compiled.append(key)

        def start(key: Key, most: int) -> int:
            tasks = list(islice((task for task in self._left.get(key, ()) if allowed.get(task, 0) > 0), most))
            for task in tasks:
                allowed[task] -= 1
                values = dict(key)
                batch.append((task, {name: values[name] for name in self._names[task]}))
                self.expect(*batch[-1])
            return len(tasks)

        # Half of the room at most goes to compiles while compiled configs wait, so that neither side starves.
        compiles = min(room.new_configs, room.trials // 2 if self._compiled else room.trials)
        while self._uncompiled and len(batch) < compiles and any(allowed.values()):
            start(self._uncompiled.popleft(), 1)
        while self._compiled and (space := room.trials - len(batch)) > 0:
            if start(self._compiled[0], space) < space:
                self._compiled.popleft()
        while self._uncompiled and not self._in_flight and room.trials > 0 and any(allowed.values()):
            start(self._uncompiled.popleft(), 1)
        return batch

    def settled(self, task: Task) -> bool:
        return False
