"""Stands in for the driver of an H100, so that Triton compiles and dispatches real binaries with no card."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

now = SimpleNamespace(device=0, stream=7)  # the current ones, which a caller may change


def activate(launcher_cls: Callable) -> SimpleNamespace:
    """Returns the driver. `launcher_cls` takes a binary's source and metadata, and gives what its launches call."""
    driver = SimpleNamespace(
        get_current_device=lambda: now.device,
        get_current_stream=lambda device: now.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher_cls,
        utils=SimpleNamespace(
            load_binary=lambda *args: (1, 2 + now.device, 32, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
        ),
    )
    triton.runtime.driver.set_active(driver)
    return driver


def activate_inductor(launch_kernel: Callable) -> None:
    """Makes Inductor compile for that driver. Its static launcher calls `launch_kernel` in place of its C function."""
    import torch
    from torch._dynamo import device_interface
    from torch._inductor.runtime import hints, static_triton_launcher, triton_helpers

    card = hints.DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
    hints.DeviceProperties.create = lambda device: card
    triton_helpers.set_driver_to_gpu = lambda: None
    torch.cuda.current_device = lambda: now.device
    device_interface.DeviceGuard = lambda *args: nullcontext()
    torch._C._FastCudaLauncher = lambda *settings: launch_kernel
    kind = static_triton_launcher.StaticallyLaunchedCudaKernel
    loaded = (1, 2, 32, 0) if hasattr(kind, "close") else (2, 32, 0)  # a torch that unloads also gets the module
    kind.C_impl = SimpleNamespace(_load_kernel=lambda *args: loaded, _launch_kernel=launch_kernel, _unload_kernel=id)
