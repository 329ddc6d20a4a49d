"""From a job as the user wrote it to problems that a search can take."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tuner.bench.description import BackwardCall, Description, Resolved
from tuner.bench.interface import Problem, RangeProblem, Unmeasurable
from tuner.bench.pool import WorkerPool
from tuner.bench.ranges import configs_in_use, load_range
from tuner.bench.replay import TableDomain
from tuner.bench.workers.client import WorkerDied
from tuner.core.domain import RuleDomain
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement
from tuner.core.ranges import draw_shapes, has_range
from tuner.core.space import facts_of
from tuner.core.task import Task, text_of
from tuner.workload.plan import WEIGHT, Job, Request
from tuner.workload.study import study_jobs

# Triton's interpreter gives wrong results in these, and says nothing.
_NOT_INTERPRETED = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_COPIES_OF_INPUTS = 2  # the gate keeps a pristine one


@dataclass
class Workload:
    """One template's tasks on one kind of card."""

    description: Description
    tasks: list[Task] = field(default_factory=list)  # in the order asked for
    problems: list[Problem] = field(default_factory=list)
    ranges: list[RangeProblem] = field(default_factory=list)  # some of whose shapes are among the tasks
    refused: dict[Task, str] = field(default_factory=dict)  # the other tasks, each with the reason
    notes: list[str] = field(default_factory=list)
    backward: list[Job] = field(default_factory=list)  # the templates that its backward pass calls, at their shapes


def load_workload(pool: WorkerPool, job: Job) -> Workload:
    if pool.on_card:
        pool.submit(pool.warm_up(job.target))
    description: Description = pool.ask("describe", job.target, True, job.goal)
    workload, gpu, empty = Workload(description), pool.card.gpu, []
    problems: dict[Task, Problem] = {}
    weights: dict[Task, float] = {}
    for request, dtype, stated, resolved in _resolved(pool, job, workload):
        task = resolved.task
        if stated and task.dtype != dtype:
            raise TunerError(f"{task.kernel} was asked for {dtype}, but its `inputs` makes {task.dtype} tensors")
        if not pool.on_card and task.dtype in _NOT_INTERPRETED:
            raise TunerError(f"Triton's interpreter computes {task.dtype} wrongly; try --dtype float16 or float32")
        if request.weight is not None:
            weights[task] = weights.get(task, 0.0) + request.weight
        if task in problems or task in workload.refused:
            continue
        workload.tasks.append(task)
        facts = facts_of(task.shape, task.dtype, gpu)
        domain = RuleDomain(description.space, facts)
        broken = description.space.broken_rule(resolved.default, facts)
        some, _ = domain.candidates(1, np.random.default_rng(0))
        domain.features(some)  # a mistake in one shows now
        if broken and not len(some):
            empty.append(f"the space is empty: no config obeys the rules, and the default breaks {broken!r}")
            workload.refused[task] = empty[-1]
        elif broken and job.goal.bitwise:
            workload.refused[task] = f"--bitwise needs the default's results, and the default breaks {broken!r}"
        elif resolved.input_bytes * _COPIES_OF_INPUTS > pool.card.memory_bytes:
            sizes = f"{resolved.input_bytes / 2**30:,.0f} GiB, and {gpu.name} has {pool.card.memory_bytes / 2**30:.0f}"
            workload.refused[task] = f"too large: the gate needs two copies of inputs that take {sizes}"
        else:
            if broken:
                workload.notes.append(f"{task}: the default {text_of(resolved.default)} breaks {broken!r}")
            first = [*filter(None, [request.first]), *resolved.first]
            allowed = domain if resolved.allowed is None else TableDomain(resolved.allowed)
            problems[task] = Problem(task, allowed, None if broken else resolved.default, first, resolved.flops)
    if empty and len(empty) == len(workload.tasks):
        raise TunerError(f"{workload.tasks[0]}: {empty[0]}")
    workload.problems = [replace(problem, weight=weights.get(task)) for task, problem in problems.items()]
    if job.from_in_use and not description.captured:  # a capture's winners are pins, which no call looks up
        workload.problems = [replace(p, in_use=configs_in_use(pool, job.target, [p.task])) for p in workload.problems]
    if job.with_backward and description.has_backward:
        _add_backward(pool, workload, job.from_in_use)
    return workload


