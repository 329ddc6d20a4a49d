"""What differs between two sets of results, shape by shape, and whether that is beyond noise."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tuner.analysis.regression import recorded_interval, recorded_time
from tuner.core.errors import TunerError
from tuner.core.goal import Goal
from tuner.core.gpu import name_matches
from tuner.core.result import FORMAT, Result
from tuner.core.stats import beyond_noise
from tuner.core.task import Key, Task, Value, key_of
from tuner.core.text import reading_order
from tuner.formats.capture import older_key
from tuner.formats.config_file import read_config_file
from tuner.tracking.run import Run
from tuner.tracking.selection import Selection
from tuner.workload.kernel_target import user_path

_RECENT = {"latest": -1, "previous": -2}
_TRITON = re.compile(r"(?:triton[-=: ]*)?(\d+\.\d[\w.+-]*)", re.IGNORECASE)
_LEAST_PREFIX = 4
_MAX_LISTED = 5
# Either way, for a time that came with no interval: one timing is usually within 7% of another.
_ASSUMED_SPREAD = 0.035

Verdict = Literal["faster", "slower", "same", "untimed", "fixed", "broken", "failed", "added", "removed"]


@dataclass(frozen=True)
class Side:
    kind: Literal["file", "gpu", "search", "triton"]
    name: str
    results: list[tuple[str | None, Result]]  # each with its template, if that is known
    triton: list[str]

    @property
    def gpus(self) -> list[str]:
        """A search with `--gpu all` has several."""
        return sorted({result.task.gpu for _, result in self.results})

    @property
    def gpu(self) -> str | None:
        return self.gpus[0] if len(self.gpus) == 1 else None


def read_side(text: str, kernel: str | None, stored: Callable[[bool], list[Run]], warn: Callable[[str], None]) -> Side:
    """`stored` gives the store's runs, oldest first, and if asked the superseded ones too."""
    if text.lower().endswith(".json") or "/" in text:
        return _file(user_path(text, Path()))
    live = stored(False)
    if version := _TRITON.fullmatch(text):
        return _triton(version[1], live, kernel, warn)
    gpus = {run.result.task.gpu for run in live}
    named = {text} & gpus or {name for name in gpus if name_matches(text, name)}
    if len(named) > 1:
        raise TunerError(f"{text} could be any of {', '.join(sorted(named))}; give the full name")
    if named:
        gpu = named.pop()
        found = Selection(live, kernel, warn).latest()
        return _recorded("gpu", gpu, [run for latest in found if latest.gpu == gpu for run in latest.runs])
    searches: dict[str, list[Run]] = {}
    for run in Selection(stored(True), kernel, warn).runs:
        searches.setdefault(run.search_id, []).append(run)
    if text in _RECENT:
        if len(searches) < -_RECENT[text]:
            held = ("only one search" if searches else "no search") + (f" of {kernel}" if kernel else "")
            raise TunerError(f"there is no {text} search: the store has {held}")
        ids = [list(searches)[_RECENT[text]]]
    else:
        ids = [key for key in searches if key == text or (len(text) >= _LEAST_PREFIX and key.startswith(text))]
    if len(ids) != 1:
        raise TunerError(f"{text} names no config file, GPU, search or version. {_choices(gpus, searches)}")
    last = {(run.origin.template, run.result.task): run for run in searches[ids[0]]}  # finals may have run twice
    return _recorded("search", ids[0], list(last.values()))


def _triton(wanted: str, live: Sequence[Run], kernel: str | None, warn: Callable[[str], None]) -> Side:
    """The current winners among the runs of one version. `3.6` names 3.6.0 if the store has no other 3.6."""
    runs = Selection(live, kernel, warn).runs
    versions = sorted({run.origin.triton for run in runs})
    named = [wanted] if wanted in versions else [v for v in versions if v.startswith((f"{wanted}.", f"{wanted}+"))]
    if named[1:]:
        raise TunerError(f"Triton {wanted} could be any of {', '.join(named)}; give the full version")
    if not named:
        raise TunerError(f"there are no results for Triton {wanted}; the store has {', '.join(versions) or 'none'}")
    found = Selection([run for run in runs if run.origin.triton == named[0]], None, warn).latest()
    return _recorded("triton", f"Triton {named[0]}", [run for latest in found for run in latest.runs])


def _recorded(kind: Literal["gpu", "search", "triton"], name: str, runs: Sequence[Run]) -> Side:
    results: list[tuple[str | None, Result]] = [(run.origin.template, run.result) for run in runs]
    return Side(kind, name, results, sorted({run.origin.triton for run in runs}))


def _file(path: Path) -> Side:
    file, results = read_config_file(path), []
    for entry in file.entries:
        latency, span = recorded_time(entry.notes.get("latency_us")), recorded_interval(entry.notes)
        intervals = {"latency_us": span} if span else {}
        task = Task(file.kernel, file.gpu, entry.dtype, entry.shape)
        warning = str(noted) if (noted := entry.notes.get("warning")) else None
        result = Result(task, "ok", entry.config, latency, warning=warning, intervals=intervals)
        result = replace(result, energy_j=recorded_time(entry.notes.get("energy_j")))
        results.append((file.template, result.for_goal(file.goal)))
    versions = {str(version) for entry in file.entries if (version := entry.notes.get("triton", file.triton))}
    return Side("file", str(path), results, sorted(versions))


