"""Repeats a launch of one of Inductor's kernels, once it is decided what that launch runs.

A compiled step has hundreds of launches, and Inductor's own take little Python. With the processor's caches cold, the
hook and the pinner's lookup would add several microseconds to each. A shortcut does not ask whether Inductor is
compiling: if it times a kernel that the program has launched at the same sizes, those launches are pinned and counted.
"""

import functools
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from tuner.backends.launch_hooks import Args, Route, Run, hide_from_dynamo, shortcuts, thread

_MAX_SHAPES = 4096  # of one kernel


class Shortcut(NamedTuple):
    counts: Any  # each launch adds one to `counts[counter]`
    counter: int
    route: Route | None  # None launches as Inductor would
    own_run: Run  # Inductor's `run`, which also tells a profiler or a dispatch mode of the launch
    launcher: Run  # what that calls in the end


def install(autotuner_class: Any) -> None:
    """Puts the shortcuts in front of the class's `run`. They take the launches whose only keyword is the stream."""
    routed, modes = autotuner_class.run, torch._C._len_torch_dispatch_stack

    @functools.wraps(routed)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        known = shortcuts.get(kernel)
        if known is None or len(kwargs) != 1 or thread.inside or (found := known[1].get(known[0](args))) is None:
            return routed(kernel, *args, **kwargs)
        counts, counter, route, own_run, launcher = found
        counts[counter] += 1
        if route is not None:
            return route(args, kwargs)
        return (own_run if profiler._is_profiler_enabled or modes() else launcher)(*args, **kwargs)

    hide_from_dynamo(run)
    autotuner_class.run = run


def add(kernel: Any, places: list[int], args: Args, shortcut: Shortcut) -> None:
    """The kernel's later launches take the shortcut if their arguments equal these in those places."""
    key: Callable[[Args], Hashable] = itemgetter(*places or [slice(0)])  # type: ignore[list-item]
    key, by_key = shortcuts.setdefault(kernel, (key, {}))
    if len(by_key) >= _MAX_SHAPES:
        by_key.clear()
    by_key[key(args)] = tuple(shortcut)  # a plain tuple unpacks sooner
