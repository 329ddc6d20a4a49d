"""A transformer's operators as a plan, from a Hugging Face `config.json`.

Which kernels those are is data, in `studies/model_operators.toml`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tuner.core.errors import TunerError, choices
from tuner.core.expression import Expression
from tuner.core.task import Shape
from tuner.formats.table import clean
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel
from tuner.workload.model_config import packaged_table, read_sizes
from tuner.workload.model_fields import MAX_SIZE
from tuner.workload.plan import Job, Plan, Request
from tuner.workload.shapes import distinct, parse_dimension, parse_dtypes

DEFAULT_TOKENS = (1, 16, 4096)
PROJECTIONS = ("fused", "separate", "both")
_WITHOUT_FLOAT8 = re.compile(r"cpu|sm_(7\d|8[0-8])")


def model_plan(path: Path, tp: int, tokens: Sequence[int], arch: str, projections: str = "fused") -> Plan:
    """One rank's operators, for each number of tokens in a step. `path` is a `config.json` or its folder."""
    _check_size("--tp", tp)
    if projections not in PROJECTIONS:
        raise TunerError(f"unknown --projections {projections!r:.60}; {choices(str(projections), PROJECTIONS)}")
    sizes, dtype = read_sizes(path, tp)
    if arch == "cpu" and dtype == "bfloat16":  # which the interpreter computes wrongly
        dtype = "float16"
    sizes |= {"fused": projections != "separate", "separate": projections != "fused"}
    sizes["has_float8"] = has_float8(arch)
    plan, uncovered = operator_plan(packaged_table("model_operators.toml"), sizes, tokens, dtype)
    return replace(plan, notes=[f"The library has no kernel for: {'; '.join(uncovered)}."] if uncovered else [])


def has_float8(arch: str) -> bool:
    return not _WITHOUT_FLOAT8.fullmatch(arch)


def operator_plan(
    operators: Mapping[str, Any], sizes: Shape, tokens: Sequence[int], dtype: str | None
) -> tuple[Plan, list[str]]:
    """The kernels of a table such as `model_operators.toml` at these sizes, and what it says that they leave out."""
    for count in tokens:
        _check_size("--tokens", count)
    steps = [sizes | {"tokens": count} for count in tokens]
    for name, text in operators.get("names", {}).items():
        for step in steps:
            step[name] = _value(text, step)
    for row in operators.get("refused", ()):
        if _value(row["when"], steps[0]):
            raise TunerError(row["why"].format_map(steps[0]))
    layers = _rows(operators.get("linears", ()), steps[:1])
    linears = [step | {"bias": False} | layer for layer in layers for step in steps]
    jobs = []
    for table in operators["kernels"]:
        shapes = [*_rows(table.get("for_each_linear", ()), linears), *_rows(table.get("shapes", ()), steps)]
        if requests := distinct(map(_request, shapes)):
            jobs.append(Job(resolve_kernel(table["target"], Path()), requests, [dtype] if dtype else []))
    return Plan(jobs), [row["what"] for row in operators["uncovered"] if _value(row["when"], steps[0])]


def _check_size(flag: str, value: int) -> None:
    if not 1 <= value <= MAX_SIZE:
        raise TunerError(f"{flag} must be from 1 to {MAX_SIZE:,}, not {value}")


def read_model_plan(
    path: Path,
    tp: int | None,
    tokens: str | None,
    arch: str,
    target: str | None,
    dtypes: Sequence[str],
    projections: str | None = None,
) -> Plan:
    """The same from a command's flags. A `target` keeps only that kernel, and `dtypes` replace the model's."""
    counts = DEFAULT_TOKENS if tokens is None else parse_tokens(tokens)
    plan = model_plan(path, 1 if tp is None else tp, counts, arch, projections or "fused")
    if target is not None:
        used, wanted = {job.target for job in plan.jobs}, resolve_kernel(target, Path())
        if wanted not in used:
            names = ", ".join(name for name, place in builtin_kernels().items() if place in used)
            raise TunerError(f"this model does not use {target}; it uses {names}")
        plan = Plan([job for job in plan.jobs if job.target == wanted])
    return replace(plan, jobs=[replace(job, dtypes=parse_dtypes(dtypes) or job.dtypes) for job in plan.jobs])


def _rows(rows: Iterable[Mapping[str, str]], cases: Sequence[Shape]) -> Iterator[Shape]:
    """Each row's values, in each case for which its `when` holds."""
    for row in rows:
        for case in cases:
            if _value(row.get("when", "True"), case):
                yield {name: _value(text, case) for name, text in row.items() if name != "when"}


def _request(shape: Shape) -> Request:
    dtype = shape.pop("dtype", None)
    return Request(shape, None if dtype is None else str(dtype))


def parse_tokens(text: str) -> list[int]:
    parts = re.findall(r"[^,;\s]+", clean(text))
    counts = [parse_dimension("--tokens", part) for part in parts]
    # A leading zero is most likely the rest of 4,096.
    if not parts or any(type(count) is not int for count in counts) or any(re.match(r"0\d", part) for part in parts):
        raise TunerError(f"--tokens takes whole numbers with commas between them, as in 1,16,4096, not {text!r:.60}")
    return list(map(int, counts))


def _value(text: str, known: Shape) -> Any:
    value = np.asarray(Expression(text).evaluate(known)).item()
    return int(value) if isinstance(value, float) else value
