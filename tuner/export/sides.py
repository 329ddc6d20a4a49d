"""One side of a comparison: a config file, a GPU's winners, or one search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from tuner.core.config_file import read_config_file
from tuner.core.errors import TunerError
from tuner.core.gpu import name_matches
from tuner.core.result import Result
from tuner.core.task import Task
from tuner.tracking.run import Run
from tuner.tracking.selection import runs_of, standings
from tuner.workload.kernel_target import user_path

_RECENT = {"latest": -1, "previous": -2}
_LEAST_PREFIX = 4
_MAX_LISTED = 5


@dataclass(frozen=True)
class Side:
    kind: Literal["file", "gpu", "search"]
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


def read_side(text: str, kernel: str | None, stored: Callable[[bool], list[Run]]) -> Side:
    """`stored` gives the store's runs, oldest first, and if asked the superseded ones too."""
    if text.lower().endswith(".json") or "/" in text:
        return _file(user_path(text, Path()))
    live = stored(False)
    gpus = {run.result.task.gpu for run in live}
    named = {text} & gpus or {name for name in gpus if name_matches(text, name)}
    if len(named) > 1:
        raise TunerError(f"{text} could be any of {', '.join(sorted(named))}; give the full name")
    if named:
        gpu = named.pop()
        return _recorded("gpu", gpu, [run for s in standings(live, kernel, None) if s.gpu == gpu for run in s.runs])
    searches: dict[str, list[Run]] = {}
    for run in runs_of(stored(True), kernel):
        searches.setdefault(run.search_id, []).append(run)
    if text in _RECENT:
        if len(searches) < -_RECENT[text]:
            held = ("only one search" if searches else "no search") + (f" of {kernel}" if kernel else "")
            raise TunerError(f"there is no {text} search: the store has {held}")
        found = [list(searches)[_RECENT[text]]]
    else:
        found = [key for key in searches if key == text or (len(text) >= _LEAST_PREFIX and key.startswith(text))]
    if len(found) != 1:
        raise TunerError(f"{text} is no config file, and names no one GPU or search. {_offer(gpus, searches)}")
    last = {(run.origin.template, run.result.task): run for run in searches[found[0]]}  # finals may have run twice
    return _recorded("search", found[0], list(last.values()))


def _recorded(kind: Literal["gpu", "search"], name: str, runs: Sequence[Run]) -> Side:
    results: list[tuple[str | None, Result]] = [(run.origin.template, run.result) for run in runs]
    return Side(kind, name, results, sorted({run.origin.triton for run in runs}))


def _file(path: Path) -> Side:
    file, results = read_config_file(path), []
    for entry in file.entries:
        latency, span = _time(entry.notes.get("latency_us")), entry.notes.get("interval_us")
        low, high = map(_time, span) if isinstance(span, list) and len(span) == 2 else (None, None)
        intervals = {"latency_us": (low, high)} if low and high and latency and low <= latency <= high else {}
        task = Task(file.kernel, file.gpu, entry.dtype, entry.shape)
        warning = str(noted) if (noted := entry.notes.get("warning")) else None
        results.append((file.template, Result(task, "ok", entry.config, latency, warning=warning, intervals=intervals)))
    versions = {str(version) for entry in file.entries if (version := entry.notes.get("triton", file.triton))}
    return Side("file", str(path), results, sorted(versions))


def _time(value: Any) -> float | None:
    """A file may have been edited."""
    return float(value) if type(value) in (int, float) and 1e-9 < value < 1e18 else None


def _offer(gpus: set[str], searches: dict[str, list[Run]]) -> str:
    newest = [
        f"{key} ({runs[0].result.task.kernel}, {datetime.fromtimestamp(runs[0].recorded_ms / 1000):%Y-%m-%d %H:%M})"
        for key, runs in list(searches.items())[::-1][:_MAX_LISTED]
    ]
    return f"GPUs: {', '.join(sorted(gpus)) or 'none'}. Newest searches: {', '.join(newest) or 'none'}"
