"""The cards and CPU cores of this machine. Asks the CUDA driver directly, since importing torch takes seconds."""

import ctypes
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.gpu import INTERPRETER, Gpu, name_matches

# Values of CUdevice_attribute.
_CLOCK_KHZ, _SMS, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES = 13, 16, 38, 75, 76, 97
_OWN_CGROUPS, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    memory_bytes: int
    index: int | None = None  # among the visible cards; None for the interpreter
    uuid: str = ""  # as NVML spells it: GPU-..., or MIG-... for a slice of a card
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
    name, whole_card, own = (ctypes.create_string_buffer(size) for size in (256, 16, 16))
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetUuid(whole_card, device)  # the same for every MIG slice of a card
    cuda.cuDeviceGetUuid_v2(own, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)

    def read(attribute: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        return value.value

    gpu = Gpu(name.value.decode(), read(_MAJOR) * 10 + read(_MINOR), read(_SMS), read(_SHARED_BYTES))
    prefix = "MIG" if own.raw != whole_card.raw or " MIG " in gpu.name else "GPU"
    identifier = f"{prefix}-{uuid.UUID(bytes=own.raw)}"
    return Card(gpu, memory.value, index, identifier, read(_L2_BYTES), read(_CLOCK_KHZ) * 1000)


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


def usable_cores() -> int:
    """How many cores this process can keep busy, given its affinity mask and any container's CPU quota."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """The quota, in cores, of each cgroup that has one, from this process's own up to the root."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # cgroup v2
                mount, files = _CGROUP_MOUNT, ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, files = _CGROUP_MOUNT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A container may be told the host's path, and have its own cgroup mounted as the root.
            own = Path(os.path.normpath(path).lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no quota is `max` in v2, and -1 in v1
                    quota, period = (int(n) for file in files for n in (mount / group / file).read_text().split())
                    if quota > 0:
                        yield quota / period
