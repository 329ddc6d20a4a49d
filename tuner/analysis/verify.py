"""Whether an exported file still holds, on this card and this Triton."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple, NoReturn

from tuner.analysis.regression import Trend, trend
from tuner.bench.description import Description
from tuner.bench.interface import Bench, Problem, Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import load_workload
from tuner.bench.race import PendingRace, loses
from tuner.capture.pin.files import stored_path
from tuner.core import settings
from tuner.core.choice import Chooser
from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.core.measurement import Measurement
from tuner.core.ranges import draw_shapes
from tuner.core.result import Rejection, Result, energy_fields, time_fields
from tuner.core.shape_rules import ShapeRules
from tuner.core.source_hash import same_source
from tuner.core.space import facts_of
from tuner.core.task import Config, Shape, Task, key_of, text_of
from tuner.core.text import energy_text, time_text
from tuner.formats.capture import older_key, read_capture, split_target
from tuner.formats.config_file import ConfigFile, Entry, RangeEntry, applicable_files, config_folders, read_config_file
from tuner.workload.kernel_target import user_path
from tuner.workload.plan import Job, Request
from tuner.workload.targets import read_plan, retune_job

_STALE = "it was tuned for other source code"
_DRAWN = {True: 6, False: 3}  # shapes of each range besides its corners, on a card and on the interpreter
_RANGE_MARGIN = 0.10

Verdict = Literal["ok", "wrong", "invalid", "stale", "slower", "regressed", "unmeasurable"]


@dataclass(frozen=True)
class Verified:
    result: Result
    verdict: Verdict
    trend: Trend | None = None  # None where the file has no time to judge it by
    range: Shape | None = None  # that it was drawn from, if it is no entry

    def to_json(self) -> dict[str, Any]:
        """What it adds to its result."""
        trend = vars(self.trend) if self.trend else dict.fromkeys(Trend.__dataclass_fields__)
        return {"verdict": self.verdict, "range": self.range, **trend}


class InUse(NamedTuple):
    path: Path
    file: ConfigFile
    target: str  # its template
    left_out: int = 0  # pins of launches that the capture does not have, which `file` lacks


def files_in_use(pool: WorkerPool, target: str | None) -> list[InUse]:
    """With no target, those of `$TUNER_CONFIG_DIR`, or else of `./configs`."""
    gpu, place = pool.card.gpu, user_path(target or settings.config_dir() or "configs", Path())
    if target and target.lower().endswith(".json"):
        file = read_config_file(place)
        if not _for_card([(place, file)], gpu):
            raise TunerError(
                f"{place} is for {file.gpu}, and {gpu.name} would never read it. "
                f"Verify it on such a card, or gate it here without timing: tuner check {place}"
            )
        return [InUse(place, file, retune_job(place).target)]
    if target is None or (
        place.is_dir() and not split_target(target) and ("/" in target or any(place.glob("*/*.json")))
    ):
        folders = [place, *sorted(place.glob("*/"))]
        files = [pair for folder in folders for pair in _for_card(_read(folder), gpu) if pair[1].tuned]
        found = [InUse(path, file, retune_job(path).target) for path, file in files]
        missing = f"{place} has no config file for {gpu.name}; name a file, a folder or a kernel"
    else:
        jobs = read_plan(target, gpu.arch, [], None, []).jobs
        if (parts := split_target(target)) and not parts[1]:  # a host function's launches may have pins too
            jobs = [*jobs, *read_plan(target, gpu.arch, [], None, [], launches_only=True).jobs]
        found = [each for name in dict.fromkeys(job.target for job in jobs) for each in _of_kernel(pool, name)]
        missing = f"{target} has no exported configs for {gpu.name}; export some, or set TUNER_CONFIG_DIR"
    if not any(each.file.tuned for each in found):
        raise TunerError(f"{target} has none of the launches that its kernels' pins are for" if found else missing)
    return found


def _of_kernel(pool: WorkerPool, target: str) -> list[InUse]:
    description: Description = pool.ask("describe", target)
    origin, gpu = description.origin, pool.card.gpu
    folders = config_folders(Path(origin.file))
    files = applicable_files(folders, description.name, origin.template, origin.source, gpu, _refuse)
    if description.captured and (pins := stored_path(description.name, origin.source, gpu.name)).is_file():
        files[pins] = read_config_file(pins)
    found = [InUse(path, file, target) for path, file in files.items() if file.tuned]
    return [_at_launches(each, description) for each in found] if description.captured else found


def _at_launches(pins: InUse, description: Description) -> InUse:
    """The pins that the capture has the data to verify. A stale file keeps all, since they fail with no data."""
    if not same_source((file := pins.file).source, description.origin.source):
        return pins
    launches = read_capture(Path(description.origin.file)).kernel(description.name).recorded
    own = {key_of(entry.shape) for entry in file.entries}
    unpinned = [each for each in launches if key_of(each.shape) not in own]  # these may have a pin with an older id
    seeded = {id: each.shape for each in unpinned for id in each.seeded_ids}
    known = {key: each.shape for each in unpinned if (key := older_key(file.template, each.shape))}
    known |= {key_of(each.shape): seeded[id] for each in file.entries if (id := str(each.shape.get("id"))) in seeded}
    known |= {key_of(each.shape): each.shape for each in launches}
    entries = [replace(entry, shape=shape) for entry in file.entries if (shape := known.get(key_of(entry.shape)))]
    return pins._replace(file=replace(file, entries=entries), left_out=len(file.entries) - len(entries))


def _refuse(problem: str) -> NoReturn:
    raise TunerError(problem)


def _read(folder: Path) -> list[tuple[Path, ConfigFile]]:
    return [(path, read_config_file(path)) for path in sorted(folder.glob("*.json"))]


def _for_card(files: list[tuple[Path, ConfigFile]], gpu: Gpu) -> list[tuple[Path, ConfigFile]]:
    """Of files that were named by their path: the card's own, or else one for its architecture."""
    own = [(path, file) for path, file in files if file.gpu == gpu.name]
    return own or [(path, file) for path, file in files if file.arch == gpu.arch][:1]


