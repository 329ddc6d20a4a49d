"""Deadlines inside a worker.

SIGALRM keeps its default action, so the kernel ends a late worker even while it is stuck in the driver.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

COMPILE_LIMIT_S = 120.0
IDLE_LIMIT_S = 600.0  # for everything that is not a config's own doing: imports, inputs, references


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """The enclosing deadline is paused meanwhile."""
    outer, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)