def _choices(gpus: set[str], searches: dict[str, list[Run]]) -> str:
    newest = [
        f"{key} ({runs[0].result.task.kernel}, {datetime.fromtimestamp(runs[0].recorded_ms / 1000):%Y-%m-%d %H:%M})"
        for key, runs in list(searches.items())[::-1][:_MAX_LISTED]
    ]
    return f"GPUs: {', '.join(sorted(gpus)) or 'none'}. Newest searches: {', '.join(newest) or 'none'}"


@dataclass(frozen=True)
class Change:
    """From A to B."""

    kernel: str
    gpu: str | None  # where a side holds several
    a: Result | None
    b: Result | None

    @property
    def either(self) -> Result:
        result = self.b or self.a
        assert result
        return result

    @property
    def speedup(self) -> float | None:
        """In time, or in energy where that is the objective."""
        before, after = (result and result.cost for result in (self.a, self.b))
        return before / after if before and after else None

    @property
    def parameters(self) -> dict[str, tuple[Value, Value]]:
        """Those that differ."""
        if not (self.a and self.b and (old := self.a.config) and (new := self.b.config)):
            return {}
        return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}

    @property
    def noise_is_assumed(self) -> bool:
        return bool(self.speedup) and any(
            result and result.cost_key not in result.intervals for result in (self.a, self.b)
        )

    @property
    def verdict(self) -> Verdict:
        a, b = self.a, self.b
        if a is None or b is None:
            return "added" if b else "removed"
        if "failed" in (a.status, b.status):
            return "fixed" if b.status == "ok" else "broken" if a.status == "ok" else "failed"
        if not (a.cost and b.cost):
            return "untimed"
        old, new = (a.cost, _span(a, a.cost)), (b.cost, _span(b, b.cost))
        return "faster" if beyond_noise(*old, *new) else "slower" if beyond_noise(*new, *old) else "same"

    def is_regression(self, tolerance: float) -> bool:
        """Whether B has no winner where A had one, or is slower beyond noise and `tolerance` on well cards."""
        if self.verdict != "slower" or any(result and result.warning for result in (self.a, self.b)):
            return self.verdict == "broken"
        return (self.speedup or 1) * (1 + tolerance) < 1

    def to_json(self) -> dict[str, Any]:
        task = self.either.task
        sides = {
            name: result
            and {key: getattr(result, key) for key in ("status", "config", "latency_us", "energy_j", "warning")}
            | {"gpu": result.task.gpu, "interval_us": result.intervals.get("latency_us")}
            for name, result in (("a", self.a), ("b", self.b))
        }
        found = {"speedup": self.speedup, "verdict": self.verdict, "noise_assumed": self.noise_is_assumed}
        return {
            "kernel": self.kernel,
            "dtype": task.dtype,
            "shape": task.shape,
            **vars(self.either.goal),
            **sides,
            "changed": self.parameters,
        } | found


class Comparison(NamedTuple):
    a: Side
    b: Side
    changes: list[Change]
    tolerance: float = 0.0  # the share by which B may be slower

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.is_regression(self.tolerance)]

    def to_json(self) -> dict[str, Any]:
        a, b = ({"kind": s.kind, "name": s.name, "gpu": s.gpu, "triton": s.triton} for s in (self.a, self.b))
        results = [change.to_json() | {"regressed": change.is_regression(self.tolerance)} for change in self.changes]
        return {"format": FORMAT, "a": a, "b": b, "results": results}


def changes(a: Side, b: Side) -> list[Change]:
    """Sorted by kernel, GPU, goal, dtype and shape. Each goal, and each of several GPUs, is compared with itself."""
    # Templates that share a name go by `module:name`. One on each side is a template that has moved.
    named = [Counter(kernel for kernel, _ in {(r.task.kernel, t) for t, r in side.results}) for side in (a, b)]
    shared = {kernel for counts in named for kernel, count in counts.items() if count > 1}
    by_gpu = any(side.gpus[1:] for side in (a, b))

    renamed = {
        (result.kernel, key): result.shape
        for template, result in (*a.results, *b.results)
        if (key := older_key(template, result.shape))
    }

    def place(template: str | None, result: Result) -> tuple[str, str | None, Goal, str, Key]:
        task = result.task
        name = template if template and task.kernel in shared else task.kernel
        shape = renamed.get((task.kernel, key_of(task.shape)), task.shape)
        return name, task.gpu if by_gpu else None, result.goal, task.dtype, key_of(shape)

    old, new = ({place(template, result): result for template, result in side.results} for side in (a, b))
    if not named[0].keys() & named[1].keys():
        held = [", ".join(sorted(counts)) or "nothing" for counts in named]
        raise TunerError(f"there is no kernel to compare: {a.name} has {held[0]}, and {b.name} has {held[1]}")
    goals = [{result.goal for _, result in side.results} for side in (a, b)]
    if not goals[0] & goals[1]:
        held = ["; ".join(map(str, sorted(own))) for own in goals]
        raise TunerError(f"these cannot be compared: {a.name} was tuned with {held[0]}, and {b.name} with {held[1]}")
    found = [Change(*key[:2], old.get(key), new.get(key)) for key in old | new]
    return sorted(
        found,
        key=lambda change: (change.kernel, change.gpu or "", change.either.goal, reading_order(change.either.task)),
    )


def _span(result: Result, cost: float) -> tuple[float, float]:
    return result.intervals.get(result.cost_key, (cost * (1 - _ASSUMED_SPREAD), cost * (1 + _ASSUMED_SPREAD)))
