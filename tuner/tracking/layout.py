"""A run as MLflow's params, metrics and tags.

People read and filter those. MLflow makes text of every param and refuses many names, so the tuner itself reads
only the `tuner.record.N` tags, which hold the whole run as JSON.
"""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile

from tuner.core.explanation import heaviest
from tuner.core.result import Rejection, Result
from tuner.core.task import Value, text_of
from tuner.core.why import entrants, findings, matters, named_contenders
from tuner.tracking.run import ProgramRun, Run

ID_TAG = "tuner.id"
SLOT_TAG = "tuner.slot"
RECORD_TAG = "tuner.record."
Records = dict[str, dict[str, str]]  # the record tags of each run, by MLflow's id

# Under MLflow's limits of 6,000 characters for a param, 8,000 for a tag and 250 for a key or a run's name.
_MAX_VALUE = 5000
_MAX_NAME = 240
# Every run is read by `show`, so each keeps only a sample of a long list. The journal has them all.
MAX_REJECTED_CHARACTERS = 6000
_RESOURCES = ("registers", "spills", "shared_bytes", "occupancy", "waves")


def name_of(run: Run) -> str:
    """Enough to tell apart the runs of a chart's legend."""
    task = run.result.task
    return _storable(", ".join([f"{task} on {task.gpu}", f"Triton {run.origin.triton}", *run.origin.goal.words]))[
        :_MAX_NAME
    ]


def params_of(run: Run) -> dict[str, str]:
    return {_key(name): _text(value) for name, value in (run.result.config or {}).items()}


def metrics_of(run: Run) -> list[tuple[str, float, int]]:
    """Each as (key, value, step)."""
    result, latency = run.result, run.result.latency_us
    values = {
        "latency_us": latency,
        "default_us": result.default_us,
        "baseline_us": result.baseline_us,
        "speedup_default": _ratio(result.default_us, latency),
        "speedup_baseline": _ratio(result.baseline_us, latency),
        "tflops": _ratio(result.flops, latency and latency * 1e6),
        "gbps": _ratio(result.traffic_bytes, latency and latency * 1e3),
        "energy_j": result.energy_j,
        "default_energy_j": result.default_energy_j,
        "baseline_energy_j": result.baseline_energy_j,
        "trials": result.trials,
        "reused": result.reused,
        "rejected": len(result.rejected),
    }
    for name, contender in named_contenders(result).items():
        launch, prefix = heaviest(contender.launches), "" if name == "winner" else f"{name.replace(' ', '')}."
        values |= {prefix + key: getattr(launch, key) for key in _RESOURCES}
        values[f"{prefix}ceiling_share"] = contender.ceiling_share
        values[f"{prefix}latency_us"] = contender.latency_us
    metrics = [(key, float(value), 0) for key, value in values.items() if value is not None]
    metrics += [("best_us", float(best), number) for number, best in _best_so_far(result).items()]
    return [metric for metric in metrics if math.isfinite(metric[1])]


def _best_so_far(result: Result) -> dict[int, float]:
    """By trial. MLflow joins points by straight lines, so each best also has a point at the last trial that it held."""
    ends = [number - 1 for number, _ in result.curve[1:]] + [result.trials]
    steps = zip(result.curve, ends, strict=False)
    return {number: best for (start, best), end in steps for number in (start, max(start, end))}


def tags_of(run: Run) -> dict[str, str]:
    result, task = run.result, run.result.task
    kept = _sample(result.rejected)
    omitted = len(result.rejected) - len(kept)
    causes = Counter(rejection.status for rejection in result.rejected)
    labels: dict[str, Value] = {
        "kernel": task.kernel,
        "gpu": task.gpu,
        "dtype": task.dtype,
        "shape": text_of(task.shape),
        **{f"shape.{name}": value for name, value in task.shape.items()},
        **{name: value for name, value in vars(run.origin).items() if value and isinstance(value, str)},
        "bitwise": run.origin.bitwise,
        "search_id": run.search_id,
        "status": result.status,
        "reason": result.reason,
        "warning": result.warning,
        "baseline": result.baseline_name,
        "why": " ".join(findings(result)) or None,
        "bound": result.bound,
        "at_limit": result.bound and result.at_limit,
        "edges": ", ".join(edge.parameter for edge in result.edges if matters(edge)) or None,
        **{f"{each.name.replace(' ', '')}.config": each.config for each in entrants(result)[1:]},
        "baseline_error": result.baseline_error,
        "rejected": ", ".join(f"{number} {cause}" for cause, number in causes.most_common()) or None,
        "rejected_omitted": omitted or None,
    }
    tags = {_key(name): _text(value) for name, value in labels.items() if value is not None}
    record = json.dumps(replace(run, result=replace(result, rejected=kept), rejected_omitted=omitted).to_json())
    for number, start in enumerate(range(0, len(record), _MAX_VALUE)):
        tags[f"{RECORD_TAG}{number}"] = record[start : start + _MAX_VALUE]
    return tags


def program_fields(run: ProgramRun) -> tuple[str, dict[str, str]]:
    """A verdict's name and tags."""
    return _storable(run.name)[:_MAX_NAME], {ID_TAG: run.id} | {_key(k): _text(v) for k, v in run.tags.items()}


def columns_of(run: Run) -> dict[str, str]:
    """The tags that tell runs apart in the runs table."""
    task = run.result.task
    labels: dict[str, Value] = {
        "kernel": task.kernel,
        "gpu": task.gpu,
        "dtype": task.dtype,
        "triton": run.origin.triton,
    }
    labels |= {f"shape.{name}": value for name, value in task.shape.items()}
    return {_key(name): _text(value) for name, value in labels.items()}


def run_from_tags(tags: Mapping[str, str], mlflow_id: str) -> Run:
    keys = takewhile(tags.__contains__, (f"{RECORD_TAG}{number}" for number in count()))
    return Run.from_json(json.loads("".join(tags[key] for key in keys)), mlflow_id)


def _sample(rejected: list[Rejection]) -> list[Rejection]:
    """As many as fit, in their order. Causes alternate, so that a rare one is kept beside a common one."""
    seen: Counter[str] = Counter()
    turns = []
    for position, rejection in enumerate(rejected):
        seen[rejection.status] += 1
        turns.append((seen[rejection.status], position))
    space, kept = MAX_REJECTED_CHARACTERS, []
    for _, position in sorted(turns):
        if (size := len(json.dumps(vars(rejected[position])))) <= space:
            space -= size
            kept.append(position)
    return [rejected[position] for position in sorted(kept)]


def _ratio(above: float | None, below: float | None) -> float | None:
    return float(f"{above / below:.4g}") if above and below else None  # the UI prints every digit


def _key(name: str) -> str:
    """The name if MLflow takes it, else a similar one that no other name maps to."""
    if re.fullmatch(rf"\w[\w.\- ]{{0,{_MAX_NAME}}}", name):
        return name
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return re.sub(r"^\W|[^\w.]", "_", name)[:_MAX_NAME] + f"-{digest}"


def _text(value: Value) -> str:
    return _storable(str(value).lower() if isinstance(value, bool) else str(value))[:_MAX_VALUE]


def _storable(text: str) -> str:
    """Databases refuse NUL and lone surrogates, which a compiler's message or a file's name may hold."""
    return text.encode(errors="replace").decode().replace("\0", "?")
