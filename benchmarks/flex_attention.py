"""FlexAttention, forward and backward: as Inductor has it, with its max-autotune, and pinned.

python benchmarks/flex_attention.py --gpu h100
"""

import os
import sys
from functools import cache, partial
from pathlib import Path

from programs import Rival, main

DOCUMENTS = (700, 1300, 150, 900, 450, 596)  # their lengths, in a sequence of 4,096
SOFT_CAP = 50.0
# What max-autotune chose for each head size, with torch 2.11 on an H100. Finding that again takes five minutes.
REPLAY = "REPLAY_MAX_AUTOTUNE"
FORWARD_CHOICE = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3}
BACKWARD_NAMES = "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_warps", "num_stages"
BACKWARD_CHOICES = {64: (32, 64, 64, 32, 4, 1), 128: (64, 128, 128, 64, 8, 3), 256: (64, 64, 64, 64, 4, 2)}


def kernel_options(width: int) -> dict | None:
    if not os.environ.get(REPLAY):
        return None
    backward = {f"bwd_{name}": value for name, value in zip(BACKWARD_NAMES, BACKWARD_CHOICES[width], strict=True)}
    return {f"fwd_{name}": value for name, value in FORWARD_CHOICE.items()} | backward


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
        compiled = torch.compile(flex_attention, dynamic=False)
        return inputs, partial(compiled, *inputs, score_mod, mask, kernel_options=kernel_options(width))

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
    rival = Rival("max-autotune", "TORCHINDUCTOR_MAX_AUTOTUNE", REPLAY)
    main(__file__, steps, 32, rival, targets={"forward": 1.35, "backward": 1.05})
