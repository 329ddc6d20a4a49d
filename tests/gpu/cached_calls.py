"""Cached calls of the built-in kernels against ordinary ones: on new tensors, streams and threads, and in a graph."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import triton

from tuner import kernels
from tuner.runtime.forms import leaves_of, map_leaves
from tuner.runtime.kernel import Kernel
from tuner.workload.study import study_jobs


def check(template, shape, dtype):
    runs = []

    def counted(*args, **kwargs):
        runs.append(None)
        return template.function(*args, **kwargs)

    cached, plain = Kernel(template), Kernel(replace(template, cache_launches=False))
    cached._function = counted

    def compare(seed, call=lambda function: function(), place=lambda leaf: leaf):
        found = []
        for kernel in (cached, plain):
            torch.manual_seed(seed)
            args, kwargs = map_leaves(place, template.make_inputs(shape, dtype, torch.device("cuda")))
            torch.cuda.synchronize()
            found.append(leaves_of(call(lambda: kernel(*args, **kwargs))))  # noqa: B023
            torch.cuda.synchronize()
        for got, right in zip(*found, strict=True):
            assert got.stride() == right.stride()
            torch.testing.assert_close(got.float(), right.float(), rtol=0.01, atol=0.01)

    for seed in range(10):
        compare(seed)
    before = len(runs)
    for seed, call in enumerate([on_a_stream, in_a_thread, in_a_graph], 10):
        compare(seed, call)
    is_cached, seen = len(runs) == before, []
    triton.knobs.runtime.launch_enter_hook.add(hook := seen.append)
    compare(20)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    names = [launch.get()["name"] for launch in seen]
    assert names and names[: len(names) // 2] == names[len(names) // 2 :]
    compare(21, place=misaligned)
    return is_cached


def misaligned(leaf):
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return (
        leaf.new_empty(leaf.untyped_storage().nbytes() // leaf.itemsize + 1)[1:]
        .as_strided(leaf.shape, leaf.stride())
        .copy_(leaf)
    )


def on_a_stream(function):
    with torch.cuda.stream(torch.cuda.Stream()):
        return function()


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: (torch.cuda.synchronize(), function())[1]).result()


def in_a_graph(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    graph.replay()
    torch.cuda.synchronize()
    return result


warnings.filterwarnings("ignore", ".* has no configs")
for name in sys.argv[1:] or sorted({*kernels.__all__} - {"cutlass_matmul", "pack_w4"}):
    template = getattr(kernels, name).template
    job = next(job for job in study_jobs(template.shapes, "sm_90") if job.target.rpartition(":")[2] == name)
    for request in (job.requests[0], job.requests[-1]):
        dtype = getattr(torch, request.dtype or "bfloat16")
        print(name, request.shape, "cached" if check(template, request.shape, dtype) else "NOT CACHED", flush=True)
