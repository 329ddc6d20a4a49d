"""Intercepts the launches of Triton's and Inductor's kernels in a user's program.

This is imported while Triton is, perhaps from inside `import torch`, so it imports neither at the top.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Run = Callable[..., Any]
Route = Callable[[Args, Kwargs], Any]  # handles the launches of one kernel object
RouteMaker = Callable[[Any, Run], Route]  # takes the kernel, and a function that launches it as its author would

_MAX_ROUTES = 8192  # some programs make a new autotuner for each call
_TRITON_KERNELS = (
    ("triton.runtime.autotuner", "Autotuner"),
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)


class _ThreadState(threading.local):
    inside = False  # a launch is under way, so any other is part of it
    benchmarking = False  # the author's autotuner is trying a config
    call: Callable[[Any, Run, Args, Kwargs], Any] | None = None  # takes the launches of the host function under way


thread = _ThreadState()
routes: dict[int, tuple[Any, Route]] = {}  # by the kernel's id, which holding the kernel keeps valid
# For Inductor's kernels among those: what gives a launch's key, and the shortcut of each key.
shortcuts: dict[Any, tuple[Callable[[Args], Hashable], dict[Hashable, Any]]] = {}
_originals: dict[Run, Run] = {}  # by the hook that `intercept` has put around each
_offering: set[Run] = set()


def intercept_triton(plain: RouteMaker, autotuned: RouteMaker) -> None:
    autotuner = import_module("triton.runtime.autotuner").Autotuner
    autotuner._bench = _marked_as_benchmark(autotuner._bench)
    intercept(autotuner, autotuned, offers=True)
    intercept(import_module("triton.runtime.jit").JITFunction, plain, offers=True)
    intercept(import_module("triton.runtime.interpreter").InterpretedFunction, plain, offers=True)


def intercept(kernel_class: Any, make_route: RouteMaker, offers: bool = False) -> None:
    """Sends the outermost `run` of each launch through its kernel's route, which is made at the first launch.

    With `offers` it also does the work of `offer_launches`, which saves a second hook's microsecond.
    """
    original = kernel_class.run

    @functools.wraps(original)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if thread.inside or kwargs.get("warmup") or "benchmark_run" in kwargs:
            return original(kernel, *args, **kwargs)
        if offers and (call := thread.call) is not None:
            thread.call = None
            try:
                return call(kernel, functools.partial(run, kernel), args, kwargs)
            finally:
                thread.call = call
        known = routes.get(id(kernel))
        if known is None:
            if len(routes) >= _MAX_ROUTES:
                forget_routes()
            hide_from_dynamo(run)
            known = routes[id(kernel)] = kernel, _route_or_original(kernel, original, make_route)
        thread.inside = True
        try:
            return known[1](args, kwargs)
        finally:
            thread.inside = False

    hide_from_dynamo(run)
    kernel_class.run, _originals[run] = run, original
    if offers:
        _offering.add(run)


def forget_routes() -> None:
    routes.clear()
    shortcuts.clear()


def offer_launches() -> None:
    """From now on, sends each outermost launch of a Triton kernel to `thread.call`, while that is set."""
    for module, name in _TRITON_KERNELS:
        kernel_class = getattr(import_module(module), name)
        if kernel_class.run not in _offering:
            _offering.add(run := _offered(kernel_class.run))
            kernel_class.run = run
        hide_from_dynamo(kernel_class.run)


def unrouted(run: Any) -> Run:
    """What `thread.call` is given to launch with, less the hook of `intercept`, which would copy the keywords again."""
    return functools.partial(_originals.get(run.func, run.func), *run.args)


def _offered(original: Run) -> Run:
    @functools.wraps(original)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = thread.call
        if call is None or thread.inside or kwargs.get("warmup"):
            return original(kernel, *args, **kwargs)
        thread.call = None
        try:
            return call(kernel, functools.partial(original, kernel), args, kwargs)
        finally:
            thread.call = call

    hide_from_dynamo(run)
    return run


def in_dispatch_mode() -> bool:
    return bool(sys.modules["torch"]._C._len_torch_dispatch_stack())


@contextmanager
def no_dispatch_modes() -> Iterator[None]:
    """Hides tensor operations from every active `TorchDispatchMode`, be it the program's or the gate's."""
    with import_module("torch.utils._python_dispatch")._disable_current_modes():
        yield


def hide_from_dynamo(function: Run) -> None:
    """After a graph break, `torch.compile` would trace the hook as if it were the model's code."""
    if frames := sys.modules.get("torch._C._dynamo.eval_frame"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _route_or_original(kernel: Any, original: Run, make_route: RouteMaker) -> Route:
    try:
        return make_route(kernel, functools.partial(original, kernel))
    except Exception as error:  # the program must go on
        print(f"tuner: leaving {kernel!r:.100} alone: {error!r:.300}", file=sys.stderr)
        return lambda args, kwargs: original(kernel, *args, **kwargs)


def _marked_as_benchmark(bench: Run) -> Run:
    """An autotuner's benchmarks do not count as launches, even under a subclass that has a `run` of its own."""

    @functools.wraps(bench)
    def marked(autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        own_timer = autotuner._do_bench or "do_bench" in vars(autotuner)
        if not own_timer and import_module("triton").knobs.runtime.interpret:
            return [0.0, 0.0, 0.0]  # Triton's timer needs a card, so the first config is chosen
        inside, thread.inside, thread.benchmarking = thread.inside, True, True
        try:
            return bench(autotuner, *args, **kwargs)
        finally:
            thread.inside, thread.benchmarking = inside, False

    return marked
