"""Watches the Triton launches of a call, and asks the CUDA driver how many of their blocks the card holds at once."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from triton.compiler import CompiledKernel

from tuner.core.explanation import Launch

# Values of CUdevice_attribute.
_SMS, _THREADS_PER_SM, _BLOCKS_PER_SM = 16, 39, 106
_WARP = 32
_MAX_LAUNCHES = 8  # distinct ones of a call, so that a host function with a long loop does not fill the store


def launches_of(call: Callable[[], object]) -> list[Launch]:
    """Makes the call, and returns its distinct launches in order."""
    seen: dict[tuple[Any, int], None] = {}
    original = CompiledKernel.run

    def watched(kernel: Any) -> Callable[..., Any]:
        run = original.fget(kernel)

        def launch(x: int, y: int, z: int, *args: Any) -> Any:
            seen[kernel, int(x) * int(y) * int(z)] = None
            return run(x, y, z, *args)

        return launch

    CompiledKernel.run = property(watched)
    try:
        call()
    finally:
        CompiledKernel.run = original
    return [_described(kernel, programs) for kernel, programs in seen if programs][:_MAX_LAUNCHES]


def _described(kernel: Any, programs: int) -> Launch:
    about = kernel.metadata
    blocks, threads = programs * about.num_ctas, about.num_warps * _WARP
    launch = Launch(kernel.n_regs, kernel.n_spills, about.shared, kernel.name, blocks, about.num_warps)
    if not (resident := _resident_blocks(kernel.function, threads, about.shared)):
        return launch
    sms, threads_per_sm, blocks_per_sm = map(_attribute, (_SMS, _THREADS_PER_SM, _BLOCKS_PER_SM))
    if resident == threads_per_sm // threads:
        launch = replace(launch, limited_by="warps")
    elif resident == blocks_per_sm:
        launch = replace(launch, limited_by="blocks")
    else:
        fits_more = _resident_blocks(kernel.function, threads, 0) > resident
        launch = replace(launch, limited_by="shared memory" if fits_more else "registers")
    occupancy, waves = resident * threads / threads_per_sm, blocks / (resident * sms)
    return replace(launch, blocks_per_sm=resident, occupancy=round(occupancy, 4), waves=round(waves, 4))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _resident_blocks(function: int, threads: int, shared_bytes: int) -> int:
    """Zero if the driver cannot say."""
    blocks = ctypes.c_int()
    arguments = ctypes.byref(blocks), ctypes.c_void_p(function), threads, ctypes.c_size_t(shared_bytes)
    return 0 if _driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(*arguments) else blocks.value


def _attribute(number: int) -> int:
    device, value = ctypes.c_int(), ctypes.c_int()
    _driver().cuCtxGetDevice(ctypes.byref(device))
    _driver().cuDeviceGetAttribute(ctypes.byref(value), number, device)
    return value.value
