"""Finding the card to tune on. Asks the CUDA driver itself, which spares the seconds that importing torch takes."""

import ctypes
import os
import uuid
from dataclasses import dataclass

from tuner.core.errors import TunerError
from tuner.core.gpu import INTERPRETER, Gpu, name_matches

# Values of CUdevice_attribute.
_CLOCK_KHZ, _SMS, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES = 13, 16, 38, 75, 76, 97


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    memory_bytes: int
    index: int | None = None  # among the visible cards; None for the interpreter
    uuid: str = ""
    l2_bytes: int = 0
    clock_hz: int = 0


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def means_interpreter(wanted: str) -> bool:
    return wanted.lower() in ("cpu", INTERPRETER.name)


def expects_card(wanted: str) -> bool:
    """Whether `choose_card` is likely to give a real card. It does not wait for the driver to start."""
    if wanted.lower() != "auto":
        return not means_interpreter(wanted)
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _driver() is not None


def find_cards() -> list[Card]:
    cuda, count = _driver(), ctypes.c_int()
    if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_read_card(cuda, index) for index in range(count.value)]


def _read_card(cuda: ctypes.CDLL, index: int) -> Card:
    device, memory = ctypes.c_int(), ctypes.c_size_t()
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetUuid(identifier, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)

    def read(attribute: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        return value.value

    gpu = Gpu(name.value.decode(), read(_MAJOR) * 10 + read(_MINOR), read(_SMS), read(_SHARED_BYTES))
    return Card(
        gpu, memory.value, index, f"GPU-{uuid.UUID(bytes=identifier.raw)}", read(_L2_BYTES), read(_CLOCK_KHZ) * 1000
    )


def interpreter_card() -> Card:
    return Card(INTERPRETER, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def choose_card(wanted: str) -> Card:
    """The card that `--gpu` names: the first that matches, the first of any for `auto`, or the interpreter."""
    on_cpu = means_interpreter(wanted)
    cards = [] if on_cpu else find_cards()
    for card in cards:
        if wanted.lower() == "auto" or name_matches(wanted, card.gpu.name):
            return card
    if on_cpu or wanted.lower() == "auto":
        return interpreter_card()
    if cards:
        found = ", ".join(dict.fromkeys(card.gpu.name for card in cards))
        raise TunerError(f"--gpu {wanted} matches no card here; found {found}. Try --gpu auto, or --gpu cpu")
    raise TunerError(f"--gpu {wanted} needs such a card, and no GPU was found. Try --gpu cpu for Triton's interpreter")
