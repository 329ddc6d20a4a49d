"""`tuner check` and `tuner.check`: the full gate without a search."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.api import options
from tuner.api.capture import left_alone
from tuner.api.observer import Observer
from tuner.bench.cards import choose_card
from tuner.bench.interface import Problem, Unmeasurable, raise_if_all_mistaken
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import Workload, load_workload
from tuner.core.errors import TunerError
from tuner.core.goal import Goal
from tuner.core.measurement import Trial
from tuner.core.result import Rejection, Result
from tuner.core.task import Config, key_of
from tuner.workload.targets import read_plan

_MAX_CONFIGS = 20_000  # of one shape; a full gate takes a tenth of a second or more


def check(
    target: str,
    gpu: str,
    shapes: options.Shapes,
    dtypes: Any,
    exhaustive: bool,
    seed: int,
    timeout: float | None,
    jobs: int | None,
    observer: Observer,
) -> list[Result]:
    """One result for each shape, which lists the configs that failed. Nothing is timed or stored."""
    options.check_card_options(gpu, seed, timeout, jobs)
    card = choose_card(gpu)
    for line in left_alone(target):
        observer.note(line)
    plan = read_plan(target, card.gpu.arch, options.listed_shapes(shapes), None, options.listed(dtypes))
    results = []
    with WorkerPool(card, timeout, seed, jobs) as pool:
        untimed = [replace(job, goal=Goal(bitwise=plan.goal.bitwise)) for job in plan.jobs]
        for workload in [load_workload(pool, job) for job in untimed]:
            observer.note(f"Checking {workload.description.name} on {card.gpu.name}")
            results += _check_workload(pool, workload, exhaustive, observer)
    return results


def _check_workload(pool: WorkerPool, workload: Workload, exhaustive: bool, observer: Observer) -> list[Result]:
    """Gates the config that a call would use, or a config file's own, and with `exhaustive` all the others."""
    description = workload.description
    is_of_calls = not (exhaustive or description.captured or any(problem.first for problem in workload.problems))
    if is_of_calls and pool.ask("reads_bitwise_file", description.target):
        description = replace(description, origin=replace(description.origin, bitwise=True))
    bench = LocalBench(pool, description, gradients=True)
    results = {task: Result(task, "failed", reason=reason) for task, reason in workload.refused.items()}
    started, trials = [], []
    for problem in workload.problems:
        chosen, warnings = pool.ask("chosen", description.target, problem.task)
        for text in warnings:
            observer.warn(text)
        chosen = problem.first[0] if problem.first and not description.captured else chosen
        if isinstance(chosen, str) and not exhaustive:
            results[problem.task] = Result(problem.task, "failed", reason=chosen)
            continue
        chosen = None if isinstance(chosen, str) else chosen
        configs = {key_of(c): c for c in [chosen, *(_every_config(problem) if exhaustive else ())] if c}
        started.append((problem.task, chosen, [(c, bench.check(problem.task, c)) for c in configs.values()]))
    errors = {}
    for task, chosen, checks in started:
        try:
            own = [Trial(task, config, future.result()) for config, future in checks]
        except Unmeasurable as error:
            results[task], errors[task] = Result(task, "failed", reason=str(error)), error
            continue
        trials += own
        rejected = [Rejection(t.config, m.status, m.reason or m.status) for t in own if not (m := t.measurement).ok]
        results[task] = Result(task, "failed" if rejected else "ok", chosen, trials=len(own), rejected=rejected)
    raise_if_all_mistaken(errors, len(workload.tasks))
    if exhaustive:
        observer.tried(trials)
    return [results[task].for_goal(bench.goal) for task in workload.tasks]


def _every_config(problem: Problem) -> Sequence[Config | None]:
    rows, complete = problem.domain.candidates(_MAX_CONFIGS, np.random.default_rng(0))
    if not complete:
        raise TunerError(f"{problem.task} has too many configs to check them all; the limit is {_MAX_CONFIGS:,}")
    return [problem.default, *map(problem.domain.decode, rows)]
