"""A process that calls, compares and times the cases on request. It uses none of `tuner`'s gate or timers.

Each line on stdin is a JSON list: a function of this file and its arguments. The answer is one line of JSON on stdout.
"""

import json
import os
import sys
import time
from functools import cache, partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import triton
from cases import CASES
from inputs import DEVICE, INTERPRETED
from torch.utils._pytree import keystr, tree_leaves_with_path
from triton.compiler import CompiledKernel

_TIMED_SEED = 1  # the captured program has 0
_FILLER_BYTES = 256 * 2**20  # five times an H100's L2
_HELD_CYCLES = 3_000_000  # about 1.5 ms, in which the host queues the whole call
_TIMINGS = 1 if INTERPRETED else 5  # in one round
_IN_A_ROW = 1 if INTERPRETED else 20  # calls whose host time is taken, as in a busy program
_prepared: dict = {}


def describe() -> dict:
    """The card, and the cases that can run on it."""
    gpu = "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
    usable = {name: case for name, case in CASES.items() if not (INTERPRETED and case.needs_card)}
    return {"gpu": gpu, "cases": {name: {"package": c.package, "shape": c.shape} for name, c in usable.items()}}


def call(name: str) -> None:
    CASES[name].call()()
    _synchronize()


def save(name: str, seed: int, ragged: bool, path: str) -> None:
    torch.save(_results(CASES[name].call(seed, ragged)), path)


def compare(name: str, seed: int, ragged: bool, path: str) -> dict:
    """The largest errors of this process's results against the saved ones."""
    ours, theirs = _results(CASES[name].call(seed, ragged)), torch.load(path, weights_only=False)
    Path(path).unlink()
    errors = {key: _errors(ours.get(key), theirs.get(key)) for key in ours.keys() | theirs.keys()}
    worst = max(errors, key=errors.get)
    return {"norm": errors[worst][0], "element": max(element for _, element in errors.values()), "worst": worst}


def prepare(name: str) -> list[dict]:
    """Makes the call that `measure` times. Returns the grid, constants and options of each of its launches."""
    function = CASES[name].call(_TIMED_SEED)
    _prepared.update(function=function, changed=list(_call_and_find_changes(function)[1].values()))
    with patch.object(CompiledKernel, "launch_metadata", autospec=True, return_value=None) as launches:
        function()
    return [_settings(*launch.args[:2]) for launch in launches.call_args_list]


def measure() -> dict:
    """The medians of one round, in microseconds."""
    gpu, host, waits = zip(*(_time_once(**_prepared) for _ in range(_TIMINGS)), strict=True)
    if all(waits):
        gpu = [_time_kernels(**_prepared) for _ in range(_TIMINGS)]
    repeated = [_host_us(_prepared["function"]) for _ in range(_IN_A_ROW)]
    _synchronize()
    return {"gpu_us": median(gpu), "host_us": median(repeated), "cold_host_us": median(host), "waits": all(waits)}


def _call_and_find_changes(function: partial) -> tuple[object, dict[str, tuple[torch.Tensor, torch.Tensor]]]:
    """What the call returns, and each argument that it changed, with a copy from before."""
    leaves = _leaves("arguments", (function.args, function.keywords))
    pairs = {key: (leaf.detach(), leaf.detach().clone()) for key, leaf in leaves.items() if torch.is_tensor(leaf)}
    returned = function()
    return returned, {key: pair for key, pair in pairs.items() if not torch.equal(*map(_bytes, pair))}


def _results(function: partial) -> dict:
    returned, changed = _call_and_find_changes(function)
    return _leaves("returned", returned) | {key: now for key, (now, _) in changed.items()}


def _leaves(root: str, tree: object) -> dict:
    return {root + keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().contiguous().view(torch.uint8)


def _errors(ours: object, theirs: object) -> tuple[float, float]:
    """The relative error by the norm, and the largest of one element, relative to its size plus its row's RMS.

    Whatever is not a finite floating-point element must be equal, or else both errors are 1.
    """
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return (0.0, 0.0) if type(ours) is type(theirs) and ours == theirs else (1.0, 1.0)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return 1.0, 1.0
    if torch.equal(_bytes(ours), _bytes(theirs)):
        return 0.0, 0.0
    if not ours.is_floating_point():
        return 1.0, 1.0
    ours, theirs = (torch.atleast_1d(tensor.detach().double()) for tensor in (ours, theirs))
    if any(not torch.equal(test(ours), test(theirs)) for test in (torch.isnan, torch.isposinf, torch.isneginf)):
        return 1.0, 1.0
    ours, theirs = (tensor.nan_to_num(0, 0, 0) for tensor in (ours, theirs))
    difference, scale = (ours - theirs).abs(), theirs.abs() + theirs.square().mean(-1, keepdim=True).sqrt()
    return float(difference.norm() / (theirs.norm() + 1e-30)), float((difference / (scale + 1e-30)).max())


def _settings(binary: CompiledKernel, grid: tuple) -> dict:
    names = binary.src.fn.arg_names
    constants = {names[path[0]]: str(value) for path, value in binary.src.constants.items()}
    options = {name: str(getattr(binary.metadata, name)) for name in ("num_warps", "num_stages", "maxnreg")}
    return {"kernel": binary.name, "grid": [*map(int, grid)], "settings": constants | options}


def _time_once(function: partial, changed: list) -> tuple[float, float, bool]:
    """The call's time on the card and on the host, and whether the card had to wait for the host."""
    for tensor, original in changed:
        tensor.copy_(original)
    if INTERPRETED:
        took = _host_us(function)
        return took, took, False
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HELD_CYCLES)
    _filler().sum()
    start.record()
    took = _host_us(function)
    end.record()
    late = start.query()
    end.synchronize()
    return 1e3 * start.elapsed_time(end), took, late


def _time_kernels(function: partial, changed: list) -> float:
    """The time of its Triton kernels alone, for a call that waits for the card. The whole would be the host's time."""
    for tensor, original in changed:
        tensor.copy_(original)
    events, hooks = [], triton.knobs.runtime

    def record(_) -> None:
        if len(events) % 2 == 0:
            torch.cuda._sleep(_HELD_CYCLES)
            _filler().sum()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    for chain in (hooks.launch_enter_hook, hooks.launch_exit_hook):
        chain.add(record)
    function()
    for chain in (hooks.launch_enter_hook, hooks.launch_exit_hook):
        chain.remove(record)
    _synchronize()
    return sum(1e3 * start.elapsed_time(end) for start, end in zip(events[::2], events[1::2], strict=True))


def _host_us(function: partial) -> float:
    start = time.perf_counter()
    function()
    return 1e6 * (time.perf_counter() - start)


@cache
def _filler() -> torch.Tensor:
    return torch.ones(_FILLER_BYTES // 4, device=DEVICE)


def _synchronize() -> None:
    if not INTERPRETED:
        torch.cuda.synchronize()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:  # an exception ends the process, since the card's context may be lost
        request, *arguments = json.loads(line)
        print(json.dumps(globals()[request](*arguments)), file=answers, flush=True)
