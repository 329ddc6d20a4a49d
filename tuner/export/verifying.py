"""Whether an exported file still holds, on this card and this Triton."""

from dataclasses import dataclass, replace
from typing import Literal

from tuner.bench.description import Description
from tuner.bench.interface import Bench, Problem, Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.problems import load_workload
from tuner.bench.workshop import Workshop
from tuner.core.config_file import ConfigFile
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement
from tuner.core.result import Rejection, Result
from tuner.core.space import facts_of
from tuner.core.task import Config, Task, text_of
from tuner.export.races import Heat, loses, middle
from tuner.search.finals import interval
from tuner.workload.plan import Job, Request

_STALE = "it was tuned for other source code"

Verdict = Literal["ok", "wrong", "invalid", "stale", "slower", "unmeasurable"]


@dataclass(frozen=True)
class Verified:
    result: Result
    verdict: Verdict


def verify_file(shop: Workshop, target: str, file: ConfigFile) -> list[Verified]:
    """Each entry's gravest fault. Stale entries are gated too, since the runtime still uses them."""
    requests = [Request(entry.shape, entry.dtype, entry.config) for entry in file.entries]
    description: Description = shop.ask("describe", target)
    bench, stale = LocalBench(shop, description), file.source != description.origin.source
    try:
        workload = load_workload(shop, Job(target, requests))
    except TunerError as error:
        if not stale:
            raise
        # The edit may have renamed a dimension, which is the file's fault and not the user's.
        tasks = [(Task(file.kernel, shop.card.gpu.name, e.dtype, e.shape), e.config) for e in file.entries]
        return [_failed(task, config, "stale", f"{_STALE}, and {error}") for task, config in tasks]
    found = {task: _failed(task, None, "unmeasurable", reason) for task, reason in workload.refused.items()}
    started = []
    for problem in workload.problems:
        task, config = problem.task, problem.first[0] if problem.first else {}
        if missing := description.space.values.keys() - config.keys():
            found[task] = _failed(task, config, "invalid", f"it has no value for {', '.join(sorted(missing))}")
        elif rule := description.space.broken_rule(config, facts_of(task.shape, task.dtype, shop.card.gpu)):
            found[task] = _failed(task, config, "invalid", f"it breaks the rule {rule!r}")
        else:
            rival = bench.trial(task, problem.default) if problem.default else None
            started.append((problem, config, bench.check(task, config), rival))
    for problem, config, gate, rival in started:
        try:
            default = problem.default if rival and rival.result().ok else None
            found[problem.task] = judge(bench, problem, config, gate.result(), default)
        except Unmeasurable as error:
            found[problem.task] = _failed(problem.task, config, "unmeasurable", str(error))
    verified = [found[task] for task in workload.tasks]
    return [_stale(each) if stale and each.verdict in ("ok", "slower") else each for each in verified]


def judge(bench: Bench, problem: Problem, config: Config, gate: Measurement, default: Config | None) -> Verified:
    """`gate` is the full gate's verdict on the config. A default that failed its own trial is given as None."""
    task = problem.task
    if not gate.ok:
        return _wrong(task, config, gate)
    heat = Heat(bench, task, [config, *([default] if default else [])], baseline=True)
    if failure := heat.race.failures.get(heat.position(config)):
        return _wrong(task, config, failure)
    ours, theirs = heat.samples(config), heat.samples(default)
    series = {"latency_us": ours, "default_us": theirs, "baseline_us": heat.race.baseline}
    result = Result(
        task,
        "ok",
        config,
        latency_us=middle(ours),
        default_us=middle(theirs),
        baseline_us=middle(heat.race.baseline),
        timing=bench.timing,
        warning=heat.race.warning,
        intervals={name: interval([round(s, 3) for s in samples]) for name, samples in series.items() if samples},
        flops=problem.flops,
        traffic_bytes=heat.race.traffic_bytes,
        ceilings=heat.race.ceilings,
    )
    # An unwell card ranks configs wrongly, so it convicts none.
    if default and loses(ours, theirs) and not result.warning:
        reason = f"it loses to the default {text_of(default)}: {result.latency_us} us against {result.default_us} us"
        return Verified(replace(result, status="failed", reason=reason), "slower")
    return Verified(result, "ok")


def _failed(task: Task, config: Config | None, verdict: Verdict, reason: str) -> Verified:
    return Verified(Result(task, "failed", config, reason=reason), verdict)


def _wrong(task: Task, config: Config, found: Measurement) -> Verified:
    rejection = Rejection(config, found.status, found.reason or found.status)
    reason = f"{rejection.status}: {rejection.reason}"
    return Verified(Result(task, "failed", config, reason=reason, rejected=[rejection]), "wrong")


def _stale(verified: Verified) -> Verified:
    return Verified(replace(verified.result, status="failed", reason=_STALE), "stale")
