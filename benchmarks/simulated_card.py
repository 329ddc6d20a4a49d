"""A bench that plays a landscape in virtual time, as a card fed by compile workers would. Its figures are simulated."""

import heapq
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.bench.interface import Capacity, Problem
from tuner.bench.replay import ReplayBench
from tuner.core.measurement import Trial
from tuner.core.task import Key, Task, key_of
from tuner.search.studies import Studies

# As measured on an H100 whose 16 cores were all busy.
WORKERS, QUEUE, TRIAL_S = 14, 48, 0.007
CLOSING_S = 0.3  # a task's finals and full gate
COMPILE_FACTOR = 2.0  # a worker's whole job, over the recorded compile time
NOISE = 0.015  # of one timing
FINALISTS = 8
TICK_S = 0.02


@dataclass(frozen=True)
class Outcome:
    shares: list[float]  # of the optimum, for each task
    seconds: float  # virtual; the sampler's own CPU time is real
    trials: int
    compiles: int
    longest_ask_s: float


def simulate(bench: ReplayBench, problems: Sequence[Problem], studies: Studies, seed: int) -> Outcome:
    """Searches until every task has settled. The finals then pick the truly best of the apparently best."""
    rng = np.random.default_rng(seed)
    compiled_at: dict[Key, float] = {}
    waiting: list[tuple[float, int, Trial]] = []  # by when the binary is ready
    timings: dict[Task, list[tuple[float, float]]] = {problem.task: [] for problem in problems}
    quota: dict[Task, int | None] = dict.fromkeys(timings)
    started: Counter[Task] = Counter()
    now = gpu_free = longest = 0.0
    while quota:
        clock = time.process_time()
        compiling = sum(ready > now for ready in compiled_at.values())
        batch = studies.ask(quota, Capacity(QUEUE - len(waiting), max(0, WORKERS - compiling)))
        longest = max(longest, spent := time.process_time() - clock)
        now += spent
        if not batch and not waiting:
            break
        for task, config in batch:
            found = bench.trial(task, config).result()
            ready = compiled_at.setdefault(key_of(config), now + COMPILE_FACTOR * (found.compile_s or 0.3))
            started[task] += 1
            heapq.heappush(waiting, (max(ready, now), started.total(), Trial(task, config, found)))
        now = max(now, min(now + TICK_S, max(gpu_free, waiting[0][0]) + TRIAL_S))
        while waiting and (done := max(gpu_free, waiting[0][0]) + TRIAL_S) <= now:
            gpu_free, trial = done, heapq.heappop(waiting)[2]
            if latency := trial.measurement.latency_us:
                seen = latency * float(np.exp(rng.normal(0, NOISE)))
                timings[trial.task].append((seen, latency))
                trial = replace(trial, measurement=replace(trial.measurement, latency_us=seen))
            studies.tell(trial)
        for task in [task for task in quota if timings[task] and studies.scheduler.settled(task)]:
            del quota[task]
            gpu_free = max(gpu_free, now) + CLOSING_S
    winners = {
        task: min((true for _, true in sorted(own)[:FINALISTS]), default=np.inf) for task, own in timings.items()
    }
    shares = [(bench.optimum(task) or 0) / latency for task, latency in winners.items()]
    return Outcome(shares, max(now, gpu_free), started.total(), len(compiled_at), longest)
