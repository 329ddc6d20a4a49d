"""A result as it is stored, with what is needed to tell it from others."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

from tuner.core.choice import Choice, Sample
from tuner.core.explanation import Contender, Edge, Launch
from tuner.core.files import check_format
from tuner.core.result import USUAL_COMPILER_OPTIONS, Origin, Rejection, Result
from tuner.core.task import Task

FORMAT = 1
_RESULT_KEYS = {field.name for field in fields(Result)} - {
    "task",
    "rejected",
    "intervals",
    "curve",
    "contenders",
    "edges",
    "choice",
    "samples",
}


@dataclass(frozen=True)
class Run:
    id: str  # unique, and sorts by the time of recording
    search_id: str
    origin: Origin
    result: Result
    rejected_omitted: int = 0  # rejections that did not fit in MLflow
    mlflow_id: str | None = None  # once it is delivered

    @property
    def recorded_ms(self) -> int:
        return int(self.id.partition("-")[0]) // 10**6

    @property
    def slot(self) -> str:
        """Equal for runs of which the newest supersedes the others."""
        origin = self.origin
        key = [origin.template, origin.source, origin.triton, origin.timing, self.result.task.key]
        if origin.compiler_options != USUAL_COMPILER_OPTIONS:  # so that runs recorded without them keep their slots
            key.append(origin.compiler_options)
        key += [word for word in origin.goal.words if word != origin.timing]
        return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "id": self.id,
            "search_id": self.search_id,
            "origin": vars(self.origin),
            "result": self.result.to_json(),
            "rejected_omitted": self.rejected_omitted,
        }

    @classmethod
    def from_json(cls, data: Any, mlflow_id: str | None = None) -> "Run":
        """Raises one of `DAMAGE` for what `to_json` did not write, or `TunerError` for a newer format."""
        check_format("it", data["format"], FORMAT)
        result = result_from_json(data["result"])
        origin = _known(Origin, {key: tuple(v) if isinstance(v, list) else v for key, v in data["origin"].items()})
        return cls(data["id"], data["search_id"], origin, result, data["rejected_omitted"], mlflow_id)


def result_from_json(stored: Any) -> Result:
    return Result(
        Task(stored["kernel"], stored["gpu"], stored["dtype"], stored["shape"]),
        rejected=[Rejection(item["config"], item["status"], item["reason"]) for item in stored["rejected"]],
        intervals={key: (low, high) for key, (low, high) in stored["intervals"].items()},
        curve=[(number, latency) for number, latency in stored["curve"]],
        contenders=[
            _known(Contender, item | {"launches": [_known(Launch, launch) for launch in item["launches"]]})
            for item in stored.get("contenders", ())
        ],
        edges=[_known(Edge, item) for item in stored.get("edges", ())],
        choice=_known(Choice, stored["choice"]) if stored.get("choice") else None,
        samples=[_known(Sample, s | {"timings": list(map(tuple, s["timings"]))}) for s in stored.get("samples", ())],
        **{key: value for key, value in stored.items() if key in _RESULT_KEYS},
    )


def _known(kind: Any, stored: dict[str, Any]) -> Any:
    """Leaves out the keys that a later version has added."""
    return kind(**{key: value for key, value in stored.items() if key in kind.__dataclass_fields__})


DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class ProgramRun:
    """A verdict on a whole program. The tuner never reads one back."""

    id: str  # as a `Run`'s
    name: str
    metrics: dict[str, float]
    tags: dict[str, str]

    @property
    def recorded_ms(self) -> int:
        return int(self.id.partition("-")[0]) // 10**6

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}

    @classmethod
    def from_json(cls, data: Any) -> "ProgramRun":
        check_format("it", data["format"], FORMAT)
        return cls(data["id"], data["name"], dict(data["metrics"]), dict(data["tags"]))
