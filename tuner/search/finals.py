"""Choosing a task's winner: its fastest configs race each other, and the fastest takes the full gate."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import Any

from tuner.bench.interface import Bench, Race, Unmeasurable
from tuner.core.explanation import Contender, Launch
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Result, energy_fields, time_fields
from tuner.core.stats import TIE, average, interval
from tuner.core.task import Config, key_of
from tuner.search.edges import edges
from tuner.search.task_state import TaskState

_STAGES = (8, 4, 2)  # the most finalists in each stage of the race, besides the default
# A trial's timing is usually within 7%, so a config further behind than this will not win, unless it draws less power.
_REACH = {"time": 1.10, "energy": 1.30}
_RIVALS = 2  # recorded beside the winner and the default
_MAX_REFUSALS = 48  # by the full gate; a kernel with more has a fault that no config mends

Reject = Callable[[Config, Measurement], None]


@dataclass
class _Finalist:
    config: Config
    samples: list[float] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    joules: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)  # `samples` or `joules`, whichever the race is decided by


@dataclass
class _Ranking:
    order: list[_Finalist]  # best first
    default: _Finalist | None
    entrants: list[_Finalist]
    timing: str
    baseline: list[float] = field(default_factory=list)
    baseline_joules: list[float] = field(default_factory=list)
    probes: dict[str, list[float]] = field(default_factory=dict)
    last: Race = field(default_factory=lambda: Race([]))
    warning: str | None = None


def finals(bench: Bench, state: TaskState, reject: Reject) -> Generator[Future[Any], Any, Result]:
    """Yields each future that it waits for, and is sent its result, so that many tasks' finals overlap."""
    task, refusals = state.problem.task, 0
    while ranked := state.ranked():
        reach = _REACH[bench.goal.objective] * (ranked[0].measurement.latency_us or 0.0)
        close = [t for t in ranked[: _STAGES[0]] if (t.measurement.latency_us or 0.0) <= reach]
        to_beat = state.default
        default = [t for t in ranked if t.config == to_beat]
        if ranked[0].measurement.binary:  # only a race shows a compiled rival's occupancy, however far behind it is
            close += islice((t for t in ranked[len(close) :] if t not in default), max(0, _RIVALS + 1 - len(close)))
        chosen = default if refusals >= _MAX_REFUSALS else [*close, *(t for t in default if t not in close)]
        if not chosen:
            break
        known = [[] if bench.rounds else [t.measurement.latency_us or 0.0] for t in chosen]
        finalists = [_Finalist(t.config, own, costs=own) for t, own in zip(chosen, known, strict=True)]
        ranking = yield from _race(bench, state, finalists, reject)
        for finalist in ranking.order:
            if (
                finalist is ranking.default
                and state.ranked()[0].config != finalist.config
                and finalist is not ranking.order[0]
            ):
                break  # configs that have not raced may lie between the refused ones and the default
            if key_of(finalist.config) not in state.certified:
                verdict: Measurement = yield bench.check(task, finalist.config)
                if not verdict.ok:
                    reject(finalist.config, verdict)
                    refusals += 1
                    continue
                state.certified.add(key_of(finalist.config))
            return _result(state, finalist, ranking)
    reason = f"the {refusals} fastest configs all failed the full gate" if ranked else "no config passed the gate"
    return Result(task, "failed", reason=reason)


