"""Makes a pin cheap: its binary comes from the search's cache, and later launches skip Triton's dispatch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from tuner.backends.binary_index import indexed_binary
from tuner.backends.direct_launch import bare_launcher, device_and_stream_getters, has_launch_hooks, is_supported
from tuner.backends.launch_hooks import Args, Kwargs, Route
from tuner.backends.triton_autotuner import load_binary

# A launch's key says all that Triton specialises on of these. It leaves out a descriptor's block, for one.
_SIMPLE = (Tensor, int, float, str, type(None), tl.dtype)
_runtime, _compilation = knobs.runtime, knobs.compilation


@contextmanager
def search_cache() -> Iterator[None]:
    """Compiles in Triton's own cache, as a search does. Inductor moves the process to another, if none is set."""
    inductor = sys.modules.get("torch._inductor.runtime.cache_dir_utils")
    own = knobs.cache.get_triton_dir("cache")
    if inductor and Path(knobs.cache.dir).parent == Path(inductor.cache_dir(), "triton") and os.access(own, os.W_OK):
        with knobs.cache.scope():
            knobs.cache.dir = own
            yield
    else:
        yield


def repeating(function: Any, settings: Kwargs, launch: Route) -> Route:
    """A route that calls `launch` once, and from then on the binary that this returned.

    `launch` must pass its arguments and the `settings` to `function.run`, and do nothing else. The caller must send
    here only launches that agree in the types and names of their arguments, and in all that Triton specialises on.
    """
    if type(function) is not JITFunction or "run" in vars(function) or not is_supported() or _runtime.interpret:
        return launch
    names, hooks, (get_device, get_stream) = function.arg_names, function.pre_run_hooks, device_and_stream_getters()
    binary: Any = None
    run: Any = None
    handles: tuple[Any, ...] = ()
    first: tuple[Any, ...] | None = None  # what else chose the binary; empty if the launch cannot be repeated
    rest: list[Any] = []  # the values of the parameters after the positional arguments
    given: list[tuple[int, str]] = []  # those of them that are keywords of the launch

    def first_launch(args: Args, kwargs: Kwargs) -> Any:
        nonlocal binary, run, handles, first, rest, given
        with search_cache():
            launched = launch(args, kwargs)
        if isinstance(launched, CompiledKernel) and _is_repeatable(function, settings, args, kwargs):
            later = list(enumerate(names))[len(args) :]
            rest = [settings.get(name, function.signature.parameters[name].default) for _, name in later]
            given = [(place, name) for place, name in later if name in kwargs and name not in settings]
            run, handles = bare_launcher(launched.run, launched.function, launched.packed_metadata)
            binary, first = launched, (get_device(), function.hash, _runtime.debug, _compilation.instrumentation_mode)
        else:
            first = ()
        return launched

    def route(args: Args, kwargs: Kwargs) -> Any:
        now = (device := get_device()), function.hash, _runtime.debug, _compilation.instrumentation_mode
        if now != first or hooks or has_launch_hooks():
            return first_launch(args, kwargs) if first is None else launch(args, kwargs)
        values = [*args, *rest]
        for place, name in given:
            values[place] = kwargs[name]
        if callable(grid := kwargs["grid"]):
            grid = grid(dict(zip(names, values, strict=True)))
        x, y, z = (*grid, 1, 1)[:3]
        run(x, y, z, get_stream(device), *handles, *values)
        return binary

    return route


def _is_repeatable(function: Any, settings: Kwargs, args: Args, kwargs: Kwargs) -> bool:
    parameters = function.signature.parameters
    return (
        all(isinstance(value, _SIMPLE) for value in (*args, *(kwargs[name] for name in kwargs.keys() - {"grid"})))
        and all(each.kind is Parameter.POSITIONAL_OR_KEYWORD for each in parameters.values())
        and not parameters.keys() & {"debug", "maxnreg"}  # Triton or a pin may replace these keywords
        and not settings.keys() & function.arg_names[: len(args)]
        and _runtime.add_stages_inspection_hook is None
    )


def direct_launch(
    make_kernel: Callable[[], Any], source_key: str | None, grid: tuple[int, ...], args: Args, settings: Kwargs
) -> Route:
    """Compiles and loads a kernel, and returns a route for Inductor's launches that skips Triton's dispatch.

    `settings` has the launch options, and the `constexpr` parameters that follow `args`. `source_key` stands for the
    kernel's text and types. The kernel is not made if an earlier process has compiled it with these settings.
    """
    key = source_key and repr((source_key, sorted(settings.items())))
    with search_cache():
        binary = indexed_binary(key, lambda: make_kernel().run(*args, grid=grid, warmup=True, **settings))
        load_binary(binary)
    count, launch, device = len(args), binary[grid], torch.cuda.current_device()
    constants = [settings[name] for name in binary.src.fn.arg_names[count:]]
    makes_descriptors, is_known, (x, y, z) = bool(binary.metadata.global_scratch_size), is_supported(), grid
    run, handles = bare_launcher(binary.run, binary.function, binary.packed_metadata)

    def route(args: Args, kwargs: Kwargs) -> None:
        if makes_descriptors:  # each thread has its own allocator, so Inductor too sets it at every launch
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        if not is_known or has_launch_hooks():
            launch(*args[:count], *constants, stream=kwargs["stream"])
        else:
            run(x, y, z, kwargs["stream"], *handles, *args[:count], *constants)

    return route