def verify_file(pool: WorkerPool, target: str, file: ConfigFile) -> list[Verified]:
    """The most serious fault of each entry. Stale entries are gated too, since the runtime still uses them."""
    if not (requests := [Request(entry.shape, entry.dtype, entry.config) for entry in file.entries]):
        return []
    description: Description = pool.ask("describe", target, True, file.goal)
    bench, stale = LocalBench(pool, description), not same_source(file.source, description.origin.source)
    try:
        workload = load_workload(pool, Job(target, requests, goal=file.goal))
    except TunerError as error:
        if not stale:
            raise
        # The edit may have renamed a dimension, which is the file's fault and not the user's.
        tasks = [(Task(file.kernel, pool.card.gpu.name, e.dtype, e.shape), e.config) for e in file.entries]
        return [_failed(task, config, "stale", f"{_STALE}, and {error}") for task, config in tasks]
    found = {task: _failed(task, None, "unmeasurable", reason) for task, reason in workload.refused.items()}
    started = []
    for problem in workload.problems:
        task, config = problem.task, problem.first[0] if problem.first else {}
        if missing := description.space.values.keys() - config.keys():
            found[task] = _failed(task, config, "invalid", f"it has no value for {', '.join(sorted(missing))}")
        elif rule := description.space.broken_rule(config, facts_of(task.shape, task.dtype, pool.card.gpu)):
            found[task] = _failed(task, config, "invalid", f"it breaks the rule {rule!r}")
        else:
            default_trial = bench.trial(task, problem.default) if problem.default else None
            started.append((problem, config, bench.check(task, config), default_trial))
    for problem, config, gate, default_trial in started:
        try:
            default = problem.default if default_trial and default_trial.result().ok else None
            found[problem.task] = judge(bench, problem, config, gate.result(), default)
        except Unmeasurable as error:
            found[problem.task] = _failed(problem.task, config, "unmeasurable", str(error))
    verified = [found[task] for task in workload.tasks]
    return [_stale(each) if stale and each.verdict in ("ok", "slower") else each for each in verified]


def verify_ranges(pool: WorkerPool, target: str, file: ConfigFile, seed: int) -> list[Verified]:
    """As `verify_file`, for what each range chooses at its ends and at shapes that are drawn from it."""
    description: Description = pool.ask("describe", target, True, file.goal)
    verified, tuned = [], {(entry.dtype, key_of(entry.shape)) for entry in file.entries}
    for entry in file.ranges:
        try:
            drawn = list(_drawn_entries(pool, description, entry, seed))
        except TunerError as error:
            verdict: Verdict = "invalid" if same_source(file.source, description.origin.source) else "stale"
            task = Task(file.kernel, pool.card.gpu.name, entry.dtype, entry.shape)
            verified.append(replace(_failed(task, None, verdict, str(error)), range=entry.shape))
            continue
        drawn = [each for each in drawn if (each.dtype, key_of(each.shape)) not in tuned]
        found = verify_file(pool, target, replace(file, entries=drawn))
        verified += [replace(_within_loss(each, entry), range=entry.shape) for each in found]
    return verified


