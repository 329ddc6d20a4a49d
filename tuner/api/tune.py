"""`tuner search` and `tuner.tune`: from a target and options to each shape's winner."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from tuner.api import options
from tuner.api.observer import Observer
from tuner.bench.cards import Card, choose_card
from tuner.bench.workers.client import ForkServer
from tuner.core.errors import TunerError
from tuner.core.goal import Goal

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from tuner.api.scheduling import SearchOutcome
    from tuner.bench.device_group import DeviceGroup
    from tuner.cluster.manager import ClusterManager
    from tuner.workload.plan import Job, Plan


@dataclass(frozen=True)
class SearchOptions:
    """See `tuner.tune` for the fields."""

    gpu: str = "auto"
    devices: str | Iterable[int] | None = None
    cluster: str | None = None
    shapes: options.Shapes = None
    dtypes: Any = None
    model: str | os.PathLike[str] | None = None
    tp: int | None = None
    tokens: str | int | Iterable[int] | None = None
    projections: str | None = None
    engine: str | None = None
    ep: int | None = None
    routing: str | None = None
    trials: int | None = None
    time: str | float | None = None
    exhaustive: bool = False
    seed: int = 0
    sampler: "str | BaseSampler" = "surrogate"
    timeout: float | None = None
    jobs: int | None = None
    max_configs: int | None = None
    timing: str | None = None
    objective: str | None = None
    bitwise: bool | None = None
    launches_only: bool = False

    def __post_init__(self) -> None:
        if (self.trials is not None) + (self.time is not None) + bool(self.exhaustive) > 1:
            raise TunerError("give only one of --trials, --time and --exhaustive")
        options.check_positive("--trials", self.trials, whole=True)
        options.check_positive("--max-configs", self.max_configs, whole=True)
        options.check_positive("--tp", self.tp, whole=True)
        options.check_positive("--ep", self.ep, whole=True)
        options.check_card_options(self.gpu, self.seed, self.timeout, self.jobs)
        Goal.named_in(vars(self))
        if self.model is not None and self.shapes:
            raise TunerError("--model gives the shapes; leave out --shape and --shapes")
        if self.model is None and (self.tp is not None or self.tokens is not None):
            raise TunerError("--tp and --tokens need --model")
        if self.model is None and self.projections is not None:
            raise TunerError("--projections needs --model")
        if self.engine is None and (self.ep is not None or self.routing is not None):
            raise TunerError("--ep and --routing need --engine")
        if self.engine is not None and (self.model is None or self.projections is not None):
            raise TunerError("--engine needs --model, and takes no --projections")
        if self.devices is not None and self.cluster is not None:
            raise TunerError("give only one of --devices and --cluster; a worker uses the cards that it can see")

    @property
    def many_cards(self) -> bool:
        return self.devices is not None or self.cluster is not None or self.gpu.lower() == "all"


def tune(target: str | None, given: SearchOptions, observer: Observer, may_skip: bool = False) -> "SearchOutcome":
    """Searches the target's shapes, and records their winners. `given.time` counts from this call.

    With `may_skip`, a capture's kernels with the least to win may go without a search, and so without a result.
    """
    started = monotonic()
    if target is None and given.model is None:
        raise TunerError("name a TARGET, such as matmul, or give --model")
    if not given.many_cards:
        ForkServer.prestart(given.gpu)  # it imports torch while this process finds the card and imports the rest
    from tuner.bench.device_group import LocalDeviceGroup
    from tuner.bench.pool import WorkerPool, default_timeout
    from tuner.workload.plan import parse_duration

    trials, seconds = given.trials, None if given.time is None else parse_duration(str(given.time))
    with ExitStack() as stack:
        manager = stack.enter_context(_cluster_manager(given, observer)) if given.many_cards else None
        cards = manager.kinds() if manager else [choose_card(given.gpu)]
        plans = _plans(target, given, cards, observer)
        first = plans[cards[0].gpu.arch]
        for note in first.notes:
            observer.note(note)
        goal = first.goal.changed(vars(given))
        if trials is None and seconds is None and not given.exhaustive:
            trials, seconds = first.trials, first.seconds
        longest = math.inf if seconds is None else max(2.0, seconds / 4)  # one hang must not use up the budget
        timeouts = {card: given.timeout or min(default_timeout(card), longest) for card in cards}
        if manager:
            groups = manager.groups(timeouts, given.seed, [job.target for job in first.jobs])
        else:
            pool = stack.enter_context(WorkerPool(cards[0], timeouts[cards[0]], given.seed, given.jobs))
            groups = [LocalDeviceGroup(pool)]

        from tuner.api.fallback import with_launches_instead
        from tuner.api.scheduling import run_jobs  # Optuna and SciPy load while the card is set up
        from tuner.search.loop import Budget

        budget = Budget(trials, None if seconds is None else started + seconds, bool(given.exhaustive))
        jobs = {group: plans[group.gpu.arch].jobs for group in groups}
        sampler = "exhaustive" if given.exhaustive else given.sampler

        def search(jobs: "Mapping[DeviceGroup, Sequence[Job]]", budget: Budget) -> "SearchOutcome":
            return run_jobs(jobs, budget, sampler, given.seed, observer, given.max_configs, goal, may_skip)

        return with_launches_instead(search(jobs, budget), groups, search, budget, seconds, observer)


def _plans(target: str | None, given: SearchOptions, cards: Iterable[Card], observer: Observer) -> Mapping[str, "Plan"]:
    """What to tune, for each architecture among the cards."""
    from tuner.api.capture import left_alone, varied_despite_meaning
    from tuner.formats.capture import split_target
    from tuner.workload.engine import Serving, engine_plan
    from tuner.workload.model import read_model_plan
    from tuner.workload.targets import read_plan

    archs, dtypes = dict.fromkeys(card.gpu.arch for card in cards), options.listed(given.dtypes)
    if given.model is not None:
        tokens = None if given.tokens is None else options.comma_separated(given.tokens)
        if given.engine is not None:
            serving = Serving(given.engine, given.tp or 1, given.ep or 1, given.routing or "even")
            return {arch: engine_plan(Path(given.model), serving, tokens, arch, target, dtypes) for arch in archs}
        read = partial(read_model_plan, Path(given.model), given.tp, tokens)
        return {arch: read(arch, target, dtypes, given.projections) for arch in archs}
    assert target is not None
    if given.launches_only and not split_target(target):
        raise TunerError(f"--launches-only is for a capture, and {target} is none")
    for line in left_alone(target, given.launches_only):
        observer.note(line)
    for line in () if given.launches_only else varied_despite_meaning(target):
        observer.warn(line)
    shapes = options.listed_shapes(given.shapes)
    return {arch: read_plan(target, arch, shapes, None, dtypes, given.launches_only) for arch in archs}


def _cluster_manager(given: SearchOptions, observer: Observer) -> "ClusterManager":
    from tuner.cluster.hosts import ThisMachine
    from tuner.cluster.manager import ClusterManager

    if given.cluster is None:
        devices = options.parse_devices("all" if given.devices is None else options.comma_separated(given.devices))
        return ClusterManager(ThisMachine(devices), given.gpu, observer.warn, given.jobs)
    if find_spec("distributed") is None:
        raise TunerError("--cluster needs Dask: pip install 'triton-tuner[cluster]'")
    from tuner.cluster.dask_hosts import DaskHosts

    return ClusterManager(DaskHosts(given.cluster), given.gpu, observer.warn, given.jobs)
