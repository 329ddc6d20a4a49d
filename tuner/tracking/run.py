"""A result as it is stored, with what is needed to tell it from others."""

import hashlib
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tuner.core.files import check_format
from tuner.core.result import Origin, Rejection, Result
from tuner.core.task import Task
from tuner.workload.kernel_target import builtin_kernels

FORMAT = 1
_RESULT_KEYS = {field.name for field in fields(Result)} - {"task", "rejected", "intervals", "curve"}
_ORIGIN_KEYS = {field.name for field in fields(Origin)}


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
        """Equal for runs of which only the newest should stand."""
        origin = self.origin
        key = [origin.template, origin.source, origin.triton, origin.timing, self.result.task.key]
        return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]

    @property
    def is_builtin(self) -> bool:
        module = builtin_kernels().get(self.result.task.kernel, "").partition(":")[0]
        return module == self.origin.template.partition(":")[0]

    @property
    def home(self) -> str | None:
        """The file that sets this template apart from others of its `module:name`.

        A built-in is the same wherever it is installed, and a file that is gone may have moved to any other.
        """
        try:
            return self.origin.file if not self.is_builtin and Path(self.origin.file).is_file() else None
        except OSError:  # in a teammate's private folder
            return None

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
        stored = data["result"]
        result = Result(
            Task(stored["kernel"], stored["gpu"], stored["dtype"], stored["shape"]),
            rejected=[Rejection(item["config"], item["status"], item["reason"]) for item in stored["rejected"]],
            intervals={key: (low, high) for key, (low, high) in stored["intervals"].items()},
            curve=[(number, latency) for number, latency in stored["curve"]],
            **{key: value for key, value in stored.items() if key in _RESULT_KEYS},
        )
        origin = Origin(**{key: value for key, value in data["origin"].items() if key in _ORIGIN_KEYS})
        return cls(data["id"], data["search_id"], origin, result, data["rejected_omitted"], mlflow_id)


DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
