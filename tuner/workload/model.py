"""A model's operators as a plan. Which kernels those are is data, in `studies/model_operators.toml`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.expression import Expression
from tuner.core.files import read_toml
from tuner.core.task import Shape
from tuner.workload.dimension import clean, parse_dimension
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel
from tuner.workload.model_sizes import MAX_SIZE, read_model
from tuner.workload.plan import Job, Plan, Request
from tuner.workload.shapes import distinct, parse_dtypes

FORMAT = 1
DEFAULT_TOKENS = (1, 16, 4096)


def model_plan(path: Path, tp: int, tokens: Sequence[int], arch: str) -> Plan:
    """One rank's operators, for each number of tokens in a step. `path` is a `config.json` or its folder."""
    for flag, value in [("--tp", tp), *(("--tokens", count) for count in tokens)]:
        if not 1 <= value <= MAX_SIZE:
            raise TunerError(f"{flag} must be from 1 to {MAX_SIZE:,}, not {value}")
    sizes, dtype = read_model(path, tp)
    if arch == "cpu" and dtype == "bfloat16":  # which the interpreter computes wrongly
        dtype = "float16"
    operators = read_toml(Path(str(files("tuner.studies") / "model_operators.toml")), FORMAT)
    steps = [sizes | {"tokens": count} for count in tokens]
    for name, text in operators["names"].items():
        for step in steps:
            step[name] = _value(text, step)
    jobs = []
    for table in operators["kernels"]:
        requests = distinct(
            Request({name: _value(text, step) for name, text in shape.items() if name != "when"})
            for shape in table["shapes"]
            for step in steps
            if _value(shape.get("when", "True"), step)
        )
        if requests:
            jobs.append(Job(resolve_kernel(table["target"], Path()), requests, [dtype] if dtype else []))
    return Plan(jobs)


def read_model_plan(
    path: Path, tp: int | None, tokens: str | None, arch: str, target: str | None, dtypes: Sequence[str]
) -> Plan:
    """The same from a command's flags. A `target` keeps only that kernel, and `dtypes` replace the model's."""
    counts = DEFAULT_TOKENS if tokens is None else _parse_tokens(tokens)
    jobs = model_plan(path, 1 if tp is None else tp, counts, arch).jobs
    if target is not None:
        used, wanted = {job.target for job in jobs}, resolve_kernel(target, Path())
        if wanted not in used:
            names = ", ".join(name for name, place in builtin_kernels().items() if place in used)
            raise TunerError(f"this model does not use {target}; it uses {names}")
        jobs = [job for job in jobs if job.target == wanted]
    return Plan([replace(job, dtypes=parse_dtypes(dtypes) or job.dtypes) for job in jobs])


def _parse_tokens(text: str) -> list[int]:
    parts = re.findall(r"[^,;\s]+", clean(text))
    counts = [parse_dimension("--tokens", part) for part in parts]
    # A leading zero is most likely the rest of 4,096.
    if not parts or any(type(count) is not int for count in counts) or any(re.match(r"0\d", part) for part in parts):
        raise TunerError(f"--tokens takes whole numbers with commas between them, as in 1,16,4096, not {text!r:.60}")
    return list(map(int, counts))


def _value(text: str, known: Shape) -> Any:
    value = np.asarray(Expression(text).evaluate(known)).item()
    return int(value) if isinstance(value, float) else value
