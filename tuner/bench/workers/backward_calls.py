"""Runs in the measuring worker: finds the templates that a backward pass calls, by running it once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from tuner.bench.deadline import deadline
from tuner.bench.description import BackwardCall
from tuner.bench.workers.loading import load, target_beside
from tuner.core.dtypes import dtype_name
from tuner.gate.case import Case
from tuner.gate.gradients import BackwardPass
from tuner.runtime.calls import leading_tensor
from tuner.runtime.kernel import Kernel

_call = Kernel.__call__


def backward_calls(target: str, case: Case, timeout_s: float) -> list[BackwardCall]:
    """The distinct calls of templates in the backward pass of this case."""
    kernel, calls = load(target), list[BackwardCall]()

    def record(called: Kernel, /, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        template, arguments = called.template, called.template.bind(args, kwargs)
        dtype = dtype_name(leading_tensor(arguments).dtype)
        call = BackwardCall(template.identity, target_beside(target, called), dtype, template.shape_of(arguments))
        if config is None and call not in calls:  # a call that gives its own config has no use for a tuned one
            calls.append(call)
        return _run(called, *args, config=config, **kwargs)

    @contextmanager
    def recording() -> Iterator[None]:
        with deadline(timeout_s), patch.object(Kernel, "__call__", record):
            yield

    def forward(*args: Any, **kwargs: Any) -> Any:
        with deadline(timeout_s):
            return _run(kernel, *args, **kwargs)

    BackwardPass(kernel.template, forward, recording).probe(case)
    return calls


def _run(kernel: Any, /, *args: Any, config: Any = None, **kwargs: Any) -> Any:
    """The reference stands in for a kernel that has no working config yet."""
    try:
        return _call(kernel, *args, config=config, **kwargs)
    except Exception:
        args, kwargs = kernel.template.bind(args, kwargs)
        return kernel.template.reference(*args, **kwargs)
