"""Makes a capture of a plain function from examples of its arguments, for `tuner.tune`."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx
from triton.runtime.autotuner import Autotuner

from tuner.api.templates import dump
from tuner.backends.launch_hooks import Args, Kwargs, Run, thread
from tuner.backends.torch_objects import (
    definition_of_op,
    forward_of,
    implementation_of,
    new_context,
    plain_triton_ops,
    takes_context,
)
from tuner.capture.event_log import Events
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.entry import as_written, definition_of
from tuner.capture.host.saved_call import LoadedCall
from tuner.capture.kernel_text import is_shared
from tuner.capture.launcher import pruned
from tuner.capture.record.assembly import assembled
from tuner.capture.record.blob_store import BlobStore
from tuner.capture.record.calls import CallRecorder
from tuner.capture.replay.template import GIVEN, Given
from tuner.capture.site import Untunable
from tuner.core.errors import TunerError, summary
from tuner.core.source_hash import source_hash
from tuner.core.space import Space
from tuner.formats.capture import DATA, SUFFIX, Recording, write_capture
from tuner.gate.storage import Copies


def capture_function(target: Any, examples: Any, space: Any, reference: Any, parent: Path) -> str:
    """Records a call with each example in a new capture under `parent`, and returns the target that names it.

    A copy of the function runs once, on copies of the example, so nothing of the caller's changes.
    """
    function, leading = _unwrapped(target)
    bound = leading(())
    is_forward = any(isinstance(each, FunctionCtx) for each in bound)
    if (definition := definition_of(function)) is None:
        raise TunerError(
            f"cannot tune {function.__name__}: it must be a `def` whose source can be read, and no generator"
        )
    if reference is not None and not callable(reference):
        raise TunerError(f"reference must be a function, not {reference!r:.60}")
    site, folder = CallSite(function, definition), parent / f"examples{SUFFIX}"
    (folder / DATA).mkdir(parents=True)
    process = {"python": "{}.{}".format(*sys.version_info), "path": [str(Path(p).resolve()) for p in sys.path]}
    events: Events = [(process, 0)]
    for number, example in enumerate(_listed(examples), 1):
        try:
            args, kwargs = _arguments(function, leading, example)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_forward):
                recording = _record(site, args, kwargs, BlobStore(folder / DATA, sys.maxsize))
        except Untunable as error:
            raise TunerError(f"cannot tune {site.name} on example {number}: {error}") from None
        dtype = str(site.leading_tensor(args, kwargs).dtype).removeprefix("torch.")
        about = {"name": site.name, "module": site.module, "source": site.source, "function": True, "dtype": dtype}
        about |= site.sizes(args, kwargs)._asdict()
        events.append((about | {"shape": site.shape(args, kwargs), "recording": asdict(recording)}, 1))
    capture, shapes = assembled(events), [event.get("shape") for event, _ in events]
    capture.functions[0].launches.sort(key=lambda call: shapes.index(call.shape))
    write_capture(folder, capture)
    listed, parameters = None if space is None else Space.parse(space), definition.parameters[len(bound) :]
    given = Given(listed, reference, len(bound), parameters, source_hash(reference))
    try:
        dump(given, reference, folder / GIVEN)
    except Exception as error:  # a user's object may raise anything while it is pickled
        raise TunerError(f"cannot send the reference to the workers: {summary(error)}") from None
    return f"{folder}:{site.name}"


def _unwrapped(target: Any) -> tuple[FunctionType, Callable[[Args], Args]]:
    """The plain function, and what gives the arguments that come before an example's: `self`, or autograd's `ctx`."""
    target = target.forward if isinstance(target, torch.nn.Module) else definition_of_op(target)
    target = target.apply if isinstance(target, type) and issubclass(target, torch.autograd.Function) else target
    function = forward_of(target) or implementation_of(target.__func__ if isinstance(target, MethodType) else target)
    function = inspect.unwrap(function) if callable(function) else None
    if not isinstance(function, FunctionType) or hasattr(target, "arg_names") or is_shared(function.__module__):
        advice = "give the Python function that launches the kernel, or a template"
        raise TunerError(f"cannot tune {getattr(target, '__name__', None) or target!r:.60} from examples; {advice}")

    def leading(example: Args) -> Args:
        if forward_of(target):
            return (new_context(example),) * takes_context(target)
        return (target.__self__,) if isinstance(target, MethodType) else ()

    return as_written(function), leading


def _listed(examples: Any) -> list[Any]:
    if not isinstance(examples, list | tuple) or not examples:
        raise TunerError(f"examples must be a list of calls' arguments, such as [(q, k, v)], not {examples!r:.60}")
    return list(examples)


def _arguments(function: FunctionType, leading: Callable[[Args], Args], example: Any) -> tuple[Args, Kwargs]:
    """With every parameter given, as an intercepted call has them."""
    if not isinstance(example, tuple | list | Mapping):
        raise Untunable(f"an example is a tuple of arguments or a dict of keywords, not a {type(example).__name__}")
    args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
    try:
        call = inspect.signature(function, follow_wrapped=False).bind(*leading(tuple(args)), *args, **kwargs)
    except TypeError as error:
        raise Untunable(str(error)) from None
    call.apply_defaults()
    return call.args, call.kwargs


def _record(site: CallSite, args: Args, kwargs: Kwargs, blobs: BlobStore) -> Recording:
    recorder = CallRecorder(site, args, kwargs, blobs)
    device = site.leading_tensor(args, kwargs).device
    try:
        copy = LoadedCall.of(recorder.code, device)
        copy.give(Copies().of(recorder.tensors))
        with _same_random_state(device), plain_triton_ops():
            recorder.run(copy.function, copy.args, copy.kwargs, partial(_launch, device.type == "cuda"))
    except Untunable:
        raise
    except Exception as error:
        raise Untunable(f"it raised {summary(error)}") from error
    return recorder.finish(copy.tensors)


def _launch(on_card: bool, kernel: Any, run: Run, args: Args, kwargs: Kwargs) -> Any:
    """Tensors on the CPU cannot be launched on unless Triton interprets, and an autotuner cannot time them."""
    thread.inside = True  # the copy must not take the program's pins
    try:
        if on_card:
            return run(*args, **kwargs)
        if isinstance(kernel, Autotuner):
            pruner = kernel.early_config_prune if len(kernel.configs) > 1 else None
            kernel.best_config = pruned(pruner, kernel.configs, kernel.arg_names, args, kwargs)[0]
        return None
    finally:
        thread.inside = False


@contextmanager
def _same_random_state(device: torch.device) -> Iterator[None]:
    state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(state)
        np.random.set_state(numpy_state)