def _race(
    bench: Bench, state: TaskState, finalists: list[_Finalist], reject: Reject
) -> Generator[Future[Any], Any, _Ranking]:
    default = next((finalist for finalist in finalists if finalist.config == state.default), None)
    timing = bench.goal.timing
    ranking, running, eliminated = _Ranking([], default, finalists, timing), finalists, list[_Finalist]()
    for stage, limit in enumerate(_STAGES if bench.rounds else ()):
        if stage:
            leader_high = interval(running[0].costs, timing)[1]
            kept = [e for i, e in enumerate(running) if i < limit and interval(e.costs, timing)[0] <= leader_high]
            eliminated = [e for e in running if e not in kept and e is not default] + eliminated
            running = [e for e in running if e in kept or e is default]
        if stage > 1 and len(kept) == 1:
            break
        race: Race = yield bench.race(state.problem.task, [e.config for e in running], bench.rounds * (stage + 1), True)
        if stage and race.card != ranking.last.card:  # that card was lost, and two cards' samples do not mix
            return (yield from _race(bench, state, [_Finalist(e.config) for e in finalists if e.samples], reject))
        for position, failure in race.failures.items():
            reject(running[position].config, failure)
        for finalist, samples in zip(running, race.samples, strict=True):
            finalist.samples = finalist.samples + samples if samples else []
            finalist.launches = race.launches.get(key_of(finalist.config), [])
            finalist.joules += race.joules.get(key_of(finalist.config), [])
            finalist.costs = _costs(finalist, bench.goal.objective)
        ranking.baseline += race.baseline
        ranking.baseline_joules += race.baseline_joules
        ranking.probes = {name: ranking.probes.get(name, []) + samples for name, samples in race.probes.items()}
        ranking.last, ranking.warning = race, ranking.warning or race.warning
        running = sorted((e for e in running if e.samples), key=lambda e: average(e.costs, timing))
        if not running:
            break
    # Those eliminated early still come before the default if they were ahead of it then.
    ahead = [e for e in eliminated if not default or not default.samples or _beats(e, default, timing)]
    order = [e for e in running if e is not default] + ahead
    if default and default.samples:
        order.insert(next((i for i, e in enumerate(order) if not _beats(e, default, timing)), len(order)), default)
    ranking.order = order
    return ranking


def _costs(finalist: _Finalist, objective: str) -> list[float]:
    if objective == "energy" and finalist.samples and not finalist.joules:
        raise Unmeasurable("NVML's energy counter did not move during the finals")
    return finalist.joules if objective == "energy" else finalist.samples


def _beats(finalist: _Finalist, default: _Finalist, timing: str) -> bool:
    """The default wins ties, so that noise never replaces it."""
    own, rival = finalist.costs, default.costs[: len(finalist.costs)]
    return average(own, timing) * TIE < average(rival, timing) or interval(own, timing)[1] < interval(rival, timing)[0]


def _result(state: TaskState, winner: _Finalist, ranking: _Ranking) -> Result:
    default = ranking.default
    passed = default is not None and state.trials[key_of(default.config)].measurement.ok
    rounds = len(winner.samples)  # only those that the winner ran in are comparable with it
    default_us = default.samples[:rounds] if default and passed else []
    times, intervals = time_fields(winner.samples, default_us, ranking.baseline[:rounds], ranking.timing)
    rivals = default.joules if default and passed else [], ranking.baseline_joules
    energy, energy_intervals = energy_fields(winner.joules, *(own[: len(winner.joules)] for own in rivals))
    return Result(
        state.problem.task,
        "ok",
        winner.config,
        intervals=intervals | energy_intervals,
        traffic_bytes=ranking.last.traffic_bytes,
        ceilings=ranking.last.ceilings,
        warning=ranking.warning,
        baseline_error=None if ranking.baseline else ranking.last.baseline_error,
        baseline_name=ranking.last.baseline_name,
        probes_us={name: round(median(samples[:rounds]), 3) for name, samples in ranking.probes.items()},
        contenders=_contenders(state, winner, ranking),
        edges=edges(state.problem.domain, winner.config, state.ranked()),
        **times,
        **energy,
    )


def _contenders(state: TaskState, winner: _Finalist, ranking: _Ranking) -> list[Contender]:
    """The winner, the default unless it won or failed, and the fastest others. One that did not race has its trial."""
    raced = {key_of(finalist.config): finalist for finalist in ranking.entrants if finalist.samples}

    def contender(trial: Trial) -> Contender:
        config, found = trial.config, trial.measurement
        finalist = raced.get(key_of(config)) or _Finalist(config, [found.latency_us or 0.0])
        compiled = [] if found.registers is None else [Launch(found.registers, found.spills, found.shared_bytes)]
        role: Any = "winner" if finalist is winner else "default" if config == state.default else "rival"
        latency = round(average(finalist.samples[: len(winner.samples)], ranking.timing), 3)
        return Contender(role, config, latency, finalist.launches or compiled)

    leading = (t for i, t in enumerate(state.ranked()) if i <= _RIVALS + 1 or key_of(t.config) in raced)
    found = sorted(map(contender, leading), key=lambda each: (key_of(each.config) not in raced, each.latency_us))
    roles = {"winner": 1, "default": 1, "rival": _RIVALS}
    return [each for role, most in roles.items() for each in [c for c in found if c.role == role][:most]]
