"""A bench that plays a landscape in virtual time, as a card fed by compile workers would. Its figures are simulated.

The search loop, the finals and the sampler are the real ones, and the CPU time that they take passes on the clock too.
"""

import heapq
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from tuner.bench.interface import Bench, Capacity, Problem, Race
from tuner.bench.replay import ReplayBench
from tuner.core.measurement import Measurement
from tuner.core.task import Config, Task, text_of
from tuner.search.loop import Budget, Listener, Search
from tuner.search.studies import Studies

# As traced in `tuner search matmul` on an H200 whose 16 cores were all busy.
WORKERS, SPARE_BUILDS, QUEUE = 14, 2, 48
START_S = 1.0  # from the first compile until the card has every task's inputs
TRIAL_S, RACE_S, CHECK_S = 0.0043, 0.044, 0.13  # a task's finals have two or three races
COMPILE_FACTOR = 1.1  # a worker's whole job, over the recorded compile time
USUAL_COMPILE_S = 0.38  # where none was recorded
NOISE = 0.015  # of one timing


@dataclass(frozen=True)
class Outcome:
    shares: list[float]  # of the optimum, for each task
    compiling_s: float  # until the last compile ends
    seconds: float  # until the last full gate ends
    cpu_s: float  # real
    trials: int
    compiles: int


class SimulatedCard(Bench):
    timing, rounds = "cold", 8

    def __init__(self, landscape: ReplayBench, seed: int) -> None:
        self._landscape, self._rng = landscape, np.random.default_rng(seed)
        self.now, self._cpu = 0.0, time.process_time()
        self.compiles: list[float] = []  # when each ends
        self._built_at: dict[str, float] = {}
        self._workers_free, self._card_free = [0.0] * WORKERS, START_S
        self._events: list[tuple[float, int, Callable[[], bool]]] = []  # each returns whether it finished a future
        self._order = count()
        self._trials: dict[Future[Any], float] = {}  # with the time at which the binary is ready

    def capacity(self) -> Capacity:
        """As `LocalBench` has it."""
        now = self._clock()
        builds = max(0, WORKERS + SPARE_BUILDS - sum(ready > now for ready in self.compiles))
        queued = sum(ready <= now for ready in self._trials.values())
        return Capacity(max(QUEUE - queued, builds if queued < 4 * QUEUE else 0), builds)

    def trial(self, task: Task, config: Config) -> Future[Measurement]:
        found, ready = self._look_up(task, config), self._build(task, config)
        if found.latency_us:
            found = replace(found, latency_us=self._timings(found.latency_us, 1)[0])
        future = self._run(ready, TRIAL_S, found)
        self._trials[future] = ready
        future.add_done_callback(self._trials.pop)
        return future

    def race(self, task: Task, configs: Sequence[Config], rounds: int, baseline: bool) -> Future[Race]:
        samples = [self._timings(self._look_up(task, config).latency_us or 0, rounds) for config in configs]
        return self._run(self._clock(), RACE_S, Race(samples))

    def check(self, task: Task, config: Config) -> Future[Measurement]:
        return self._run(self._build(task, config, " for the gate"), CHECK_S, self._look_up(task, config))

    def anticipate(self, task: Task, config: Config) -> None:
        self._build(task, config, " for the gate")

    def wait(self) -> None:
        """Lets time pass until a future has finished, if one is pending."""
        self._clock()
        finished = False
        while self._events and (not finished or self._events[0][0] <= self.now):
            when, _, happen = heapq.heappop(self._events)
            self.now = max(self.now, when)
            finished |= happen()

    def _clock(self) -> float:
        before, self._cpu = self._cpu, time.process_time()
        self.now += self._cpu - before
        return self.now

    def _look_up(self, task: Task, config: Config) -> Measurement:
        return self._landscape.trial(task, config).result()

    def _timings(self, latency_us: float, rounds: int) -> list[float]:
        return (latency_us * np.exp(self._rng.normal(0, NOISE, rounds))).tolist()

    def _build(self, task: Task, config: Config, variant: str = "") -> float:
        """When the config's binary is ready. The full gate's other shapes take one more binary."""
        found, now = self._look_up(task, config), self._clock()
        names = [name + variant for name in (found.binary or text_of(config)).split("+")]
        if missing := [name for name in names if name not in self._built_at]:
            seconds = COMPILE_FACTOR * found.compile_s if found.compile_s else USUAL_COMPILE_S
            self.compiles.append(max(now, self._workers_free[0]) + seconds)
            heapq.heapreplace(self._workers_free, self.compiles[-1])
            self._built_at |= dict.fromkeys(missing, self.compiles[-1])
        return max(now, *map(self._built_at.__getitem__, names))

    def _run(self, ready: float, seconds: float, result: Any) -> Future[Any]:
        """The card takes its work in the order in which it becomes ready."""
        future: Future[Any] = Future()

        def start() -> bool:
            if not future.cancelled():
                self._card_free = max(self._card_free, ready) + seconds
                heapq.heappush(self._events, (self._card_free, next(self._order), finish))
            return False

        def finish() -> bool:
            if not future.cancelled():
                future.set_result(result)
            return not future.cancelled()

        heapq.heappush(self._events, (ready, next(self._order), start))
        return future


class _VirtualSearch(Search):
    def _collect(self) -> None:
        self._bench.wait()
        super()._collect()


def simulate(landscape: ReplayBench, problems: Sequence[Problem], studies: Studies, seed: int) -> Outcome:
    """A search with no budget."""
    card, started = SimulatedCard(landscape, seed), time.process_time()
    results = _VirtualSearch(card, problems, studies, Budget(), Listener()).run()
    winners = {r.task: landscape.trial(r.task, r.config).result().latency_us for r in results if r.config}
    shares = [(landscape.optimum(task) or 0) / latency for task, latency in winners.items()]
    cpu_s, trials = time.process_time() - started, sum(result.trials for result in results)
    return Outcome(shares, max(card.compiles), card.now, cpu_s, trials, len(card.compiles))
