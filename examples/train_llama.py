"""Trains a Llama of one block on the library's kernels and on torch's operators, and compares the losses.

python examples/train_llama.py                       # on a GPU, under bfloat16 autocast
TRITON_INTERPRET=1 python examples/train_llama.py    # without one: a tiny model, in float32
"""

import argparse
import sys
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tuner import kernels


class Sizes(NamedTuple):
    words: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    batch: int
    length: int


SMALL = Sizes(words=2048, hidden=512, inner=1536, heads=8, key_heads=2, batch=8, length=256)
TINY = Sizes(words=16, hidden=32, inner=64, heads=2, key_heads=1, batch=1, length=32)


class Library:
    rmsnorm, rope, swiglu, cross_entropy = kernels.rmsnorm, kernels.rope, kernels.swiglu, kernels.cross_entropy

    @staticmethod
    def linear(x, weight):
        return kernels.matmul(x, weight.T)

    @staticmethod
    def attention(query, key, value):
        return kernels.attention(query, key, value, causal=True)


class Torch:
    linear, cross_entropy = functional.linear, functional.cross_entropy

    @staticmethod
    def rmsnorm(x, weight, residual=None):
        summed = x if residual is None else x + residual
        normed = functional.rms_norm(summed, weight.shape, weight, 1e-6)
        return normed if residual is None else (normed, summed)

    @staticmethod
    def rope(x, cos, sin):
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    @staticmethod
    def swiglu(gate, up):
        return functional.silu(gate) * up

    @staticmethod
    def attention(query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


class Llama(nn.Module):
    """`ops` is `Library` or `Torch`. Both start from the same weights."""

    def __init__(self, ops, sizes):
        super().__init__()
        torch.manual_seed(0)
        self.ops, self.width = ops, sizes.hidden // sizes.heads

        def weight(rows, columns=sizes.hidden):
            return nn.Parameter(torch.randn(rows, columns) / columns**0.5)

        self.embedding, self.head = weight(sizes.words), weight(sizes.words)
        self.query, self.out = weight(sizes.hidden), weight(sizes.hidden)
        self.key, self.value = (weight(sizes.key_heads * self.width) for _ in range(2))
        self.gate, self.up, self.down = weight(sizes.inner), weight(sizes.inner), weight(sizes.hidden, sizes.inner)
        self.norms = nn.ParameterList(torch.ones(sizes.hidden) for _ in range(3))
        angles = torch.arange(sizes.length)[:, None] * 10000 ** (-torch.arange(0, self.width, 2) / self.width)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]))

    def forward(self, tokens):
        """The mean loss of each token as a guess from those before it."""
        ops, hidden = self.ops, functional.embedding(tokens[:, :-1], self.embedding)
        x = ops.rmsnorm(hidden, self.norms[0])
        query, key, value = (
            ops.linear(x, weight).unflatten(2, (-1, self.width)).transpose(1, 2)
            for weight in (self.query, self.key, self.value)
        )
        cos, sin = self.turns.to(query.dtype)
        x = ops.attention(ops.rope(query, cos, sin), ops.rope(key, cos, sin), value)
        x, hidden = ops.rmsnorm(ops.linear(x.transpose(1, 2).flatten(2), self.out), self.norms[1], residual=hidden)
        x = ops.linear(ops.swiglu(ops.linear(x, self.gate), ops.linear(x, self.up)), self.down)
        logits = ops.linear(ops.rmsnorm(x, self.norms[2], residual=hidden)[0], self.head)
        # The library gives a loss in the logits' dtype, and a mean in bfloat16 would have under three digits.
        return ops.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").float().mean()


def batches(sizes, count, device):
    """Text in which each word is one of the four that follow the word before it in the vocabulary."""
    generator = torch.Generator().manual_seed(1)
    jumps = torch.randint(1, 5, (count, sizes.batch, sizes.length + 1), generator=generator)
    jumps[..., 0] = torch.randint(sizes.words, (count, sizes.batch), generator=generator)
    return (jumps.cumsum(2) % sizes.words).to(device)


def train(model, text):
    """The loss at each step."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3 if text.is_cuda else 1e-2), []
    for tokens in text:
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = model(tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    steps = max(parser.parse_args().steps, 1)
    device, sizes, tolerance = ("cuda", SMALL, 0.02) if torch.cuda.is_available() else ("cpu", TINY, 0.001)
    warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # numpy's, about lanes that are masked
    text = batches(sizes, steps, device)
    ours, torchs = (train(Llama(ops, sizes).to(device), text) for ops in (Library, Torch))
    print("step  library    torch")
    for step in sorted({*range(0, steps, 5), steps - 1}):
        print(f"{step + 1:4} {ours[step]:8.4f} {torchs[step]:8.4f}")
    apart = float((torch.tensor(ours) / torch.tensor(torchs) - 1).abs().max())
    print(f"The losses differ by at most {apart:.1e} of torch's; {tolerance:g} is allowed.")
    sys.exit(not apart <= tolerance)


if __name__ == "__main__":
    main()
