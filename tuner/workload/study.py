"""A study: a TOML file of kernels, shapes, dtypes and a budget."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, located
from tuner.core.files import check_keys, read_toml
from tuner.core.goal import Goal
from tuner.formats.space import arch_tables
from tuner.workload.kernel_target import resolve_kernel, user_path
from tuner.workload.plan import Job, Plan, Request, parse_duration
from tuner.workload.shape_file import read_shape_file
from tuner.workload.shapes import distinct, expand, parse_dimension, parse_dtypes

FORMAT = 1
MAX_KERNELS = 100
_STUDY_KEYS = ("trials", "time", *vars(Goal()))
_WORKLOAD_KEYS = ("dtypes", "shapes", "shapes_file")


def read_study(path: Path, arch: str) -> Plan:
    data = read_toml(path, FORMAT)
    with located(path):
        if "values" in data and "kernels" not in data:
            raise TunerError("this is a search space, not a study; name the kernel that uses it")
        check_keys(data, ("kernels", *_STUDY_KEYS), "the study")
        tables = data.get("kernels")
        if not isinstance(tables, list) or not tables:
            raise TunerError('a study needs at least one [[kernels]] table, with a line such as target = "matmul"')
        if len(tables) > MAX_KERNELS:
            raise TunerError(f"a study may have {MAX_KERNELS} [[kernels]] tables, not {len(tables)}")
        jobs = []
        for number, table in enumerate(tables, 1):
            with located(f"[[kernels]] {number}"):
                jobs.append(_job(table, path.parent, arch))
        return Plan(jobs, *_budget(data), goal=Goal.named_in(data))


def study_jobs(path: Path, arch: str) -> list[Job]:
    return read_study(path, arch).jobs


def _budget(data: dict[str, Any]) -> tuple[int | None, float | None]:
    trials, time = data.get("trials"), data.get("time")
    if trials is not None and time is not None:
        raise TunerError("give trials or time, not both")
    trials = None if trials is None else parse_dimension("trials", trials)
    if trials is not None and (type(trials) is not int or trials < 1):
        raise TunerError(f"trials must be a whole number of at least 1, not {trials!r:.60}")
    return trials, None if time is None else parse_duration(str(time))


def _job(table: Any, folder: Path, arch: str) -> Job:
    for key in _STUDY_KEYS:
        if isinstance(table, dict) and key in table:
            raise TunerError(f"{key} is for the whole study; move it above the first [[kernels]]")
    check_keys(table, ("target", *_WORKLOAD_KEYS, "arch"), "the table")
    if not isinstance(table.get("target"), str):
        raise TunerError('it needs a target, such as "matmul" or "file.py:name"')
    requests, dtypes = _workload(table, folder)
    # Every architecture is read, so that a laptop finds the mistake that would stop the GPU host.
    for name, override in arch_tables(table).items():
        with located(f"[kernels.arch.{name}]"):
            check_keys(override, _WORKLOAD_KEYS, "the table")
            own_requests, own_dtypes = _workload(override, folder)
        if name == arch:
            requests, dtypes = own_requests or requests, own_dtypes or dtypes
    return Job(resolve_kernel(table["target"], folder), requests, dtypes)


def _workload(table: dict[str, Any], folder: Path) -> tuple[list[Request], list[str]]:
    for key in _WORKLOAD_KEYS:
        if table.get(key) in ([], ""):
            raise TunerError(f"{key} is empty; fill it or leave it out")
    dtypes = parse_dtypes(_listed(table.get("dtypes", [])))
    if "shapes_file" not in table:
        return distinct(_requests(_listed(table.get("shapes", [])))), dtypes
    if "shapes" in table:
        raise TunerError("give shapes or shapes_file, not both")
    if not isinstance(table["shapes_file"], str):
        raise TunerError(f"shapes_file must be one path, not {table['shapes_file']!r:.60}")
    return read_shape_file(user_path(table["shapes_file"], folder)), dtypes


def _requests(shapes: list[Any]) -> Iterator[Request]:
    for number, shape in enumerate(shapes, 1):
        with located(f"shape {number}"):
            if not isinstance(shape, dict):
                raise TunerError(f"write it as a table, such as {{M = 16, N = 4096}}, not {shape!r:.60}")
            requests = expand(list(shape.items()))
        yield from requests


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
