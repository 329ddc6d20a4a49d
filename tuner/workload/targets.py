"""A command's TARGET and flags, as a plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tuner.core.task import key_of
from tuner.formats.capture import split_target
from tuner.workload.capture_target import capture_jobs
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel, user_path
from tuner.workload.plan import Job, Plan, Request
from tuner.workload.retune import retune_job
from tuner.workload.shape_file import read_shape_file
from tuner.workload.shapes import distinct, parse_dtypes, parse_shape
from tuner.workload.study import read_study

__all__ = ["builtin_kernels", "read_plan"]


def read_plan(target: str, arch: str, shapes: Sequence[str], shapes_file: Path | None, dtypes: Sequence[str]) -> Plan:
    """What to tune. Shapes and dtypes that are given replace those of a study or a config file."""
    captured = split_target(target)
    plan = Plan([]) if captured else _read_target(target, arch)
    requests = distinct([*map(parse_shape, shapes), *(read_shape_file(shapes_file) if shapes_file else [])])
    if captured:
        return Plan(capture_jobs(user_path(captured[0], Path()), captured[1], arch, requests, parse_dtypes(dtypes)))
    jobs = [_override(job, requests, parse_dtypes(dtypes)) for job in plan.jobs]
    return replace(plan, jobs=[job for i, job in enumerate(jobs) if job not in jobs[:i]])


def _read_target(target: str, arch: str) -> Plan:
    if target.lower().endswith(".toml"):
        return read_study(user_path(target, Path()), arch)
    if target.lower().endswith(".json"):
        return Plan([retune_job(user_path(target, Path()))])
    return Plan([Job(resolve_kernel(target, Path()))])


def _override(job: Job, requests: list[Request], dtypes: list[str]) -> Job:
    if not requests and not dtypes:
        return job
    winners = {(old.dtype, key_of(old.shape)): old.first for old in job.requests if old.first}
    requests = requests or distinct(Request(old.shape) for old in job.requests)
    if not winners:
        return Job(job.target, requests, dtypes or job.dtypes)
    # A winner belongs to one dtype, so each request must name its own.
    dtypes = dtypes or list(dict.fromkeys(old.dtype for old in job.requests if old.dtype))
    spelled_out = [
        Request(request.shape, dtype, winners.get((dtype, key_of(request.shape))))
        for request in requests
        for dtype in ([request.dtype] if request.dtype else dtypes)
    ]
    return Job(job.target, distinct(spelled_out))
