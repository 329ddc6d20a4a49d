"""Notices a host function that acts outside its process, which a search would repeat thousands of times."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

from tuner.capture.host.data_flow import Trace

# By Python's audit events.
_EFFECTS = {
    **dict.fromkeys(["open", "os.remove", "os.rename", "os.mkdir", "os.truncate"], "changes a file"),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.fork"], "starts a process"),
    **dict.fromkeys(["socket.connect", "socket.sendto"], "uses the network"),
    **dict.fromkeys(["os.putenv", "os.unsetenv"], "changes the environment"),
}
_traces: dict[int, Trace] = {}  # by thread


@contextmanager
def noting_effects(trace: Trace) -> Iterator[None]:
    _listen()
    _traces[threading.get_ident()] = trace
    try:
        yield
    finally:
        _traces.pop(threading.get_ident(), None)


@cache
def _listen() -> None:
    """A hook cannot be removed, and still runs after Python has cleared this module at exit. So it holds `_traces`."""
    sys.addaudithook(partial(_audit, _traces))


def _audit(traces: dict[int, Trace], event: str, args: tuple[Any, ...]) -> None:
    if not traces or event not in _EFFECTS or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    if (trace := traces.get(threading.get_ident())) and _is_users(sys._getframe(1)):
        trace.failure = trace.failure or f"it {_EFFECTS[event]}"


def _is_users(frame: FrameType | None) -> bool:
    """Not if an import, a library or the recorder is under way, since they write caches and run compilers."""
    while frame and (module := str(frame.f_globals.get("__name__"))) != Trace.__module__:
        if module.partition(".")[0] in ("importlib", "triton", "torch", "tuner") and module != "torch.serialization":
            return False
        frame = frame.f_back
    return frame is not None
