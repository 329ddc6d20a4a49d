"""Hooks into Triton's compiler. Each changes Triton for the whole process, so only workers use them."""

import hashlib
import math
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from typing import Any

import torch
import triton
from torch.utils import _python_dispatch, _pytree
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.compiler import make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from tuner.backends.binary import Binary, CudaError
from tuner.core.errors import summary
from tuner.core.gpu import Gpu
from tuner.core.measurement import Status

_compile = JITFunction._do_compile
_run = JITFunction.run
_run_autotuner = Autotuner.run
_bench_config = Autotuner._bench


class CompileFailed(Exception):
    """Whatever the compiler raised, told apart from the host function's own errors."""


class AutotunerConflict(Exception):
    """A launch passes a value that the kernel's own `triton.autotune` sets too."""


def _binary_id(function: Any, key: object) -> str:
    return hashlib.sha256(f"{function.cache_key}{key}".encode()).hexdigest()[:12]


class _AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, gpu: Gpu) -> None:
        self._target = GPUTarget("cuda", gpu.capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self._target

    def __getattr__(self, name: str) -> Any:
        return getattr(triton.runtime.driver.default, name)  # for modules that ask about the card as they load


class OfflineCompiler:
    """Makes every launch in this process a compile for `gpu`, which need not be present."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._wanted: Collection[str] = ()
        self._found: dict[str, Binary | None] = {}
        triton.runtime.driver.set_active(_AbsentCard(gpu))
        JITFunction.run = lambda function, *args, warmup, **kwargs: _run(function, *args, warmup=True, **kwargs)
        JITFunction._do_compile = lambda *args, **kwargs: self._intercept(*args, **kwargs)

    def warm_up(self) -> None:
        """Does what a process's first compile would do before it starts: some imports, and asking ptxas its version."""
        import_module("triton.experimental.gluon")  # Triton looks for its types among the arguments
        import_module("triton.compiler.code_generator")
        make_backend(triton.runtime.driver.active.get_current_target()).hash()

    def binaries(self, call: Callable[[], object], build: Collection[str] = ()) -> dict[str, Binary | None]:
        """Every binary that the call would launch, by id. Only those in `build` are compiled."""
        self._wanted, self._found = build, {}
        call()
        return self._found

    def _intercept(self, function: Any, key: object, *args: Any, **kwargs: Any) -> None:
        name = _binary_id(function, key)
        if name not in self._found:
            self._found[name] = self._build(function, key, *args, **kwargs) if name in self._wanted else None

    def _build(self, function: Any, *args: Any, **kwargs: Any) -> Binary:
        start = time.perf_counter()
        try:
            kernel = _compile(function, *args, **kwargs)
        except OSError:
            raise
        except Exception as error:
            status: Status = "out_of_resources" if isinstance(error, OutOfResources) else "compile_error"
            return Binary(status, summary(error), time.perf_counter() - start)
        finally:
            function.device_caches[0][0].clear()  # a remembered kernel would not reach `_do_compile` again
        seconds, shared = time.perf_counter() - start, kernel.metadata.shared
        if shared > self._gpu.shared_bytes:
            reason = f"needs {shared} bytes of shared memory, and the card has {self._gpu.shared_bytes}"
            return Binary("out_of_resources", reason, seconds, shared)
        if hasattr(nvidia_driver, "make_launcher"):
            # Triton 3.6 builds a C stub per signature, 0.2 s that the card would wait for. That needs libcuda.
            with suppress(Exception):
                nvidia_driver.CudaLauncher(kernel.src, kernel.metadata)
        return Binary("ok", None, seconds, shared)


class LoadedKernels:
    """Watches the kernels that this process compiles or loads, and runs each compile inside `compiling()`."""

    def __init__(self, compiling: Callable[[], AbstractContextManager[None]]) -> None:
        self._kernels: dict[str, Any] = {}

        def watched(function: Any, key: object, *args: Any, **kwargs: Any) -> Any:
            try:
                with compiling():
                    kernel = self._kernels[_binary_id(function, key)] = _compile(function, key, *args, **kwargs)
            except (OSError, OutOfResources):
                raise
            except Exception as error:
                raise CompileFailed from error
            return kernel

        JITFunction._do_compile = watched

    def registers_and_spills(self, binaries: Collection[str]) -> tuple[int | None, int | None]:
        """The most that any of these binaries uses. Triton learns them at the first launch."""
        launched = [kernel for name in binaries if hasattr(kernel := self._kernels.get(name), "n_regs")]
        registers, spills = ([getattr(k, field) for k in launched] for field in ("n_regs", "n_spills"))
        return max(registers, default=None), max(spills, default=None)


def skip_autotuners() -> None:
    """Makes launches through `triton.autotune` do nothing. Only the process that has the card can choose a config."""
    Autotuner.run = lambda *args, **kwargs: None
    Autotuner._bench = lambda *args, **kwargs: [0.0] * 3  # for a subclass with a `run` of its own


def isolate_autotuners(benchmarking: Callable[[], AbstractContextManager[None]] | None) -> None:
    """Makes the first launch through `triton.autotune` act like every later one, so that a verdict cannot depend on it.

    Each config is benchmarked inside `benchmarking()`, unseen by the gate, and the arguments are then restored. With
    None, the first config is taken.
    """

    def run(autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook = autotuner.pre_hook  # Triton applies `reset_to_zero` through it after tuning, but not to later launches
        autotuner.pre_hook = lambda arguments, reset_only=False: None if reset_only else hook(arguments)
        try:
            return _run_autotuner(autotuner, *args, **kwargs)
        except (TypeError, ValueError):
            _raise_if_conflicting(autotuner, {*autotuner.arg_names[: len(args)], *kwargs})
            raise
        finally:
            autotuner.pre_hook = hook

    def bench(autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if benchmarking is None:
            return [0.0] * 3
        with benchmarking(), _python_dispatch._disable_current_modes():
            # A tensor descriptor keeps its tensor in `base`.
            values = [getattr(value, "base", value) for value in _pytree.tree_leaves((args, kwargs))]
            storages = {value.untyped_storage() for value in values if isinstance(value, torch.Tensor)}
            saved = {storage: storage.clone() for storage in storages}  # type: ignore[no-untyped-call]
            try:
                return _bench_config(autotuner, *args, **kwargs)
            except CompileFailed as error:
                if not isinstance(error.__cause__, CompileTimeAssertionFailure | PTXASError):
                    raise
                return [math.inf] * 3  # Triton passes over such a config
            finally:
                for storage, copy in saved.items():
                    storage.copy_(copy)

    Autotuner.run, Autotuner._bench = run, bench


def _raise_if_conflicting(autotuner: Any, given: set[str]) -> None:
    if twice := given & {name for config in autotuner.configs for name in config.all_kwargs()}:
        kernel, names = autotuner.base_fn.__name__, ", ".join(sorted(twice))
        raise AutotunerConflict(
            f"{kernel} still has @triton.autotune, which sets {names} as the host function does. Remove that decorator"
            f" and list its values in the template's `space`, or launch {kernel}.fn[grid](...) to go around it"
        ) from None


def load_driver() -> None:
    """Triton builds its driver module on first use, which takes half a second."""
    triton.runtime.driver.active.get_current_target()


def status_of(error: BaseException) -> Status:
    """What an exception from a host function says about its config."""
    if isinstance(error, CudaError):
        return error.status
    if isinstance(error, OutOfResources):
        return "out_of_resources"
    # The interpreter meets a kernel's type and shape errors only as it runs.
    return "compile_error" if isinstance(error, CompileFailed | InterpreterError) else "crashed"
