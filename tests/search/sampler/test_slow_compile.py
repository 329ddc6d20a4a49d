"""Slow compiles, in virtual time."""

import heapq
import math
from itertools import count
from types import SimpleNamespace

import numpy as np

from tuner.bench.interface import Capacity, Problem
from tuner.core.domain import RuleDomain
from tuner.core.measurement import Measurement, Trial
from tuner.core.space import Space
from tuner.core.task import Task, key_of
from tuner.search.sampler.surrogate import SurrogateScheduler
from tuner.search.studies import Studies

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
SPACE = Space.parse({"a": SIZES, "b": SIZES, "c": [1, 2, 4], "order": ["m", "n"], "group": [1, 4]})
PROBLEMS = [Problem(Task("k", "card", "float16", {"N": n}), RuleDomain(SPACE, {"N": n})) for n in (4, 8, 32)]
WORKERS, SPARE, TRIAL_S = 14, 2, 0.01


def latency(task, config):
    away = math.log2(config["a"] / task.shape["N"]) ** 2 + math.log2(config["b"] / 16) ** 2 + (config["c"] != 2)
    return 1 + away / 12 + 0.05 * (config["order"] == "m") + 0.03 * (config["group"] == 1)


def binary_of(config):
    return "{a}-{b}-{c}".format(**config)


def simulate(monkeypatch, problems, compile_s):
    """As the loop and a local bench would. Returns the trials, and when the last task settled."""
    now, rng, numbers = 0.0, np.random.default_rng(0), count()
    monkeypatch.setattr("tuner.search.sampler.slow_compile.time", SimpleNamespace(monotonic=lambda: now))
    studies, quota = Studies(problems), dict.fromkeys(problem.task for problem in problems)
    cores, built, waiting, trials = [0.0] * WORKERS, {}, [], []

    def submit(task, config):
        if (binary := binary_of(config)) not in built:
            seconds = compile_s * rng.uniform(0.85, 1.15)
            built[binary] = max(now, heapq.heappop(cores)) + seconds, seconds
            heapq.heappush(cores, built[binary][0])
        found = Measurement("ok", latency_us=latency(task, config), binary=binary, compile_s=built[binary][1])
        heapq.heappush(waiting, (max(now, built[binary][0]), next(numbers), Trial(task, config, found)))

    while quota:
        compiling = sum(ready > now for ready, _ in built.values())
        batch = studies.ask(quota, Capacity(48, max(0, WORKERS + SPARE - compiling)))
        for choice in batch:
            submit(*choice)
        if not waiting:
            break
        now = max(now, min(now + compile_s / 20, waiting[0][0])) if not batch else now
        while waiting and waiting[0][0] <= now:
            if (trial := heapq.heappop(waiting)[2]).task in quota:
                now += TRIAL_S
                trials.append(trial)
                studies.tell(trial)
        quota = {task: None for task in quota if not studies.scheduler.settled(task)}
    return trials, now


def test_a_few_binaries_meet_every_task_and_option_and_the_search_ends_by_itself(monkeypatch):
    trials, seconds = simulate(monkeypatch, PROBLEMS, 55)
    binaries = {trial.measurement.binary for trial in trials}
    assert seconds < 300 and 42 <= len(binaries) <= 72  # of 192
    assert len({(trial.task, key_of(trial.config)) for trial in trials}) == len(trials) == len(binaries) * 3 * 4
    for problem in PROBLEMS:
        assert min(trial.measurement.latency_us for trial in trials if trial.task == problem.task) < 1.1


def test_quick_compiles_change_nothing(monkeypatch):
    ours, _ = simulate(monkeypatch, PROBLEMS[:1], 1)
    monkeypatch.setattr("tuner.search.sampler.optuna_sampler.SlowCompileScheduler", SurrogateScheduler)
    assert ours == simulate(monkeypatch, PROBLEMS[:1], 1)[0]
