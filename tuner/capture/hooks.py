"""Takes over the outermost `run` of each launch in a user's program.

This is imported while Triton is, perhaps from inside `import torch`, so all else waits for the first launch.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from tuner.capture.boot import TRITON

Run = Callable[..., Any]
Route = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_MAX_ROUTES = 8192  # some programs make a new autotuner for each call


class _Thread(threading.local):
    inside = False  # a launch is under way, so any other is part of it
    benchmarking = False  # the author's autotuner is trying a config


thread = _Thread()
_routes: dict[int, tuple[Any, Route]] = {}  # by the kernel's id, which holding the kernel keeps valid


def install(module: str, folder: str, settings: dict[str, Any]) -> None:
    @functools.cache
    def route_maker(site: str) -> Callable[[Any, Run], Route]:
        place, _, name = site.partition(":")
        kind = getattr(import_module(place), name)
        return lambda kernel, run: _handler(folder, settings).route(kind(kernel, functools.partial(run, kernel)))

    def take_over(owner: Any, site: str) -> None:
        owner.run = _routed(owner.run, lambda kernel, run: route_maker(site)(kernel, run))

    if module != TRITON:
        take_over(sys.modules[module].CachingAutotuner, "tuner.capture.inductor_site:InductorSite")
        return
    autotuner = import_module("triton.runtime.autotuner").Autotuner
    take_over(autotuner, "tuner.capture.triton_sites:AutotunedSite")
    take_over(import_module("triton.runtime.jit").JITFunction, "tuner.capture.triton_sites:PlainSite")
    take_over(import_module("triton.runtime.interpreter").InterpretedFunction, "tuner.capture.triton_sites:PlainSite")
    autotuner._bench = _marked(autotuner._bench)
    os.register_at_fork(after_in_child=_forget)


_handlers: list[Any] = []


def _handler(folder: str, settings: dict[str, Any]) -> Any:
    if not _handlers:
        if "capture" in settings:
            _handlers.append(
                import_module("tuner.capture.record.recorder").Recorder(Path(folder), **settings["capture"])
            )
        else:
            _handlers.append(import_module("tuner.capture.pin.pinner").Pinner(Path(folder), **settings["pins"]))
    return _handlers[0]


def _forget() -> None:
    """A child keeps its own ledger."""
    _handlers.clear()
    _routes.clear()


def _routed(original: Run, make_route: Callable[[Any, Run], Route]) -> Run:
    @functools.wraps(original)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if thread.inside or kwargs.get("warmup") or "benchmark_run" in kwargs:
            return original(kernel, *args, **kwargs)
        known = _routes.get(id(kernel))
        if known is None:
            if len(_routes) >= _MAX_ROUTES:
                _routes.clear()
            _hide_from_dynamo(run)
            known = _routes[id(kernel)] = kernel, _route_or_original(kernel, original, make_route)
        thread.inside = True
        try:
            return known[1](args, kwargs)
        finally:
            thread.inside = False

    _hide_from_dynamo(run)
    return run


def _hide_from_dynamo(function: Run) -> None:
    """After a graph break, `torch.compile` would trace the hook as if it were the model's code."""
    if frames := sys.modules.get("torch._C._dynamo.eval_frame"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _route_or_original(kernel: Any, original: Run, make_route: Callable[[Any, Run], Route]) -> Route:
    try:
        return make_route(kernel, original)
    except Exception as error:  # the program must go on
        print(f"tuner: leaving {kernel!r:.100} alone: {error!r:.300}", file=sys.stderr)
        return lambda args, kwargs: original(kernel, *args, **kwargs)


def _marked(bench: Run) -> Run:
    """Benchmarks are no launches of the program's, even under a subclass that has a `run` of its own."""

    @functools.wraps(bench)
    def marked(autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        own_timer = autotuner._do_bench or "do_bench" in vars(autotuner)
        if not own_timer and import_module("triton").knobs.runtime.interpret:
            return [0.0, 0.0, 0.0]  # Triton's timer needs a card, so the first config serves
        inside, thread.inside, thread.benchmarking = thread.inside, True, True
        try:
            return bench(autotuner, *args, **kwargs)
        finally:
            thread.inside, thread.benchmarking = inside, False

    return marked
