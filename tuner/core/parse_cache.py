"""Keeps on disk what was learned from parsing source or bytecode, so that a pinned program need not parse it again.

For the 18 kernels of an FLA layer, parsing added 0.6 s to a first step of 0.4 s.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.files import write_atomically

_FORMAT = 1  # raise it when any caller would compute something else for the same key

T = TypeVar("T")


def cached(source: bytes, question: object, compute: Callable[[], T]) -> T:
    """What `compute` returns, which must follow from the `source` and the text of the `question` alone."""
    name = hashlib.sha256(repr((_FORMAT, sys.version, question)).encode() + source).hexdigest()
    try:
        path = settings.cache_dir() / "parsed" / name
    except (RuntimeError, OSError):  # there is no home folder, or the working directory is gone
        return compute()
    with suppress(Exception):  # the file is missing or damaged
        return pickle.loads(path.read_bytes())  # type: ignore[no-any-return]
    answer = compute()
    with suppress(TunerError):  # the folder may be read-only
        write_atomically(path, pickle.dumps(answer))
    return answer
