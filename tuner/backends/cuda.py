"""`tuner.CudaSource`: a CUDA C++ file that a host function launches."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from tuner.backends.binary import Binary, CudaError
from tuner.backends.cuda_arguments import Library, definitions
from tuner.backends.nvcc import LIBRARY, Recipe, Report, Tool, cache_folder, find_cutlass, find_nvcc
from tuner.backends.torch_cuda import raw_stream
from tuner.core.cuda_files import CudaFiles
from tuner.core.errors import TunerError
from tuner.core.files import locked
from tuner.core.gpu import Gpu
from tuner.runtime.device import gpu_of

_compiling: Callable[[], AbstractContextManager[None]] = nullcontext
_interceptor: Callable[["CudaSource", Mapping[str, Any]], None] | None = None


class CudaSource(CudaFiles):
    """A `.cu` file that defines `void launch(cudaStream_t stream, ...)`.

    Args:
        path: relative to the Python file that names it.
        cutlass: whether it includes CUTLASS's headers.
        flags: more options for nvcc.

    Example:
        sum_rows = tuner.CudaSource("row_sums.cu")
        sum_rows(x, sums, *x.shape, ELEMENT=x.dtype, THREADS=256)  # the keywords become macros
    """

    def __init__(self, path: str | os.PathLike[str], *, cutlass: bool = False, flags: Sequence[str] = ()) -> None:
        caller = sys._getframe(1).f_globals.get("__file__")
        super().__init__((Path(caller).resolve().parent if caller else Path.cwd()) / path)
        if isinstance(flags, str) or not all(isinstance(flag, str) for flag in flags):
            raise TunerError(f"flags must be a list of texts, such as ['--use_fast_math'], not {flags!r}")
        self._cutlass, self._flags = cutlass, tuple(flags)
        self._loaded: dict[tuple[Any, ...], Library] = {}

    def __getstate__(self) -> dict[str, Any]:
        """With the files' texts, which another machine may lack, and without the libraries loaded in this process."""
        return vars(self) | {"texts": self.texts, "_loaded": {}}

    def __call__(self, /, *arguments: Any, **constants: Any) -> None:
        """Calls `launch` on the current stream of the tensors' card. Each keyword is a macro, so each set compiles."""
        if _interceptor:
            return _interceptor(self, constants)
        for tensor in arguments:
            if isinstance(tensor, torch.Tensor):
                break
        else:
            raise TypeError(f"{self.path.name} needs a tensor among its arguments, which tells it the card")
        device = tensor.get_device()
        key = (device, *constants.items(), *map(type, constants.values()))  # since 1 == 1.0 == True
        try:
            library = self._loaded.get(key)
        except TypeError:
            definitions(constants)  # names the one that is a list or the like
            raise
        if library is None:
            library = self._loaded[key] = self.load(constants, gpu_of(tensor))[0]
        with nullcontext() if device == torch.cuda.current_device() else torch.cuda.device(device):
            return library.launch(device, raw_stream(device), arguments)

    def tools(self, gpu: Gpu) -> tuple[Tool, Tool | None]:
        """nvcc, and the headers if it needs any."""
        if not gpu.capability:
            raise TunerError(f"{self.path.name} is CUDA C++, which needs tensors on a GPU; it has no interpreter")
        return find_nvcc(), find_cutlass() if self._cutlass else None

    def recipe(self, constants: Mapping[str, Any], gpu: Gpu) -> Recipe:
        return Recipe(self.texts, definitions(constants), self._flags, gpu.capability, *self.tools(gpu))

    def load(self, constants: Mapping[str, Any], gpu: Gpu) -> tuple[Library, Report]:
        recipe = self.recipe(constants, gpu)
        with _compiling():
            report = recipe.cached() or recipe.build()
        library = Library(recipe.folder / LIBRARY, self.path.name)
        if (shared := report.static_shared_bytes + library.dynamic_shared_bytes) > gpu.shared_bytes:
            reason = f"needs {shared} bytes of shared memory, and the card has {gpu.shared_bytes}"
            raise CudaError("out_of_resources", reason)
        return library, report


def toolchain_of(sources: Sequence[CudaFiles], gpu: Gpu) -> tuple[str, ...]:
    """The versions that would compile these. Raises if nothing can, so that no config gets the blame."""
    tools = [tool for source in sources if isinstance(source, CudaSource) for tool in source.tools(gpu) if tool]
    with locked(cache_folder()) if tools else nullcontext():
        return tuple(dict.fromkeys(tool.version for tool in tools))


def compile_within(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Runs each of this process's compiles inside `context()`."""
    global _compiling
    _compiling = context


@contextmanager
def offline(gpu: Gpu, build: Collection[str]) -> Iterator[dict[str, Binary | None]]:
    """Launches nothing, and collects each binary that would be launched, by id. Those in `build` are compiled."""
    global _interceptor
    found: dict[str, Binary | None] = {}

    def intercept(source: CudaSource, constants: Mapping[str, Any]) -> None:
        if (name := source.recipe(constants, gpu).key[:12]) not in found:
            found[name] = _build(source, constants, gpu) if name in build else None

    _interceptor = intercept
    try:
        yield found
    finally:
        _interceptor = None


def _build(source: CudaSource, constants: Mapping[str, Any], gpu: Gpu) -> Binary:
    start = time.perf_counter()
    try:
        library, report = source.load(constants, gpu)
    except CudaError as error:
        return Binary(error.status, str(error), time.perf_counter() - start, doubtful=error.doubtful)
    except TunerError as error:  # the cache cannot be written
        raise OSError(str(error)) from None
    shared = report.static_shared_bytes + library.dynamic_shared_bytes
    return Binary("ok", None, report.seconds, shared, registers=report.registers, spills=report.spills)
