"""What is known about one task so far."""

import math
from dataclasses import replace

from tuner.bench.interface import Problem
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Rejection, Result
from tuner.core.task import Config, Key, key_of

# With more of its trials than this taken on an unwell card, the finalists may be the wrong ones.
_DOUBTFUL_SHARE = 0.25


class TaskState:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.trials: dict[Key, Trial] = {}
        self.reused = 0
        self.curve: list[tuple[int, float]] = []
        self.certified: set[Key] = set()  # passed the full gate
        self.outcome: Result | None = None  # of the latest finals

    def may_try(self, config: Config) -> bool:
        domain = self.problem.domain
        row = domain.encode(config)
        return config == self.problem.default or (row is not None and bool(domain.allows(row[None])[0]))

    def add(self, config: Config, measurement: Measurement) -> None:
        """A later verdict on a config replaces the earlier one."""
        self.trials[key_of(config)] = Trial(self.problem.task, config, measurement)
        latency = measurement.latency_us
        if latency is not None and (not self.curve or latency < self.curve[-1][1]):
            self.curve.append((len(self.trials), latency))

    @property
    def best_us(self) -> float:
        return min((t.measurement.latency_us or math.inf for t in self.trials.values()), default=math.inf)

    def ranked(self) -> list[Trial]:
        """The configs that have passed, fastest first."""
        passed = (trial for trial in self.trials.values() if trial.measurement.ok)
        return sorted(passed, key=lambda trial: trial.measurement.latency_us or 0.0)

    def result(self, timing: str) -> Result:
        assert self.outcome is not None
        verdicts = [(trial.config, trial.measurement) for trial in self.trials.values()]
        rejected = [Rejection(config, m.status, m.reason or m.status) for config, m in verdicts if not m.ok]
        doubtful = sum(m.ok and m.doubtful for _, m in verdicts)
        warning = self.outcome.warning
        if doubtful > _DOUBTFUL_SHARE * len(verdicts):
            warning = warning or f"the card was unwell for {doubtful} of {len(verdicts)} trials"
        counts = {"trials": len(verdicts), "reused": self.reused, "rejected": rejected, "curve": list(self.curve)}
        return replace(self.outcome, timing=timing, flops=self.problem.flops, warning=warning, **counts)  # type: ignore[arg-type]
