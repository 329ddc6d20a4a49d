"""Ten small modules under torch.compile: as Inductor has them, with its coordinate descent, and pinned.

python benchmarks/inductor.py --gpu h100
"""

import sys
from functools import partial
from pathlib import Path

from programs import Rival, main


def steps(on_card: bool) -> dict:
    import torch
    from torch import nn
    from torch.nn import functional as F

    device, dtype = ("cuda", torch.bfloat16) if on_card else ("cpu", torch.float32)
    if not on_card:
        sys.path.append(str(Path(__file__).parents[1] / "tests/capture/programs"))
        import cpu_inductor  # noqa: F401 (makes Inductor generate Triton for the CPU)
    tokens, hidden, words, side = (8192, 2048, 32000, 56) if on_card else (6, 40, 1500, 4)

    class SwiGLU(nn.Module):
        def forward(self, x):
            gate, up = x.chunk(2, -1)
            return F.silu(gate) * up

    class AddNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(hidden, eps=1e-6)

        def forward(self, x, residual):
            return (total := x + residual), self.norm(total)

    class Rotary(nn.Module):
        def forward(self, x, cos, sin):
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

    class MergeHeads(nn.Module):
        def forward(self, x, bias):
            return (x.transpose(1, 2) + bias).contiguous()

    class MeanPool(nn.Module):
        def forward(self, x, weights):
            return (x * weights).sum(1) / weights.abs().sum(1)

    class ScaledSoftmax(nn.Module):
        def forward(self, scores):
            return (scores * 0.125).softmax(-1)

    def compiled(make_module, *shapes):
        module = torch.compile(make_module().to(device, dtype).eval().requires_grad_(False), dynamic=False)
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]

        def step():
            outputs = module(*inputs)
            return outputs if isinstance(outputs, tuple) else (outputs,)

        return step

    # torch's own modules all enter through one function, and each compiles it anew.
    torch._dynamo.config.recompile_limit = 16
    rows, images, pairs = (tokens, hidden), (tokens // 256 + 1, 64, side, side), (tokens, 1, 128)
    modules = {
        "LayerNorm": (partial(nn.LayerNorm, hidden), rows),
        "add and RMSNorm": (AddNorm, rows, rows),
        "SwiGLU": (SwiGLU, (tokens, 4 * hidden)),
        "softmax of scores": (ScaledSoftmax, (tokens * 8, side * 4)),
        "log-softmax of logits": (partial(nn.LogSoftmax, -1), (tokens // 6, words)),
        "rotary embedding": (Rotary, (tokens, hidden // 128 + 1, 128), pairs, pairs),
        "transpose and bias": (MergeHeads, (4, hidden, tokens // 4), (hidden,)),
        "weighted mean pool": (MeanPool, (tokens // 128 + 2, 128, hidden), (tokens // 128 + 2, 128, 1)),
        "GroupNorm and SiLU": (lambda: nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU()), images),
        "BatchNorm, ReLU and pool": (lambda: nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)), images),
    }
    interpretable = ("rotary embedding", "transpose and bias", "weighted mean pool")  # the others need libdevice
    return {name: partial(compiled, *how) for name, how in modules.items() if on_card or name in interpretable}


if __name__ == "__main__":
    main(__file__, steps, "35s", Rival("descent", "TORCHINDUCTOR_COORDINATE_DESCENT_TUNING"), graphs=True)
