"""Finds a binary in Triton's cache without making its kernel.

Triton's own key needs the parsed source, which takes about 20 ms for each kernel that Inductor generated. So a small
file in the same cache leads from a key that is quick to compute to the binary's files.
"""

import copy
import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import CompiledKernel
from triton.runtime import cache, driver

from tuner.backends.direct_launch import is_supported
from tuner.core.errors import TunerError
from tuner.core.files import write_atomically

_FOLDER = "tuner-index"
_FORMAT = 1  # raise it when a file's contents change, or the way that a kernel is made from its text


def indexed_binary(key: str | None, compile_binary: Callable[[], Any]) -> Any:
    """What `compile_binary` returned under this key in an earlier process, or else what it returns now.

    The key must stand for the kernel's source, types and settings. With None, nothing is looked up.
    """
    is_customised = knobs.compilation.always_compile or knobs.runtime.add_stages_inspection_hook
    if key is None or is_customised or not is_supported():
        return compile_binary()
    path = Path(knobs.cache.dir, _FOLDER, _with_compiler(key))
    with suppress(Exception):  # the file is missing or damaged
        source, files, name = pickle.loads(path.read_bytes())
        if all(map(os.path.isfile, files.values())):
            return CompiledKernel(source, files, name)
    binary = compile_binary()
    source = copy.copy(binary.src)
    source.fn = SimpleNamespace(arg_names=source.fn.arg_names, launch_metadata=None)  # all that a launch reads
    files = {name: path for name, path in binary.metadata_group.items() if name.endswith((".json", ".cubin"))}
    with suppress(TunerError):  # the cache may be read-only
        write_atomically(path, pickle.dumps((source, files, binary.hash)))
    return binary


def _with_compiler(key: str) -> str:
    """A hash of the key and of all else that bears on a binary. Inductor's kernels call helpers of torch's."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("TRITON_")}
    variables |= get_cache_invalidating_env_vars()
    versions = _FORMAT, torch.__version__, torch.version.git_version, cache.triton_key()
    modes = knobs.runtime.debug, knobs.compilation.instrumentation_mode
    parts = key, versions, modes, driver.active.get_current_target(), sorted(variables.items())
    return hashlib.sha256(repr(parts).encode()).hexdigest()
