"""A command's TARGET and flags, as a plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, located
from tuner.core.task import key_of
from tuner.formats.capture import CAPTURED, split_target
from tuner.formats.config_file import ConfigFile, read_config_file
from tuner.workload.capture_target import capture_jobs
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel, user_path
from tuner.workload.plan import Job, Plan, Request
from tuner.workload.shape_file import read_shape_file
from tuner.workload.shapes import distinct, parse_dtypes, parse_mapping, parse_shape
from tuner.workload.study import read_study

__all__ = ["builtin_kernels", "read_plan", "retune_job"]


def read_plan(
    target: str,
    arch: str,
    shapes: Sequence[object],
    shapes_file: Path | None,
    dtypes: Sequence[object],
    launches_only: bool = False,
) -> Plan:
    """What to tune. Shapes and dtypes that are given replace those of a study or a config file.

    A shape is text such as `M=16,N=4`, a dict, or the `Path` of a shape file.
    """
    captured = split_target(target)
    plan = Plan([]) if captured else _read_target(target, arch)
    requests = distinct(each for shape in [*shapes, *filter(None, [shapes_file])] for each in _requests(shape))
    if captured:
        folder = user_path(captured[0], Path())
        return Plan(capture_jobs(folder, captured[1], arch, requests, parse_dtypes(dtypes), launches_only))
    jobs = [_override(job, requests, parse_dtypes(dtypes)) for job in plan.jobs]
    return replace(plan, jobs=[job for i, job in enumerate(jobs) if job not in jobs[:i]])


def _requests(shape: object) -> list[Request]:
    if isinstance(shape, str):
        return [parse_shape(shape)]
    return read_shape_file(shape) if isinstance(shape, Path) else parse_mapping(shape)


def _read_target(target: str, arch: str) -> Plan:
    if target.lower().endswith(".toml"):
        return read_study(user_path(target, Path()), arch)
    if target.lower().endswith(".json"):
        job = retune_job(user_path(target, Path()))
        return Plan([job], goal=job.goal)
    return Plan([Job(resolve_kernel(target, Path()))])


def _override(job: Job, requests: list[Request], dtypes: list[str]) -> Job:
    if not requests and not dtypes:
        return job
    winners = {(old.dtype, key_of(old.shape)): old.first for old in job.requests if old.first}
    requests = requests or distinct(Request(old.shape, weight=old.weight) for old in job.requests)
    if not winners:
        return replace(job, requests=requests, dtypes=dtypes or job.dtypes)
    # A winner belongs to one dtype, so each request must name its own.
    dtypes = dtypes or list(dict.fromkeys(old.dtype for old in job.requests if old.dtype))
    spelled_out = [
        Request(request.shape, dtype, winners.get((dtype, key_of(request.shape))), request.weight)
        for request in requests
        for dtype in ([request.dtype] if request.dtype else dtypes)
    ]
    return replace(job, requests=distinct(spelled_out))


def retune_job(path: Path) -> Job:
    """An exported config file as a job: its shapes and ranges again, old winners first."""
    file = read_config_file(path)
    with located(path):
        if not file.tuned:
            raise TunerError("it has no entries, so there is no shape to tune")
        if (file.template or "").startswith(CAPTURED):
            raise TunerError("it holds pins, and their launches are in a capture; name that, as in train.capture")
        requests = [Request(entry.shape, dtype_name(entry.dtype), entry.config, entry.weight) for entry in file.entries]
        requests += [Request(each.shape, dtype_name(each.dtype), weight=each.weight) for each in file.ranges]
        return Job(_find_template(file, path.resolve()), distinct(requests), goal=file.goal)


def _find_template(file: ConfigFile, path: Path) -> str:
    builtin = builtin_kernels().get(file.kernel)
    if file.template is None:
        if builtin is None:
            raise TunerError(f'it does not say where {file.kernel} is; add "template": "module:{file.kernel}"')
        return builtin
    module, _, name = file.template.rpartition(":")
    if not name or not all(part and "/" not in part for part in module.split(".")):
        raise TunerError(f"its template must be module:name, not {file.template!r:.60}")
    if builtin and builtin.partition(":")[0] == module:
        return builtin
    parts = module.split(".")
    home = path.parent.parent.parent  # of configs/<kernel>/<gpu>.json
    places = [home / f"{parts[-1]}.py", *([home / "__init__.py"] if home.name == parts[-1] else [])]
    places += [Path.cwd() / f"{'/'.join(parts)}.py", Path.cwd().joinpath(*parts, "__init__.py")]
    for place in places:
        if place.is_file():
            return f"{place.resolve()}:{name}"
    return file.template
