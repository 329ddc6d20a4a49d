"""Trials in the store: one Optuna study for each task, source, Triton version and timing regime."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import JournalStorage
from optuna.trial import TrialState

from tuner.core.files import check_format
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Origin
from tuner.core.task import Task, Value, key_of
from tuner.search.journal_file import JournalFile

FORMAT = 1
FILE_NAME = "journal.log"

T = TypeVar("T", Origin, Task, Measurement)


def comparable(origin: Origin) -> tuple[str, ...]:
    """What two trials of a task must share for one to stand in for the other."""
    return origin.template, origin.source, origin.harness, origin.triton, origin.timing


class Journal:
    def __init__(self, store: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._path = store / FILE_NAME
        self._storage = JournalStorage(JournalFile(self._path))
        self._studies: dict[tuple[Origin, Task], optuna.Study] = {}

    def read(self, template: str | None = None) -> list[tuple[Origin, Trial]]:
        """The last verdict on each config of each study, oldest first."""
        dated = []
        for study in self._storage.get_all_studies():
            about = study.user_attrs.get("tuner")
            if about is None:  # someone else's study, or one whose creator was killed
                continue
            check_format(self._path, about.get("format"), FORMAT)
            origin, task = _revive(Origin, about["origin"]), _revive(Task, about["task"])
            if template in (None, origin.template):
                stored = self._storage.get_all_trials(self._storage.get_study_id_from_name(study.study_name), False)
                latest = {key_of(trial.params): trial for trial in stored if "status" in trial.user_attrs}
                for trial in latest.values():
                    measurement = _revive(Measurement, trial.user_attrs | {"latency_us": trial.value})
                    dated.append((trial.datetime_complete, origin, Trial(task, dict(trial.params), measurement)))
        return [(origin, trial) for _, origin, trial in sorted(dated, key=lambda item: item[0] or 0)]

    def add(self, origin: Origin, trial: Trial, values: Mapping[str, tuple[Value, ...]]) -> None:
        """Only finished trials are written, each as one line, so a killed search leaves none running.

        Each carries its own choices, so a study stays whole when its space is widened or reordered.
        """
        distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(listed if value in (listed := values.get(name, ())) else (*listed, value))
            for name, value in trial.config.items()
        }
        facts = {name: value for name, value in vars(trial.measurement).items() if value is not None}
        frozen = optuna.trial.create_trial(
            state=TrialState.COMPLETE if trial.measurement.ok else TrialState.FAIL,
            value=facts.pop("latency_us", None),
            params=trial.config,
            distributions=distributions,
            user_attrs=facts,
        )
        self._study(origin, trial.task).add_trial(frozen)

    def _study(self, origin: Origin, task: Task) -> optuna.Study:
        if (origin, task) not in self._studies:
            digest = hashlib.sha256(json.dumps([task.key, comparable(origin)]).encode()).hexdigest()[:12]
            study = optuna.create_study(
                storage=self._storage,
                study_name=f"{task} on {task.gpu} ({digest})",
                sampler=optuna.samplers.RandomSampler(),  # never asked, and the quickest to build
                direction="minimize",
                load_if_exists=True,
            )
            about = {"format": FORMAT, "origin": asdict(origin), "task": asdict(task)}
            if study.user_attrs.get("tuner") != about:
                study.set_user_attr("tuner", about)
            self._studies[origin, task] = study
        return self._studies[origin, task]


def _revive(kind: type[T], stored: dict[str, Any]) -> T:
    return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})