def _add_backward(pool: WorkerPool, workload: Workload, from_in_use: bool) -> None:
    requests: dict[str, list[Request]] = {}
    notes = []
    for number, problem in enumerate(workload.problems):
        calls = _backward_calls(pool, workload.description.target, problem.task)
        if isinstance(calls, str):
            notes.append(f"{problem.task}: its backward pass failed, so nothing that it calls is tuned: {calls}")
            continue
        workload.problems[number] = replace(problem, backward=list(dict.fromkeys(call.template for call in calls)))
        for call in calls:
            if call.target is None:
                notes.append(f"{call.template} cannot be tuned, since it is no variable at the top level of a module")
            else:
                requests.setdefault(call.target, []).append(Request(call.shape, call.dtype))
    workload.notes += dict.fromkeys(notes)
    goal = workload.description.origin.goal
    workload.backward = [Job(target, own, goal=goal, from_in_use=from_in_use) for target, own in requests.items()]


def _backward_calls(pool: WorkerPool, target: str, task: Task) -> list[BackwardCall] | str:
    """The calls, or why they could not be found."""
    pool.started.result()
    try:
        calls: list[BackwardCall] | Measurement = pool.submit(
            pool.measurer.call("backward_calls", target, task)
        ).result()
    except (WorkerDied, Unmeasurable) as error:
        return str(error)
    return str(calls.reason) if isinstance(calls, Measurement) else calls


def _resolved(pool: WorkerPool, job: Job, workload: Workload) -> Iterator[tuple[Request, str, bool, Resolved]]:
    """As `_requests`, with each shape completed. A range joins the workload, and gives the shapes to search in it."""
    description, ranges = workload.description, dict[Task, RangeProblem]()
    for request, dtype, stated in _requests(description, job, pool.card.gpu.arch):
        request = _weight_as_dimension(pool, description, request, dtype)
        if not has_range(request.shape):
            yield request, dtype, stated, pool.ask("resolve", job.target, request.shape, dtype)
            continue
        if job.goal.objective == "energy":
            raise TunerError("a range's configs are chosen by their times, so --objective energy takes no range")
        if job.goal.bitwise:
            raise TunerError(
                f"--bitwise is checked at each shape, so it takes no range such as {text_of(request.shape)}"
            )
        problem, searched = load_range(pool, description, request.shape, dtype, request.weight)
        if (same := ranges.get(problem.task)) and same.weight is not None:
            problem = replace(problem, weight=same.weight + (problem.weight or 0.0))
        ranges[problem.task] = problem
        yield from ((Request({}), dtype, stated, resolved) for resolved in searched)
    workload.ranges = list(ranges.values())


def _weight_as_dimension(pool: WorkerPool, description: Description, request: Request, dtype: str) -> Request:
    """For a template that has a dimension named `weight`."""
    if request.weight is None or not request.weight.is_integer():
        return request
    shape = request.shape | {WEIGHT: int(request.weight)}
    if description.settable is not None and WEIGHT in map(str.lower, description.settable):
        return replace(request, shape=shape, weight=None)
    if (
        description.settable is None
        and pool.ask("complete", description.target, [draw_shapes(shape, 0)[0][0]], dtype)[0]
    ):
        return replace(request, shape=shape, weight=None)
    return request


def _requests(description: Description, job: Job, arch: str) -> list[tuple[Request, str, bool]]:
    """Each shape with each of its dtypes, and whether the user named that dtype."""
    own = _own_job(description, arch)
    usual = [dtype for dtype in own.dtypes if arch != "cpu" or dtype not in _NOT_INTERPRETED]
    if not usual:
        usual = ["bfloat16" if arch != "cpu" else "float16" if own.dtypes else "float32"]
    requests = job.requests or [replace(request, dtype=None) if job.dtypes else request for request in own.requests]
    if description.captured and isinstance(description.shapes, tuple):
        # A recorded launch that does nothing, as on an empty batch, is not among the template's shapes.
        requests = [request for request in requests if request.first or request.shape in description.shapes]
    elif not requests:
        requests = [Request({})]
    return [
        (request, dtype, bool(request.dtype or job.dtypes))
        for request in requests
        for dtype in ([request.dtype] if request.dtype else job.dtypes or usual)
    ]


def _own_job(description: Description, arch: str) -> Job:
    """What the template says to tune when the user does not."""
    if not isinstance(description.shapes, Path):
        return Job(description.target, [Request(shape) for shape in description.shapes], list(description.dtypes))
    for job in study_jobs(description.shapes, arch):
        if job.target.rpartition(":")[2] == description.name:
            return replace(job, dtypes=job.dtypes or list(description.dtypes))
    raise TunerError(f"{description.shapes} has no shapes for {description.name}")
