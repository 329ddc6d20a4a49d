"""One run of the program that libraries.py or inductor.py measures, a stage at a time."""

import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

_SAMPLE = 2**20  # elements of each result that are compared
_forked: dict = {}  # what the compiling processes inherit


def be_program(steps: Callable, out: Path, part: tuple[int, int], on_card: bool, graphs: bool) -> None:
    """Each line on stdin starts a stage, and one on stdout says how it went. A step that fails is left out."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch
    from triton.testing import do_bench

    every = steps(on_card)
    going, report, results = {name: every[name] for name in list(every)[part[0] :: part[1]]}, {}, {}

    def stage(work: Callable[[str], None]) -> None:
        before = len(going)
        for name in list(going):
            torch.manual_seed(list(every).index(name))
            try:
                work(name)
            except Exception:
                print(f"{name}: {traceback.format_exc()}", file=sys.stderr)
                del going[name]
        torch.save(results, out.with_suffix(".pt"))
        out.write_text(json.dumps(report))
        print("ok" if len(going) == before else "failed", file=answers, flush=True)

    def make(name: str) -> None:
        going[name] = going[name]()

    def first(name: str) -> None:
        start = time.perf_counter()
        results[name] = [t.detach().flatten()[:: t.numel() // _SAMPLE + 1].float().cpu() for t in going[name]()]
        report[name] = {"order": list(every).index(name), "first_s": time.perf_counter() - start}

    def measure(name: str) -> None:
        step = going[name]
        if on_card and graphs:  # or else the host's time would hide a small module's
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        step()
        if on_card:
            report[name]["step_us"] = 1e3 * do_bench(step, return_mode="median")

    stage(make)
    if out.name.startswith("ahead."):
        if sys.stdin.readline():
            _compile_ahead(list(going.values()))
            print("ok", file=answers, flush=True)
        return
    for work in (first, measure):
        if sys.stdin.readline():
            stage(work)


def _compile_ahead(steps: list[Callable]) -> None:
    """Fills Triton's cache with every config of the authors', on all cores. Their autotuners would use one."""
    import torch
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    from tuner.backends.triton_jit import OfflineCompiler, hash_installation
    from tuner.runtime.device import gpu_at

    def bench(autotuner, *args, config, **kwargs):
        autotuner.fn.run(*args, **kwargs, **config.all_kwargs())
        return [0.0] * 3

    launches = []
    JITFunction.run = lambda *args, **kwargs: launches.append((args, kwargs))
    Autotuner._bench = bench
    Autotuner.check_disk_cache = lambda autotuner, key, configs, benchmark: benchmark()  # it must save no choice
    for step in steps:
        step()
    hash_installation()
    compiler = OfflineCompiler(gpu_at(torch.device("cuda")))  # a forked process cannot use the card
    _forked.update(compiler=compiler, calls=[partial(JITFunction.run, *args, **kwargs) for args, kwargs in launches])
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        seconds = sum(pool.map(_compile, reversed(range(len(launches)))))  # the slowest are last
    print(f"Compiled {len(launches)} launches ahead, in {seconds:.0f} core-seconds", file=sys.stderr)


def _compile(index: int) -> float:
    compiler, call = _forked["compiler"], _forked["calls"][index]
    return sum(binary.seconds for binary in compiler.binaries(call, compiler.binaries(call)).values())
