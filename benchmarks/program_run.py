"""One run of the program that programs.py measures, a stage at a time."""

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
from statistics import median

_SAMPLE = 2**20  # elements of each result that are compared
_HELD_CYCLES = 8_000_000  # about 4 ms, in which the host can queue a whole step
_forked: dict = {}  # what the compiling processes inherit


def be_program(steps: Callable, out: Path, part: tuple[int, int], on_card: bool, graphs: bool, compiled: bool) -> None:
    """Each line on stdin starts a stage, and one on stdout says how it went. A step that fails is left out."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch
    from triton.testing import do_bench

    every = steps(on_card)
    going, report, results = {name: every[name] for name in list(every)[part[0] :: part[1]]}, {}, {}
    timings: dict[tuple[str, str], list[float]] = {}
    waits = take_turns(out.with_name("card")) if on_card and compiled else []

    def stage(work: Callable[[str], None]) -> None:
        before = len(going)
        for name in list(going):
            torch.manual_seed(list(every).index(name))
            try:
                work(name)
            except Exception:
                print(f"{name}: {traceback.format_exc()}", file=sys.stderr)
                del going[name]
        if work is first:
            torch.save(results, out.with_suffix(".pt"))
        out.write_text(json.dumps(report))
        print("ok" if len(going) == before else "failed", file=answers, flush=True)

    def make(name: str) -> None:
        going[name] = going[name]()

    def first(name: str) -> None:
        start = time.perf_counter()
        waits.clear()
        results[name] = [t.detach().flatten()[:: t.numel() // _SAMPLE + 1].float().cpu() for t in going[name]()]
        report[name] = {"order": list(every).index(name), "first_s": time.perf_counter() - start - sum(waits)}

    def measure(name: str) -> None:
        if on_card and graphs and (name, "step_us") not in timings:  # or the host's time would hide a small module's
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                going[name]()
            going[name] = partial(lambda graph, its_inputs: graph.replay(), graph, going[name])
        going[name]()
        if on_card:
            found = {"step_us": 1e3 * do_bench(going[name], warmup=5, rep=20, return_mode="median")}
            for key, us in (found if graphs else found | {"card_us": _on_the_card(going[name])}).items():
                timings.setdefault((name, key), []).append(us)
                report[name][key] = median(timings[name, key])

    stage(make)
    if out.name.startswith("ahead."):
        if sys.stdin.readline():
            _compile_ahead(list(going.values()))
            print("ok", file=answers, flush=True)
        return
    if sys.stdin.readline():
        stage(first)
    while sys.stdin.readline():
        stage(measure)


def _on_the_card(step: Callable) -> float:
    """Microseconds of a step that the host has queued ahead, as in a model that keeps the card busy."""
    import torch

    from tuner.backends.torch_cuda import spin

    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]
    for start, end in pairs:
        spin(_HELD_CYCLES)
        start.record()
        step()
        end.record()
        end.synchronize()
    return 1e3 * median(start.elapsed_time(end) for start, end in pairs)


def take_turns(folder: Path) -> list[float]:
    """Autotuners pick bad configs if they time them beside another process. Returns the list of seconds waited."""
    from torch._inductor.runtime.benchmarking import benchmarker
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    from tuner.core.files import locked

    waits = []

    def alone(benchmark, *args, **kwargs):
        start = time.perf_counter()
        with locked(folder):
            waits.append(time.perf_counter() - start)
            return benchmark(*args, **kwargs)

    def compile_then_time(call, **options):
        call()
        return alone(do_bench, call, **options)

    benchmarker.benchmark = partial(alone, benchmarker.benchmark)
    Autotuner.do_bench = staticmethod(compile_then_time)
    return waits


def _compile_ahead(steps: list[Callable]) -> None:
    """Fills Triton's cache with every config of the authors', on all cores. Their autotuners would use one."""
    import torch
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    from tuner.backends.triton_jit import OfflineCompiler
    from tuner.backends.triton_key import hash_installation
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
