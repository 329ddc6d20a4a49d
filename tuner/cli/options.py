"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_TARGETS = "A built-in kernel, file.py:name, module:name, a study's TOML file, a config file or a capture."
Target = Annotated[str, typer.Argument(metavar="TARGET", help=_TARGETS)]
OptionalTarget = Annotated[str | None, typer.Argument(metavar="TARGET", help=_TARGETS, show_default=False)]
Gpu = Annotated[
    str, typer.Option("--gpu", metavar="NAME", help="The card to insist on, such as h100; auto; or cpu to interpret.")
]
Gpus = Annotated[
    str,
    typer.Option(
        "--gpu",
        metavar="NAME",
        help="The card to insist on, such as h100; auto; all, for every kind; or cpu to interpret.",
    ),
]
Devices = Annotated[
    str | None, typer.Option("--devices", metavar="0,1,2,3", help="Use these cards of this machine together, or all.")
]
Cluster = Annotated[
    str | None, typer.Option("--cluster", metavar="ADDRESS", help="Use the cards of this Dask scheduler's workers.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="M=16,N=4096", help="A shape; a size may be a range, as 1..8192. Give it again for more."
    ),
]
ShapesFile = Annotated[Path | None, typer.Option("--shapes", metavar="FILE", help="Shapes from CSV, TSV or JSON.")]
Model = Annotated[
    Path | None, typer.Option("--model", metavar="PATH", help="Tune the operators of this Hugging Face config.json.")
]
Ranks = Annotated[int | None, typer.Option("--tp", metavar="N", help="The model's tensor-parallel size.")]
Tokens = Annotated[str | None, typer.Option("--tokens", metavar="1,16,4096", help="The model's tokens in a step.")]
Projections = Annotated[
    str | None,
    typer.Option("--projections", metavar="KIND", help="The model's linear layers: fused (default), separate or both."),
]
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
Timing = Annotated[
    str | None,
    typer.Option(
        "--timing",
        metavar="cold|warm|sustained",
        help="With L2 cold; in a CUDA graph with L2 warm; or under steady load, with energy.",
    ),
]
Objective = Annotated[
    str | None,
    typer.Option("--objective", metavar="time|energy", help="What a winner has least of. Energy means sustained."),
]
Bitwise = Annotated[
    bool | None,
    typer.Option("--bitwise/--no-bitwise", help="Only configs whose results equal the default's bit for bit."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", metavar="N", help="Compiling processes.  [default: the usable cores, less two]")
]
LaunchesOnly = Annotated[
    bool, typer.Option("--launches-only", help="Of a capture: keep to launches, and leave host functions as written.")
]
