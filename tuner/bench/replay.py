"""A bench that looks measurements up in a recorded landscape."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tuner.bench.interface import Bench, Capacity, Problem, Race
from tuner.core.domain import Domain, Rows
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Config, Task, Value, text_of

T = TypeVar("T")

_MAX_BATCH = 4


class TableDomain(Domain):
    """The configs of a table. It holds nothing else, and sorts them, since a file's order may follow its latencies."""

    def __init__(self, configs: Sequence[Config]) -> None:
        super().__init__({name: tuple(sorted({c[name] for c in configs}, key=_order)) for name in configs[0]})
        columns = [[at[c[name]] for c in configs] for name, at in zip(self.values, self._positions, strict=True)]
        self._rows = np.unique(np.array(columns, np.int32).reshape(-1, len(configs)).T, axis=0)
        self._listed = {row.tobytes() for row in self._rows}

    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        return np.array([row.tobytes() in self._listed for row in rows.astype(np.int32)], bool)

    def candidates(self, limit: int, rng: np.random.Generator) -> tuple[Rows, bool]:
        if len(self._rows) > limit:
            return self._rows[rng.choice(len(self._rows), limit, replace=False)], False
        return self._rows.copy(), True


class ReplayBench(Bench):
    timing = "replay"
    rounds = 0

    def __init__(self, trials: Iterable[Trial]) -> None:
        by_task: dict[Task, list[Trial]] = {}
        for trial in trials:
            by_task.setdefault(trial.task, []).append(trial)
        self.problems = [
            Problem(task, TableDomain([trial.config for trial in by_task[task]]))
            for task in sorted(by_task, key=lambda t: (t.kernel, t.gpu, t.dtype, list(map(_order, t.shape.values()))))
        ]
        # No more than a kernel has tasks, so that each proposal can rest on all of its task's earlier results.
        self._batch = min([_MAX_BATCH, *Counter(task.kernel for task in by_task).values()])
        self._names = {problem.task: list(problem.domain.values) for problem in self.problems}
        self._table = {
            task: {self._key(task, trial.config): trial.measurement for trial in own} for task, own in by_task.items()
        }

    def optimum(self, task: Task) -> float | None:
        """The task's least latency, or None if every config fails."""
        return min((m.latency_us for m in self._table[task].values() if m.latency_us is not None), default=None)

    def capacity(self) -> Capacity:
        return Capacity(self._batch, self._batch)

    def trial(self, task: Task, config: Config) -> Future[Measurement]:
        found = self._table[task].get(self._key(task, config))
        return _done(found or Measurement("compile_error", f"the landscape has no row for {text_of(config)}"))

    def race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Future[Race]:
        found = [self.trial(task, config).result() for config in configs]
        samples = [[] if m.latency_us is None else [m.latency_us] * max(rounds, 1) for m in found]
        return _done(Race(samples, {i: m for i, m in enumerate(found) if not m.ok}))

    def check(self, task: Task, config: Config) -> Future[Measurement]:
        return self.trial(task, config)

    def _key(self, task: Task, config: Config) -> tuple[Value, ...]:
        return tuple(map(config.get, self._names[task]))


def _order(value: Value) -> tuple[int, float, str]:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
