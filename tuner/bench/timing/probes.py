"""Fixed calls that run in a race, so that its times can be compared with those of another card or another day.

None of them uses Triton. Exported files hold their times by name, so a probe that changes needs a new name.
"""

from functools import partial

import torch

from tuner.bench.cards import Card
from tuner.bench.timing.timer import Call

_PRODUCT_SIZE, _COPY_BYTES, _LOOP_STEPS = 2048, 2**25, 20_000


def probes_for(card: Card) -> dict[str, Call]:
    """On a card, one bound by arithmetic, one by memory, and one that does next to nothing."""
    if card.index is None:
        return {"loop": lambda: sum(step * step for step in range(_LOOP_STEPS))}
    a, b, product = torch.randn(3, _PRODUCT_SIZE, _PRODUCT_SIZE, dtype=torch.float16, device="cuda")
    source, copy = torch.ones(2, _COPY_BYTES, dtype=torch.uint8, device="cuda")
    probes: dict[str, Call] = {
        "product": partial(torch.mm, a, b.T, out=product),
        "copy": partial(copy.copy_, source),
        "empty": torch.empty(1, device="cuda").zero_,
    }
    for probe in probes.values():
        probe()  # the first call loads its kernel
    return probes