def _drawn_entries(pool: WorkerPool, description: Description, entry: RangeEntry, seed: int) -> Iterator[Entry]:
    drawn = [shape for shape, _ in draw_shapes(entry.shape, _DRAWN[pool.on_card], seed + 1)]  # a search draws with 0
    if not (shapes := [shape for shape in pool.ask("complete", description.target, drawn, entry.dtype) if shape]):
        raise TunerError("the template refuses the shapes of this range")
    rules = ShapeRules(description.space, facts_of({}, entry.dtype, pool.card.gpu), shapes[0])
    chooser = Chooser(entry.shape, entry.choice, rules)
    return (Entry(entry.dtype, shape, config) for shape in shapes if (config := chooser.choose(shape)))


def _within_loss(verified: Verified, entry: RangeEntry) -> Verified:
    """A learned choice is not the fastest at every shape, so it may lose to the default by what it is known to."""
    result, worst = verified.result, entry.notes.get("worst_loss")
    margin = _RANGE_MARGIN + (worst if isinstance(worst, float) else 0.0)
    if verified.verdict == "slower" and (result.latency_us or 0.0) <= (1 + margin) * (result.default_us or 0.0):
        return Verified(replace(result, status="ok", reason=None), "ok")
    return verified


def judge(bench: Bench, problem: Problem, config: Config, gate: Measurement, default: Config | None) -> Verified:
    """`gate` is the full gate's verdict on the config. A default that failed its own trial is given as None."""
    task = problem.task
    if not gate.ok:
        return _wrong(task, config, gate)
    pending = PendingRace(bench, task, [config, *([default] if default else [])], baseline=True)
    if failure := pending.race.failures.get(pending.position(config)):
        return _wrong(task, config, failure)
    ours, theirs = pending.samples(config), pending.samples(default)
    times, intervals = time_fields(ours, theirs, pending.race.baseline, bench.goal.timing)
    energy, energy_intervals = energy_fields(
        pending.joules(config), pending.joules(default), pending.race.baseline_joules
    )
    result = Result(
        task,
        "ok",
        config,
        timing=bench.timing,
        warning=pending.race.warning,
        intervals=intervals | energy_intervals,
        flops=problem.flops,
        traffic_bytes=pending.race.traffic_bytes,
        ceilings=pending.race.ceilings,
        baseline_name=pending.race.baseline_name,
        probes_us={name: round(median(samples), 3) for name, samples in pending.race.probes.items()},
        **times,
        **energy,
    )
    figures = f"{result.latency_us} us against {result.default_us} us"
    if bench.goal.objective == "energy":
        ours, theirs = pending.joules(config), pending.joules(default)
        figures = f"{energy_text(result.energy_j)} against {energy_text(result.default_energy_j)}"
    # An unwell card ranks configs wrongly, so it fails none for being slow.
    if default and loses(ours, theirs, bench.goal.timing) and not result.warning:
        reason = f"it loses to the default {text_of(default)}: {figures}"
        return Verified(replace(result, status="failed", reason=reason), "slower")
    return Verified(result, "ok")


def with_trends(found: Sequence[Verified], file: ConfigFile, tolerance: float | None, fail: bool) -> list[Verified]:
    """Each entry against its recorded time. With `fail`, one that has lost ground and has no other fault fails."""
    notes, judged = {(entry.dtype, key_of(entry.shape)): entry.notes for entry in file.entries}, []
    for each in found:
        result = each.result
        each = replace(each, trend=trend(notes.get(result.task.key[2:], {}), result, tolerance, file.gpu == result.gpu))
        if fail and each.verdict == "ok" and (lost := each.trend) and lost.regressed:
            reason = (
                f"it takes {time_text(result.latency_us)}, {lost.slowdown - 1:.0%} longer than its recorded "
                f"{time_text(lost.recorded_us)} comes to on this card, scaled by {lost.scaled_by}"
            )
            each = Verified(replace(result, status="failed", reason=reason), "regressed", lost)
        judged.append(each)
    return judged


def _failed(task: Task, config: Config | None, verdict: Verdict, reason: str) -> Verified:
    return Verified(Result(task, "failed", config, reason=reason), verdict)


def _wrong(task: Task, config: Config, found: Measurement) -> Verified:
    rejection = Rejection(config, found.status, found.reason or found.status)
    reason = f"{rejection.status}: {rejection.reason}"
    return Verified(Result(task, "failed", config, reason=reason, rejected=[rejection]), "wrong")


def _stale(verified: Verified) -> Verified:
    return Verified(replace(verified.result, status="failed", reason=_STALE), "stale")
