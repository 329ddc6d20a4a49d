"""`tuner search`."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli import options
from tuner.cli.render.console import note, warn
from tuner.core.errors import TunerError

if TYPE_CHECKING:
    from tuner.cluster.manager import ClusterManager


def search(
    target: options.OptionalTarget = None,
    gpu: options.Gpus = "auto",
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    shape: options.Shapes = None,
    shapes: options.ShapesFile = None,
    model: options.Model = None,
    tp: options.Ranks = None,
    tokens: options.Tokens = None,
    dtype: options.Dtypes = None,
    trials: options.Trials = None,
    duration: Annotated[str | None, typer.Option("--time", metavar="30s", help="Time for the whole command.")] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every config.")] = False,
    seed: options.Seed = 0,
    sampler: options.Sampler = "surrogate",
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest correct config for each shape.

    With no budget, the search stops when more trials stop paying. Running it again resumes it.
    """
    started = time.monotonic()
    from tuner.bench.workers.client import EarlyForkServer

    if (trials is not None) + (duration is not None) + exhaustive > 1:
        raise TunerError("give only one of --trials, --time and --exhaustive")
    options.check_positive("--trials", trials)
    options.check_positive("--timeout", timeout)
    if model is not None and (shape or shapes):
        raise TunerError("--model gives the shapes; leave out --shape and --shapes")
    if model is None and (tp is not None or tokens is not None):
        raise TunerError("--tp and --tokens need --model")
    if model is None and target is None:
        raise TunerError("name a TARGET, such as matmul, or give --model")
    if devices is not None and cluster is not None:
        raise TunerError("give only one of --devices and --cluster; a worker uses the cards that it can see")
    many = devices is not None or cluster is not None or gpu.lower() == "all"

    with _resumable(), ExitStack() as stack:
        # The workers import torch while this process finds the card and imports the rest.
        early = None if many else stack.enter_context(EarlyForkServer(gpu))
        from tuner.bench.cards import choose_card
        from tuner.bench.pool import WorkerPool, default_timeout
        from tuner.cli.render.launches import note_left_alone
        from tuner.workload.duration import parse_duration
        from tuner.workload.model import read_model_plan
        from tuner.workload.targets import read_plan

        seconds = None if duration is None else parse_duration(duration)
        fleet = stack.enter_context(_fleet(gpu, devices, cluster)) if many else None
        cards = fleet.kinds() if fleet else [choose_card(gpu)]
        archs = dict.fromkeys(card.gpu.arch for card in cards)
        if model is not None:
            plans = {arch: read_model_plan(model, tp, tokens, arch, target, dtype or []) for arch in archs}
        elif target is not None:
            plans = {arch: read_plan(target, arch, shape or [], shapes, dtype or []) for arch in archs}
            note_left_alone(target)
        if trials is None and seconds is None and not exhaustive:
            trials, seconds = plans[cards[0].gpu.arch].trials, plans[cards[0].gpu.arch].seconds
        longest = math.inf if seconds is None else max(2.0, seconds / 4)  # one hang must not use up the budget
        timeouts = {card: timeout or min(default_timeout(card), longest) for card in cards}
        if fleet:
            groups = fleet.groups(timeouts, seed, [job.target for job in plans[cards[0].gpu.arch].jobs])
        else:
            pool = stack.enter_context(WorkerPool(cards[0], timeouts[cards[0]], seed, early))
            from tuner.bench.device_group import LocalDeviceGroup

            groups = [LocalDeviceGroup(pool)]

        from tuner.api.tune import Tuning
        from tuner.search.loop import Budget

        budget = Budget(trials, None if seconds is None else started + seconds, exhaustive)
        tuning = Tuning("exhaustive" if exhaustive else sampler, seed, started)
        succeeded = tuning.run({group: plans[group.gpu.arch].jobs for group in groups}, budget, as_json)
    raise typer.Exit(0 if succeeded else 1)


def _fleet(gpu: str, devices: str | None, cluster: str | None) -> "ClusterManager":
    from tuner.cluster.hosts import ThisMachine
    from tuner.cluster.manager import ClusterManager

    if cluster is None:
        return ClusterManager(ThisMachine(options.parse_devices("all" if devices is None else devices)), gpu, warn)
    if find_spec("distributed") is None:
        raise TunerError("--cluster needs Dask: pip install 'triton-tuner[cluster]'")
    from tuner.cluster.dask_hosts import DaskHosts

    return ClusterManager(DaskHosts(cluster), gpu, warn)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. Finished trials are kept, and the same command resumes.", "yellow")
        raise typer.Exit(130) from None
