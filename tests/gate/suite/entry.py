"""One member of the suite. A family is a template whose parameter WAY picks a flaw, or a right way of working."""

from dataclasses import dataclass
from functools import partial

import torch

from tuner.core.measurement import Measurement
from tuner.gate.full import full_gate
from tuner.gate.neighbours import neighbours

HALF, FLOAT = torch.float16, torch.float32


@dataclass(frozen=True)
class Entry:
    kernel: object
    way: str
    status: str  # what the gate must say
    shape: dict
    dtype: torch.dtype = HALF
    note: str = ""  # tells entries of one way apart
    bfloat16: bool = True  # whether the status holds in bfloat16 too, for a float16 entry
    devices: tuple = ("cpu", "cuda")  # a real race needs a card, and a card may get lucky where turns are taken

    @property
    def family(self):
        return self.kernel.template.function.__module__.rpartition(".")[2]

    @property
    def name(self):
        return "-".join(filter(None, (self.kernel.template.name, self.way, self.note)))

    @property
    def call(self):
        return partial(self.kernel.template.function, config={"WAY": self.way})

    def judge(self, device, seed=0) -> Measurement:
        template = self.kernel.template
        near = neighbours(self.shape, template.exact, lambda shape: True)
        return full_gate(template, self.shape, self.dtype, device, self.call, seed, near)


def ways(*names):
    """The space and the default of a family."""
    return {"space": {"WAY": names}, "default": {"WAY": names[0]}}


def randn(*sizes, dtype, device):
    return torch.randn(sizes, dtype=dtype, device=device)
