import torch
import triton
import triton.language as tl

OFFSET = tl.constexpr(1)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def shift(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + OFFSET, at < n)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def negate(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, -tl.load(x + at, at < n).to(tl.float32), at < n)


torch.manual_seed(0)
x = torch.randn(500)
y, z = torch.empty_like(x), torch.empty_like(x)
shift[lambda meta: (triton.cdiv(500, meta["BLOCK"]),)](x, y, 500)
negate[lambda meta: (triton.cdiv(500, meta["BLOCK"]),)](y, z, 500)
assert torch.equal(z, -(x + 1))
print(shift.best_config.kwargs["BLOCK"], negate.best_config.kwargs["BLOCK"])
