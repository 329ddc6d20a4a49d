"""`tuner search`."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli import options
from tuner.cli.render.console import note

if TYPE_CHECKING:
    from tuner.api.scheduling import SearchOutcome


def search(
    target: options.OptionalTarget = None,
    gpu: options.Gpus = "auto",
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    shape: options.Shapes = None,
    shapes: options.ShapesFile = None,
    model: options.Model = None,
    tp: options.Ranks = None,
    engine: Annotated[
        str | None, typer.Option("--engine", metavar="NAME", help="Tune the model on the kernels of vllm or sglang.")
    ] = None,
    ep: Annotated[int | None, typer.Option("--ep", metavar="N", help="The engine's expert-parallel size.")] = None,
    routing: Annotated[
        str | None,
        typer.Option("--routing", metavar="KIND", help="How tokens choose experts: even (default) or skewed."),
    ] = None,
    tokens: options.Tokens = None,
    projections: options.Projections = None,
    dtype: options.Dtypes = None,
    trials: options.Trials = None,
    duration: Annotated[str | None, typer.Option("--time", metavar="30s", help="Time for the whole command.")] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every config.")] = False,
    max_configs: Annotated[
        int | None,
        typer.Option("--max-configs", metavar="N", help="Cover the ranges with at most N configs.  [default: 48]"),
    ] = None,
    timing: options.Timing = None,
    objective: options.Objective = None,
    bitwise: options.Bitwise = None,
    seed: options.Seed = 0,
    sampler: options.Sampler = "surrogate",
    timeout: options.Timeout = None,
    jobs: options.Jobs = None,
    launches_only: options.LaunchesOnly = False,
    as_json: options.Json = False,
) -> None:
    """Find the fastest correct config for each shape.

    With no budget, the search stops when more trials stop paying. Running it again resumes it.
    """
    started = time.monotonic()
    from tuner.api.tune import SearchOptions, tune
    from tuner.cli.render.progress import Progress

    given = SearchOptions(
        gpu=gpu,
        devices=devices,
        cluster=cluster,
        shapes=[*(shape or []), *filter(None, [shapes])],
        dtypes=dtype,
        model=model,
        tp=tp,
        engine=engine,
        ep=ep,
        routing=routing,
        tokens=tokens,
        projections=projections,
        trials=trials,
        time=duration,
        exhaustive=exhaustive,
        seed=seed,
        sampler=sampler,
        timeout=timeout,
        jobs=jobs,
        max_configs=max_configs,
        timing=timing,
        objective=objective,
        bitwise=bitwise,
        launches_only=launches_only,
    )
    try:
        with Progress() as progress:
            outcome = tune(target, given, progress)
    except KeyboardInterrupt:
        note("Interrupted. Finished trials are kept, and the same command resumes.", "yellow")
        raise
    from tuner.cli.render.table import print_results

    if not outcome.error or (outcome.results and not as_json):
        print_results(outcome.results, as_json, outcome.ranges)
    if outcome.error:
        raise outcome.error
    _note_changes(target or "", outcome)
    _note_time(outcome, started, given.many_cards)
    _note_next_step(outcome, engine is not None)
    raise typer.Exit(0 if all(result.status == "ok" for result in [*outcome.results, *outcome.ranges]) else 1)


def _note_changes(target: str, outcome: "SearchOutcome") -> None:
    from tuner.api.capture import write_changes

    table, file = write_changes(target, outcome.results)
    if table:
        note(f"What to change in the source{f' (also in {file})' if file else ''}:", "bold")
        note(table)


def _note_time(outcome: "SearchOutcome", started: float, many_cards: bool) -> None:
    after = f", the first after {outcome.first_trial_at - started:.1f} s" if outcome.first_trial_at else ""
    note(f"Took {time.monotonic() - started:.1f} s: {outcome.new_trials:,} new trials{after}.")
    parts = {"inputs": "prepare", "trials": "trial", "finals": "race", "full gate": "check"}
    for gpu, usage in outcome.usage.items():
        spent = ", ".join(f"{label} {usage.busy_s[method] / usage.cards:.1f} s" for label, method in parts.items())
        who = f"each of {usage.cards} x {gpu.name}" if many_cards else "card" if gpu.capability else "interpreter"
        note(f"  {who}: {spent}", "dim")
        if gpu.capability:
            each = usage.busy_s["build"] / usage.cores
            note(f"  compiling: {usage.binaries:,} binaries, {each:.1f} s on each of {usage.cores} cores", "dim")


def _note_next_step(outcome: "SearchOutcome", for_engine: bool) -> None:
    from tuner.workload.targets import builtin_kernels

    won = [kernel.description for kernel in outcome.kernels if any(r.status == "ok" for r in kernel.results)]
    if any(description.captured for description in won):
        note("Next: tuner run -- COMMAND", "bold")
    results = [(kernel.description.origin.template, result) for kernel in outcome.kernels for result in kernel.results]
    taken_along = {name for own, result in results if result.status == "ok" for name in result.backward if name != own}
    named = [each for each in won if not each.captured and each.origin.template not in taken_along]
    targets = {each.target: each.name for each in named or won if not each.captured}
    if len(targets) > 1 or (targets and for_engine):
        note("Next: tuner export", "bold")
        return
    for target, name in targets.items():
        shown = name if builtin_kernels().get(name) == target else target.removeprefix(f"{Path.cwd()}/")
        note(f"Next: tuner export {shlex.quote(shown)}", "bold")
