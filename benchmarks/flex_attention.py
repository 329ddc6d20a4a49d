"""FlexAttention, forward and backward: as Inductor has it, with its max-autotune, and pinned.

python benchmarks/flex_attention.py --gpu h100
"""

import sys
from functools import cache, partial
from pathlib import Path

from programs import Rival, main

DOCUMENTS = (700, 1300, 150, 900, 450, 596)  # their lengths, in a sequence of 4,096
SOFT_CAP = 50.0


def steps(on_card: bool) -> dict:
    import torch

    if not on_card:
        sys.path.append(str(Path(__file__).parents[1] / "tests/capture/programs"))
        import cpu_templates  # noqa: F401 (makes Inductor use its templates for the CPU)
    from torch._functorch import config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    config.donated_buffer = False  # so that one forward pass serves many backward ones
    device, dtype = ("cuda", torch.bfloat16) if on_card else ("cpu", torch.float32)
    batch, heads, length = (2, 16, 4096) if on_card else (1, 1, 32)
    document = torch.repeat_interleave(torch.tensor(DOCUMENTS))[:: sum(DOCUMENTS) // length].contiguous().to(device)

    def soft_cap(score, b, h, q, k):
        return SOFT_CAP * torch.tanh(score / SOFT_CAP)

    cases = {
        "causal": (128, lambda b, h, q, k: q >= k, None),
        # The interpreter has no tanh.
        "window": (64, lambda b, h, q, k: (q >= k) & (q - k < length // 4), soft_cap if on_card else None),
        "documents": (256, lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None),
    }

    def attention(width, rule, score_mod):
        shape = batch, heads, length, width if on_card else 16
        inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"]
        mask = create_block_mask(rule, None, None, length, length, device=device)
        return inputs, partial(torch.compile(flex_attention, dynamic=False), *inputs, score_mod, mask)

    def forward(case):
        _, call = attention(*case)
        return lambda: (call(),)

    def backward(case):
        inputs, call = attention(*case)
        output, weights = cache(call), torch.randn_like(inputs[0])
        return lambda: torch.autograd.grad(output(), inputs, weights, retain_graph=True)

    # In this order, both passes of a case fall to one of the three processes.
    passes = forward, backward
    return {f"{name} {make.__name__}": partial(make, case) for make in passes for name, case in cases.items()}


if __name__ == "__main__":
    rival = Rival("max-autotune", "TORCHINDUCTOR_MAX_AUTOTUNE")
    main(__file__, steps, 32, rival, targets={"forward": 1.35, "backward": 1.05})
