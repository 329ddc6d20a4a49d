"""The full gate without a search."""

from collections.abc import Callable, Sequence

import numpy as np

from tuner.bench.interface import Problem, Unmeasurable, raise_if_all_mistaken
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import Workload
from tuner.core.errors import TunerError
from tuner.core.measurement import Trial
from tuner.core.result import Rejection, Result
from tuner.core.task import Config, key_of

_MAX_CONFIGS = 20_000  # of one shape; a full gate takes a tenth of a second or more


def check_workload(
    pool: WorkerPool, workload: Workload, exhaustive: bool, warn: Callable[[str], None]
) -> tuple[list[Result], list[Trial]]:
    """Gates the config that a call would use, or a config file's own, and with `exhaustive` all the others."""
    bench = LocalBench(pool, workload.description)
    results = {task: Result(task, "failed", reason=reason) for task, reason in workload.refused.items()}
    started, trials = [], []
    for problem in workload.problems:
        chosen, warnings = pool.ask("chosen", workload.description.target, problem.task)
        for text in warnings:
            warn(text)
        chosen = problem.first[0] if problem.first and not workload.description.captured else chosen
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
    return [results[task] for task in workload.tasks], trials


def _every_config(problem: Problem) -> Sequence[Config | None]:
    rows, complete = problem.domain.candidates(_MAX_CONFIGS, np.random.default_rng(0))
    if not complete:
        raise TunerError(f"{problem.task} has too many configs to check them all; the limit is {_MAX_CONFIGS:,}")
    return [problem.default, *map(problem.domain.decode, rows)]
