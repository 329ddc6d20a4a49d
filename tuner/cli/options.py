"""Options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from tuner.core.errors import TunerError

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A built-in kernel, file.py:name, module:name, a study's TOML file or a config file."
    ),
]
Gpu = Annotated[
    str, typer.Option("--gpu", metavar="NAME", help="The card to insist on, such as h100; auto; or cpu to interpret.")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="M=16,N=4096", help="A shape. Give it again for more.")
]
ShapesFile = Annotated[Path | None, typer.Option("--shapes", metavar="FILE", help="Shapes from CSV, TSV or JSON.")]
Dtypes = Annotated[
    list[str] | None, typer.Option("--dtype", metavar="NAME", help="Such as bfloat16 or fp32. Give it again for more.")
]
Trials = Annotated[int | None, typer.Option("--trials", metavar="N", help="Configs to try for each shape.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Seeds the sampler and the inputs.")]
Sampler = Annotated[
    str, typer.Option("--sampler", metavar="NAME", help="Ours, or one of Optuna's such as tpe or random.")
]
Timeout = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", help="For one run of one config.  [default: 10; 60 on cpu]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_MOST = 10**6


def check_positive(flag: str, value: float | None) -> None:
    if value is not None and (math.isnan(value) or not 0 < value <= _MOST):
        raise TunerError(f"{flag} must be above 0 and at most {_MOST:,}, not {value:g}")
