"""Choosing a task's winner: its fastest configs race each other, and the first home takes the full gate."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from tuner.bench.interface import Bench, Race
from tuner.core.measurement import Measurement
from tuner.core.result import Result
from tuner.core.stats import interval
from tuner.core.task import Config, key_of
from tuner.search.task_state import TaskState

_FIELDS = (8, 4, 2)  # the most entrants in each heat, besides the default
_REACH = 1.10  # a trial's timing is usually within 7%, so a config further behind than this will not win
_TIE = 1.02
_MAX_REFUSALS = 48  # by the full gate; a kernel with more has a fault that no config mends

Reject = Callable[[Config, Measurement], None]


@dataclass
class _Entrant:
    config: Config
    samples: list[float] = field(default_factory=list)


@dataclass
class _Standings:
    order: list[_Entrant]  # best first
    default: _Entrant | None
    baseline: list[float] = field(default_factory=list)
    last: Race = field(default_factory=lambda: Race([]))
    warning: str | None = None


def finals(bench: Bench, state: TaskState, reject: Reject) -> Generator[Future[Any], Any, Result]:
    """Yields each future that it waits for, and is sent its result, so that many tasks' finals overlap."""
    task, refusals = state.problem.task, 0
    while ranked := state.ranked():
        reach = _REACH * (ranked[0].measurement.latency_us or 0.0)
        close = [t for t in ranked[: _FIELDS[0]] if (t.measurement.latency_us or 0.0) <= reach]
        default = [t for t in ranked if t.config == state.problem.default]
        field = default if refusals >= _MAX_REFUSALS else [*close, *(t for t in default if t not in close)]
        if not field:
            break
        entrants = [_Entrant(t.config, [] if bench.rounds else [t.measurement.latency_us or 0.0]) for t in field]
        standings = yield from _heats(bench, state, entrants, reject)
        for entrant in standings.order:
            if (
                entrant is standings.default
                and state.ranked()[0].config != entrant.config
                and entrant is not standings.order[0]
            ):
                break  # configs that have not raced may lie between the refused ones and the default
            if key_of(entrant.config) not in state.certified:
                verdict: Measurement = yield bench.check(task, entrant.config)
                if not verdict.ok:
                    reject(entrant.config, verdict)
                    refusals += 1
                    continue
                state.certified.add(key_of(entrant.config))
            return _result(state, entrant, standings)
    reason = f"the {refusals} fastest configs all failed the full gate" if ranked else "no config passed the gate"
    return Result(task, "failed", reason=reason)


def _heats(
    bench: Bench, state: TaskState, entrants: list[_Entrant], reject: Reject
) -> Generator[Future[Any], Any, _Standings]:
    default = next((entrant for entrant in entrants if entrant.config == state.problem.default), None)
    standings, running, beaten = _Standings([], default), entrants, list[_Entrant]()
    for heat, limit in enumerate(_FIELDS if bench.rounds else ()):
        if heat:
            leader_high = interval(running[0].samples)[1]
            kept = [e for i, e in enumerate(running) if i < limit and interval(e.samples)[0] <= leader_high]
            beaten = [e for e in running if e not in kept and e is not default] + beaten
            running = [e for e in running if e in kept or e is default]
        if heat > 1 and len(kept) == 1:
            break
        race: Race = yield bench.race(state.problem.task, [e.config for e in running], bench.rounds * (heat + 1), True)
        if heat and race.card != standings.last.card:  # that card was lost, and two cards' samples do not mix
            return (yield from _heats(bench, state, [_Entrant(e.config) for e in entrants if e.samples], reject))
        for position, failure in race.failures.items():
            reject(running[position].config, failure)
        for entrant, samples in zip(running, race.samples, strict=True):
            entrant.samples = entrant.samples + samples if samples else []
        standings.baseline += race.baseline
        standings.last, standings.warning = race, standings.warning or race.warning
        running = sorted((entrant for entrant in running if entrant.samples), key=lambda e: median(e.samples))
        if not running:
            break
    # Those beaten early still come before the default if they were ahead of it when they left.
    ahead = [e for e in beaten if not default or not default.samples or _beats(e, default)]
    order = [e for e in running if e is not default] + ahead
    if default and default.samples:
        order.insert(next((i for i, e in enumerate(order) if not _beats(e, default)), len(order)), default)
    standings.order = order
    return standings


def _beats(entrant: _Entrant, default: _Entrant) -> bool:
    """The default wins ties, so that noise never replaces it."""
    rival = default.samples[: len(entrant.samples)]
    return median(entrant.samples) * _TIE < median(rival) or interval(entrant.samples)[1] < interval(rival)[0]


def _result(state: TaskState, winner: _Entrant, standings: _Standings) -> Result:
    default = standings.default
    passed = default is not None and state.trials[key_of(default.config)].measurement.ok
    series = {
        "latency_us": winner.samples,
        "default_us": default.samples if default and passed else [],
        "baseline_us": standings.baseline,
    }
    # Only rounds that the winner ran in are comparable with it.
    series = {name: samples[: len(winner.samples)] for name, samples in series.items() if samples}
    medians: dict[str, Any] = {name: round(median(samples), 3) for name, samples in series.items()}
    intervals = {name: interval([round(s, 3) for s in samples]) for name, samples in series.items() if len(samples) > 1}
    return Result(
        state.problem.task,
        "ok",
        winner.config,
        intervals=intervals,
        traffic_bytes=standings.last.traffic_bytes,
        ceilings=standings.last.ceilings,
        warning=standings.warning,
        **medians,
    )
