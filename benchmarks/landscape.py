"""Times every config of a study's shapes, and writes them as a landscape for `tuner replay` and replay.py.

python benchmarks/landscape.py studies/ragged_matmul.toml ragged.csv.gz

It is for studying samplers. No result is checked, which makes it several times as quick as `tuner search --exhaustive`.
Each config is timed once with L2 cold, and each shape's fastest then race. Their rows have the race's median.
"""

import argparse
import json
import multiprocessing
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from tuner.backends.triton_key import hash_installation
from tuner.bench.cards import Card, choose_card
from tuner.bench.pool import spare_cores
from tuner.bench.timing.timer import ColdTimer
from tuner.bench.workers.compiler import Compiler
from tuner.bench.workers.describer import Describer
from tuner.bench.workers.loading import load
from tuner.core.domain import RuleDomain
from tuner.core.measurement import Measurement, Trial
from tuner.core.space import facts_of
from tuner.core.task import Key, Task, key_of
from tuner.formats.landscape import write_landscape
from tuner.workload.study import study_jobs

_RACES = (64, 2), (24, 6), (8, 16)  # the configs of each shape that are timed again, and how often
_BATCH = 16
_worker: dict[str, Compiler] = {}

Item = tuple[str, Key, list[Task]]  # a target, a config, and the tasks whose rules allow it


def items_of(study: Path, card: Card) -> Iterator[Item]:
    describer = Describer(card)
    for job in study_jobs(study, card.gpu.arch):
        space, allowed = describer.describe(job.target).space, defaultdict(list)
        for request in job.requests:
            task = describer.resolve(job.target, request.shape, request.dtype or job.dtypes[0]).task
            domain = RuleDomain(space, facts_of(task.shape, task.dtype, card.gpu))
            for row in domain.candidates(10**6, np.random.default_rng(0))[0]:
                allowed[key_of(domain.decode(row))].append(task)
        yield from ((job.target, key, tasks) for key, tasks in allowed.items())


def _start_compiler(card: Card) -> None:
    _worker["compiler"] = Compiler(card, niceness=10)


def _compile(item: Item) -> tuple[Item, list[Measurement]]:
    (target, key, tasks), compiler, built, found = item, _worker["compiler"], {}, []
    for task in tasks:
        names = compiler.plan(target, task, dict(key))
        if missing := [name for name in names if name not in built]:
            built |= compiler.build(target, task, dict(key), missing)
        binaries = [binary for name in names if (binary := built.get(name))]
        status = next((binary.status for binary in binaries if binary.status != "ok"), "ok")
        found.append(Measurement(status, binary="+".join(names), compile_s=round(sum(b.seconds for b in binaries), 3)))
    return item, found


def _load(call: Callable[[], object], compiled: Measurement) -> Measurement:
    try:
        call()
    except OutOfResources:
        return replace(compiled, status="out_of_resources")
    return compiled


class Recorder:
    def __init__(self, card: Card) -> None:
        self._timer, self._calls = ColdTimer(card), dict[Task, partial]()
        self._baselines: dict[Task, Callable[[], object]] = {}
        self._loaded: dict[str | None, Measurement] = {}  # by binary; only the first compile of each takes time
        self.found: dict[Task, dict[Key, Measurement]] = defaultdict(dict)

    def _call(self, target: str, task: Task) -> partial:
        if task not in self._calls:
            template = load(target).template
            args, kwargs = template.make_inputs(task.shape, getattr(torch, task.dtype), torch.device("cuda"))
            self._calls[task] = partial(template.function, *args, **kwargs)
            self._baselines[task] = partial(template.baseline, *args, **kwargs)
        return self._calls[task]

    def _time(self, calls: list[Callable[[], object]]) -> list[float]:
        batches = (calls[start : start + _BATCH] for start in range(0, len(calls), _BATCH))
        return [us for batch in batches for us in self._timer.time(batch, lambda: None)]

    def add(self, item: Item, compiled: list[Measurement]) -> None:
        (target, key, tasks), calls = item, {}
        for task, measurement in zip(tasks, compiled, strict=True):
            call = partial(self._call(target, task), config=dict(key))
            if measurement.binary not in self._loaded:
                self._loaded[measurement.binary] = _load(call, measurement) if measurement.ok else measurement
            self.found[task][key] = self._loaded[measurement.binary]
            if self.found[task][key].ok:
                calls[task] = call
        for task, us in zip(calls, self._time([*calls.values()]), strict=True):
            self.found[task][key] = replace(self.found[task][key], latency_us=round(us, 2), samples=1)

    def race(self, task: Task) -> float:
        """Times the task's fastest again. Returns the baseline's time in the last of those races."""
        own = self.found[task]
        ranked = sorted((key for key in own if own[key].ok), key=lambda key: own[key].latency_us)
        self._baselines[task]()
        for count, rounds in _RACES:
            calls = [*(partial(self._calls[task], config=dict(key)) for key in ranked[:count]), self._baselines[task]]
            timings = self._time(calls * rounds)
            for place, key in enumerate(ranked[:count]):
                own[key] = replace(own[key], latency_us=round(median(timings[place :: len(calls)]), 2), samples=rounds)
            ranked = sorted(ranked[:count], key=lambda key: own[key].latency_us)
        return median(timings[len(calls) - 1 :: len(calls)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--seconds", type=float, default=600, help="after these, the remaining configs are left out")
    options, began = parser.parse_args(), time.monotonic()
    card = choose_card(options.gpu)
    hash_installation()
    with multiprocessing.get_context("fork").Pool(spare_cores(1), _start_compiler, [card]) as pool:
        random.Random(0).shuffle(items := list(items_of(options.study, card)))
        compiled, recorder, done = pool.imap_unordered(_compile, items), Recorder(card), 0
        while done < len(items) and time.monotonic() - began < options.seconds:
            recorder.add(*next(compiled))
            done += 1
    print(f"{card.gpu.name}: {done:,} of {len(items):,} configs in {time.monotonic() - began:.0f} s")
    for task, own in recorder.found.items():
        baseline_us = recorder.race(task)
        best = min((key for key in own if own[key].samples == _RACES[-1][1]), key=lambda key: own[key].latency_us)
        print(json.dumps({**task.shape, "config": dict(best), "us": own[best].latency_us, "baseline_us": baseline_us}))
    found = recorder.found.items()
    write_landscape(options.output, (Trial(task, dict(key), each) for task, own in found for key, each in own.items()))


if __name__ == "__main__":
    main()
