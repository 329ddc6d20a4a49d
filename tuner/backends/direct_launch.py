"""Watching a thread's Triton launches, and what it takes to repeat one without Triton's argument binding."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver, jit
from triton.runtime.jit import JITFunction

from tuner.runtime.forms import map_leaves

# In these, `CompiledKernel.run` takes the arguments that `_compiled_launch` names, and a pointer may be an integer.
_KNOWN_VERSIONS = ("3.6", "3.7", "3.8")
_TRITONS_OWN = vars(jit)  # the globals of a `run` that nothing has replaced


@dataclass(frozen=True)
class Launch:
    """Repeat it with `run(*grid, stream, *handles, *args)` or, on the interpreter, with `run(*args, **kwargs)`."""

    run: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kernel: Any = None  # None on the interpreter; its binary is unloaded when it is freed
    grid: tuple[int, ...] = ()
    stream: int | None = None
    handles: tuple[Any, ...] = ()
    hooks: Any = ()  # the kernel's own list, to which a program may add later
    needs_scratch: bool = False  # from the allocator that `triton.set_allocator` gave the calling thread


@dataclass(frozen=True)
class Descriptor:
    """Stands for a TMA descriptor among the arguments of a compiled kernel."""

    base: torch.Tensor
    arguments_at: Callable[[int], Sequence[Any]]  # what the launcher takes for it, given the tensor's address


Watcher = Callable[[Launch, Callable[[], Any]], Any]  # gets each launch, and a function that makes it


def is_supported() -> bool:
    return _release() in _KNOWN_VERSIONS and torch.version.hip is None


def _release() -> str:
    return ".".join(triton.__version__.split(".")[:2])


def has_launch_hooks() -> bool:
    """Whether Triton has a hook to call before or after each launch, as a profiler sets."""
    runtime = knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def is_observed() -> bool:
    """Whether a profiler, a capture or pins need to see each launch."""
    return has_launch_hooks() or getattr(JITFunction.run, "__globals__", None) is not _TRITONS_OWN


def device_and_stream_getters() -> tuple[Callable[[], int], Callable[[int], int | None]]:
    """Functions that give the current device, and a device's current stream."""
    if knobs.runtime.interpret:
        return (lambda: 0), (lambda device: None)
    get_device = driver.active.get_current_device
    if get_device is torch.cuda.current_device:  # which checks in Python, at each call, that CUDA has been started
        get_device()
        get_device = torch._C._cuda_getDevice
    return get_device, driver.active.get_current_stream


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Sends this thread's launches through `watcher`. Only one thread may watch at a time."""
    thread: int | None = threading.get_ident()
    if knobs.runtime.interpret:
        from triton.runtime.interpreter import InterpretedFunction as owner
    else:
        owner = CompiledKernel
    original = vars(owner)["run"]

    def watched(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = original.__get__(kernel)
        if threading.get_ident() != thread:
            return run(*args, **kwargs)
        if owner is CompiledKernel:
            return watcher(_compiled_launch(kernel, run, *args), partial(run, *args))
        return watcher(Launch(run, args, kwargs), partial(run, *args, **kwargs))

    def getter(kernel: Any) -> Any:
        original.__get__(kernel)  # loads the binary, which sets the handles that Triton passes next
        return partial(watched, kernel)

    owner.run = property(getter)
    try:
        yield
    finally:
        owner.run, thread = original, None  # a caller may have kept a watched `run`


def _compiled_launch(
    kernel: Any, run: Any, x: int, y: int, z: int, stream: int, function: int, packed: Any,
    metadata: Any, enter_hook: Any, exit_hook: Any, *args: Any,
) -> Launch:  # fmt: skip
    about, hooks = kernel.metadata, getattr(getattr(kernel.src, "fn", None), "pre_run_hooks", ())
    bare, handles = bare_launcher(run, function, packed)
    encoders: Iterator[Callable[[Any], Any]] = repeat(lambda descriptor: (descriptor,))
    if bare is not run:  # it takes encoded descriptors, which can then be kept
        from triton.backends.nvidia.driver import make_tensordesc_arg

        layouts = getattr(about, "tensordesc_meta", None) or repeat(None)
        encoders = (partial(make_tensordesc_arg, metadata=layout) for layout in layouts)

    def prepared(value: Any) -> Any:
        if not is_descriptor(value):
            return value
        return Descriptor(value.base, partial(_descriptor_arguments, descriptor_maker(value), next(encoders)))

    needs_scratch = bool(about.global_scratch_size or about.profile_scratch_size)
    args = tuple(map_leaves(prepared, args))
    return Launch(bare, args, {}, kernel, (x, y, z), stream, handles, hooks, needs_scratch)


def bare_launcher(run: Any, function: int, packed: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The quickest `launch` and its `handles` for `launch(*grid, stream, *handles, *args)`, which calls no hook.

    `run` is a binary's launcher. In Triton 3.6 it has Python around a C function, to allocate scratch memory and to
    encode descriptors. If there is nothing to allocate, this returns the C function, which takes them encoded.
    """
    handles = packed, None, None, None  # no metadata for hooks, and no hooks
    is_wrapped = _release() == "3.6" and type(run).__name__ == "CudaLauncher"
    if not is_wrapped or run.global_scratch_size or run.profile_scratch_size:
        return run, (function, *handles)
    bare = inspect.getclosurevars(run.launch).nonlocals["launcher"] if inspect.isfunction(run.launch) else run.launch
    return bare, (function, run.launch_cooperative_grid, run.launch_pdl, None, None, *handles)


@lru_cache(maxsize=4096)  # weights stay in place, and torch's allocator hands out the same addresses again
def _descriptor_arguments(make: Callable[[Any], Any], encode: Callable[[Any], Any], address: int) -> Any:
    return encode(make(SimpleNamespace(data_ptr=lambda: address)))


def is_descriptor(value: Any) -> bool:
    return isinstance(getattr(value, "base", None), torch.Tensor) and hasattr(value, "block_shape")


def descriptor_maker(descriptor: Any) -> Callable[[Any], Any]:
    """A function that gives the same TMA descriptor for another tensor, without checking its layout again."""
    kind, fields = type(descriptor), {k: copy.copy(value) for k, value in vars(descriptor).items() if k != "base"}

    def make(base: Any) -> Any:
        made = object.__new__(kind)
        made.__dict__ = {**fields, "base": base}
        return made

    return make
