"""A tuned kernel in a CUDA graph and under torch.compile. A script, since it needs Triton without the interpreter."""

import torch

from tuner.kernels import matmul

weight, x = (torch.randn(rows, 4096, dtype=torch.bfloat16, device="cuda") for rows in (4096, 256))
matmul(x, weight.T)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = matmul(x, weight.T)
x.normal_()
graph.replay()
assert torch.equal(captured, matmul(x, weight.T))

compiled = torch.compile(lambda x: matmul(x, weight.T) * 2, fullgraph=True, dynamic=True)
compiled(x)
with torch.compiler.set_stance("fail_on_recompile"):
    for rows in (3, 70, 1500):
        x = torch.randn(rows, 4096, dtype=torch.bfloat16, device="cuda")
        assert torch.equal(compiled(x), matmul(x, weight.T) * 2)
print("ok")
