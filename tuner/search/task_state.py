"""What is known about one task so far."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tuner.bench.interface import Problem
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Rejection, Result
from tuner.core.task import Config, Key, key_of

# With more of its trials than this taken on an unwell card, the finalists may be the wrong ones.
DOUBTFUL_SHARE = 0.25
_CLEARLY_FASTER = 1.1  # one timing is usually within 7%


class TaskState:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.trials: dict[Key, Trial] = {}
        self.reused = 0
        self.curve: list[tuple[int, float]] = []  # (trial number, latency) of each new best
        self.certified: set[Key] = set()  # passed the full gate
        self.outcome: Result | None = None  # of the latest finals
        self.untuned: Sequence[Config] = ()  # the configs of an author's autotuner that did not run in the capture

    def may_try(self, config: Config) -> bool:
        domain = self.problem.domain
        row = domain.encode(config)
        return config == self.problem.default or (row is not None and bool(domain.allows(row[None])[0]))

    def add(self, config: Config, measurement: Measurement) -> None:
        """A later verdict on a config replaces the earlier one."""
        revised = key_of(config) in self.trials
        self.trials[key_of(config)] = trial = Trial(self.problem.task, config, measurement)
        if revised:
            self.curve = []
        for number, each in enumerate(self.trials.values(), 1) if revised else [(len(self.trials), trial)]:
            if (latency := each.measurement.latency_us) is not None and latency < self.best_us:
                self.curve.append((number, latency))

    def conclude(self, outcome: Result) -> None:
        """A failure does not replace a winner that passed the full gate, and has not been rejected since."""
        if outcome.status == "ok" or self.winner is None:
            self.outcome = outcome

    @property
    def default(self) -> Config | None:
        """The config that a winner has to beat. An autotuner that did not run would have chosen its fastest."""
        tried = (self.trials.get(key_of(config)) for config in self.untuned)
        passed = [trial for trial in tried if trial and trial.measurement.ok]
        return min(passed, key=_latency).config if passed else self.problem.default

    @property
    def disputed(self) -> Config:
        """The values of an autotuner that did not run which gave other results than the default, whenever tried."""
        tried = [trial for config in self.untuned if (trial := self.trials.get(key_of(config)))]
        passed = {item for trial in tried if trial.measurement.ok for item in key_of(trial.config)}
        wrong = (trial.config for trial in tried if passed and trial.measurement.status == "wrong")
        return dict(item for config in wrong for item in key_of(config) if item not in passed)

    @property
    def winner(self) -> Config | None:
        return self.outcome.config if self.outcome else None

    @property
    def best_us(self) -> float:
        return self.curve[-1][1] if self.curve else math.inf

    @property
    def needs_finals(self) -> bool:
        """Whether it has had none, or a trial is clearly faster than their winner's."""
        won = self.trials.get(key_of(self.winner)) if self.winner else None
        winner_us = won.measurement.latency_us if won else None
        return self.outcome is None or self.best_us * _CLEARLY_FASTER < (winner_us or math.inf)

    def ranked(self) -> list[Trial]:
        """The configs that have passed, fastest first."""
        passed = (trial for trial in self.trials.values() if trial.measurement.ok)
        return sorted(passed, key=_latency)

    def result(self, timing: str) -> Result:
        assert self.outcome is not None
        verdicts = [(trial.config, trial.measurement) for trial in self.trials.values()]
        rejected = [Rejection(config, m.status, m.reason or m.status) for config, m in verdicts if not m.ok]
        doubtful = sum(m.ok and m.doubtful for _, m in verdicts)
        warning = self.outcome.warning
        if doubtful > DOUBTFUL_SHARE * len(verdicts):
            warning = warning or f"the card was unwell for {doubtful} of {len(verdicts)} trials"
        counts = {"trials": len(verdicts), "reused": self.reused, "rejected": rejected, "curve": list(self.curve)}
        outcome = replace(self.outcome, flops=self.problem.flops, backward=list(self.problem.backward))
        return replace(outcome, timing=timing, weight=self.problem.weight, warning=warning, **counts)  # type: ignore[arg-type]


def _latency(trial: Trial) -> float:
    return trial.measurement.latency_us or 0.0
