"""Compiles a few configs of every Triton kernel for three cards. A script, since it needs Triton's compiler."""

import json
import math
import multiprocessing
import sys

import numpy as np
import torch

from tuner.backends.meta_device import shaped_inputs
from tuner.backends.triton_key import hash_installation
from tuner.bench.cards import Card
from tuner.bench.workers.compiler import Compiler
from tuner.bench.workers.loading import load
from tuner.core.domain import RuleDomain
from tuner.core.gpu import Gpu
from tuner.core.space import facts_of
from tuner.core.task import Task, text_of
from tuner.workload.kernel_target import builtin_kernels
from tuner.workload.study import study_jobs

CARDS = [Gpu("A100", 80, 108, 166912), Gpu("H100", 90, 132, 232448), Gpu("B200", 100, 148, 232448)]
OTHERS = {"sm_80": 0, "sm_90": 2, "sm_100": 0}  # configs besides the default


def tasks_of(target, gpu):
    template = load(target).template
    job = next(job for job in study_jobs(template.shapes, gpu.arch) if job.target == target)
    for request in job.requests:
        dtype = request.dtype or job.dtypes[0]
        shape = template.shape_of(shaped_inputs(template, request.shape, getattr(torch, dtype)))
        yield Task(template.name, gpu.name, dtype, shape)


def choices(task, config):
    """Words and flags choose between algorithms. Numbers mostly size tiles."""
    return {item for item in (*task.shape.items(), *config.items()) if isinstance(item[1], bool | str)}


def work(config):
    """Compile time follows each thread's share of a tile."""
    sizes = [max(value, 1) for name, value in config.items() if type(value) is int and name != "num_warps"]
    return math.prod(sizes) / config.get("num_warps", 4)


def picks(template, tasks, gpu):
    """The default, then the cheapest configs that make the most choices not yet made."""
    space, rng = template.space.for_arch(gpu.arch), np.random.default_rng(0)
    chosen = [(tasks[0], template.default_for(tasks[0].shape, getattr(torch, tasks[0].dtype), gpu))]
    pool = []
    for task in tasks:
        domain = RuleDomain(space, facts_of(task.shape, task.dtype, gpu))
        pool += [(task, domain.decode(row)) for row in domain.candidates(40, rng)[0]]
    for _ in range(OTHERS[gpu.arch]):
        made = set().union(*(choices(*pick) for pick in chosen))
        best = min(pool, key=lambda pick: (-len(choices(*pick) - made), work(pick[1])))
        chosen += [best] if choices(*best) - made else []
    return chosen


def compile_for(gpu):
    compiler, report = Compiler(Card(gpu, 2**36), 0), []
    for name, chosen in PICKS[gpu].items():
        for task, config in chosen:
            target = builtin_kernels()[name]
            built = compiler.build(target, task, config, compiler.plan(target, task, config))
            failures = [binary.reason for binary in built.values() if binary.status != "ok"]
            problem = failures[0] if failures else None if built else "the host function launched nothing"
            report.append({"kernel": name, "arch": gpu.arch, "case": f"{task} {text_of(config)}", "problem": problem})
    return report


targets = {name: builtin_kernels()[name] for name in sys.argv[1:] or builtin_kernels()}
targets = {name: target for name, target in targets.items() if not load(target).template.reach.cuda_files}
PICKS = {
    gpu: {name: picks(load(target).template, list(tasks_of(target, gpu)), gpu) for name, target in targets.items()}
    for gpu in CARDS
}
hash_installation()
# Triton remembers its target, so each card gets a fork of its own.
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as forks:
    print(json.dumps([line for report in forks.map(compile_for, CARDS, chunksize=1) for line in report]))
