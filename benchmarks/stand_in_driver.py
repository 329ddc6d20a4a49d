"""Stands in for the driver of an H100, so that Triton compiles and dispatches real binaries with no card."""

from collections.abc import Callable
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
