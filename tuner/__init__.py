"""Find the fastest correct config of a GPU kernel, and call the kernel with it."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.core.errors import NoValidConfig, TunerError

if TYPE_CHECKING:
    from tuner.backends.cuda import CudaSource
    from tuner.capture.pin.pinning import pin, pin_report
    from tuner.interactive import check, tune
    from tuner.runtime.device import gpu_of
    from tuner.runtime.kernel import template

__version__ = "0.2.0"
__all__ = ["CudaSource", "NoValidConfig", "TunerError", "check", "gpu_of", "pin", "pin_report", "template", "tune"]

# These import torch or the tuning libraries, which takes seconds, so each is loaded when it is first used.
_LAZY = {
    "CudaSource": "tuner.backends.cuda",
    "check": "tuner.interactive",
    "tune": "tuner.interactive",
    "gpu_of": "tuner.runtime.device",
    "pin": "tuner.capture.pin.pinning",
    "pin_report": "tuner.capture.pin.pinning",
    "template": "tuner.runtime.kernel",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})  # so that a notebook completes the names that are not loaded yet


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    if name == "template":
        import_module("tuner.backends.interpreter").mend_interpreter()
    state = random.getstate()  # importing Rich draws a random number, which would change a seeded program's results
    globals()[name] = getattr(import_module(_LAZY[name]), name)
    random.setstate(state)
    return globals()[name]
