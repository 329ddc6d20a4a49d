"""A card, as far as tuning cares."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for sm_90; 0 for the interpreter
    sms: int
    shared_bytes: int  # the most shared memory that one block may use

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}" if self.capability else "cpu"


# A few pretend multiprocessors, so that persistent kernels loop on the interpreter as they do on a card.
INTERPRETER = Gpu("cpu-interpreter", capability=0, sms=4, shared_bytes=2**31)


# For a landscape, which names its card and no more. Of the names that match, the first counts.
_MULTIPROCESSORS = {
    "h100 pcie": 114,
    "h100": 132,
    "h200": 132,
    "gh200": 132,
    "b200": 148,
    "a100": 108,
    "a10": 72,
    "l4": 58,
    "l40s": 142,
    "v100": 80,
    "t4": 40,
    "rtx 3090": 82,
    "rtx 4090": 128,
    "rtx 5090": 170,
}


def multiprocessors_of(name: str) -> int | None:
    """Of a well-known card."""
    return next((count for known, count in _MULTIPROCESSORS.items() if name_matches(known, name)), None)


def name_matches(wanted: str, name: str) -> bool:
    """Whether `wanted` (`h100`, `rtx4090`, a full name) is a run of whole words of a card's name: a10 is no A100."""
    target = "".join(re.findall(r"[a-z0-9]+", wanted.lower()))
    words = re.findall(r"[a-z0-9]+", name.lower())
    return any("".join(words[i:j]) == target for j in range(len(words) + 1) for i in range(j))
