"""Checks the far end of tensors past 2^31 elements. A script, since it needs Triton without the interpreter."""

import torch

from tuner.kernels import matmul, rmsnorm

x = torch.randn(2**20 + 64, 2048, dtype=torch.float16, device="cuda")
w = torch.randn(2048, 2048, dtype=torch.float16, device="cuda") / 4
tiles = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_M": 8, "SPLIT_K": 1, "num_warps": 4, "num_stages": 3}
changes = [{"ALGORITHM": "pointer"}]
if torch.cuda.get_device_capability()[0] >= 9:
    changes += [{"ALGORITHM": "tma"}, {"ALGORITHM": "persistent"}, {"ALGORITHM": "tma", "BLOCK_N": 96}]
    changes.append({"ALGORITHM": "stream_k"})
for change in changes:
    tail = matmul.template.function(x, w.T, config=tiles | change)[-256:].float()
    torch.testing.assert_close(tail, x[-256:].float() @ w.T.float(), rtol=2e-3, atol=1e-3)
expected = torch.nn.functional.rms_norm(x[-256:].float(), [2048], w[0].float(), 1e-6)
torch.testing.assert_close(rmsnorm(x, w[0])[-256:].float(), expected, rtol=2e-3, atol=1e-3)
print("ok")
