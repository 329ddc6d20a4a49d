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


def name_matches(wanted: str, name: str) -> bool:
    """Whether `wanted` (`h100`, `rtx4090`, a full name) is a run of whole words of a card's name: a10 is no A100."""
    target = "".join(re.findall(r"[a-z0-9]+", wanted.lower()))
    words = re.findall(r"[a-z0-9]+", name.lower())
    return any("".join(words[i:j]) == target for j in range(len(words) + 1) for i in range(j))
