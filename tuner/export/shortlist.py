"""The configs that are worth timing on every shape, as ones that several shapes might share."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tuner.bench.interface import Problem
from tuner.core.measurement import Trial
from tuner.core.task import Config, Key, Task, key_of

_NEAR = 1.25  # a trial further behind its shape's best says nothing for its config

Allowed = Callable[[Task, Config], bool]


def shortlist(
    problems: Sequence[Problem], winners: Mapping[Task, Config], trials: Sequence[Trial], allowed: Allowed, size: int
) -> list[Config]:
    """Winners, defaults, then configs that came near the best on many shapes; more than `size` if rules need it."""
    best: dict[Task, float] = {}
    timed = [(trial, latency) for trial in trials if (latency := trial.measurement.latency_us)]
    for trial, latency in timed:
        best[trial.task] = min(latency, best.get(trial.task, latency))
    merit: dict[Key, float] = {}
    for trial, latency in timed:
        if (margin := _NEAR - latency / best[trial.task]) > 0:
            merit[key_of(trial.config)] = merit.get(key_of(trial.config), 0.0) + margin
    defaults = [problem.default for problem in problems if problem.default]
    configs = {key_of(config): config for config in (*(t.config for t, _ in timed), *defaults, *winners.values())}
    ranked = [
        *(key for key, _ in Counter(map(key_of, winners.values())).most_common()),
        *(key for key, _ in Counter(map(key_of, defaults)).most_common()),
        *sorted(merit, key=merit.__getitem__, reverse=True),
    ]
    chosen = [configs[key] for key in list(dict.fromkeys(ranked))[:size]]
    for task, winner in winners.items():
        if winner not in chosen and not any(allowed(task, config) for config in chosen):
            chosen.append(winner)
    return chosen
