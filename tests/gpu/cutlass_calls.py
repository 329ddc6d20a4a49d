"""`cutlass_matmul` with each scheduler in a CUDA graph, and on operands that it must copy."""

import torch

from tuner import gpu_of
from tuner.kernels import cutlass_matmul


def random(*sizes):
    return torch.randn(sizes, dtype=torch.bfloat16, device="cuda")


def assert_product(out, a, b):
    torch.testing.assert_close(out.float(), a.float() @ b.float(), rtol=0.01, atol=0.02)


weight = random(4096, 4096)
default = cutlass_matmul.template.default_for({}, torch.bfloat16, gpu_of(weight))
wide = default | {"SCHEDULE": "cooperative", "TILE_N": 256, "CLUSTER_M": 2, "CLUSTER_N": 1}
few_rows = default | {"TRANSPOSE": True, "TILE_M": 64, "TILE_N": 96, "CLUSTER_M": 4, "CLUSTER_N": 1, "PREFETCH": 512}
few_split = few_rows | {"SCHEDULER": "split_k", "SPLIT_K": 2}
for rows, config in [
    (512, default),
    (768, wide | {"SCHEDULER": "stream_k"}),
    (256, wide | {"SCHEDULER": "split_k", "SPLIT_K": 2, "TILE_N": 128, "PREFETCH": 512}),
    (90, few_rows),
]:
    x = random(rows, 4096)
    cutlass_matmul(x, weight.T, config=config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = cutlass_matmul(x, weight.T, config=config)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_product(captured, x, weight.T)
        assert torch.equal(captured, cutlass_matmul(x, weight.T, config=config))

for a, b in [
    (random(1, 5), random(3, 5).T),
    (random(67, 1003), random(131, 1003).T),
    (random(70, 129)[:, 1:], random(40, 256)[:, ::2].T),
    (random(0, 8), random(8, 8)),
    (random(4, 0), random(0, 8)),
]:
    assert_product(cutlass_matmul(a, b, config=default), a, b)

a, b = random(67, 1003), random(131, 1003).T
assert_product(cutlass_matmul(a, b, config=few_rows), a, b)

a, b = random(2064, 75).half().T, random(2064, 333).half()  # neither has K contiguous
for config in (default | {"PREFETCH": 256}, few_split):
    assert_product(cutlass_matmul(a, b, config=config), a, b)
print("ok")
